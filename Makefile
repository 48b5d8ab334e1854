# Each target sets up .venv first, if it isn't up to date.
PYTHON ?= python3
BIN := .venv/bin
UV := $(BIN)/uv
PIP := $(BIN)/python -m pip install --disable-pip-version-check -c constraints.txt
STAMP := .venv/.installed
DEMO_STAMP := .venv/.installed-demo
FLOORS := .venv-floors
LIBRARIES := .venv-libraries
ON_FLOORS := floors backends/onnx/test_opset.py search/test_floor.py tasks/test_images.py tasks/test_text_files.py \
	training/test_meaning.py backends/gguf/test_write.py lifting/test_operators.py \
	lifting/test_files_from_elsewhere.py::test_a_recognizer_keeps_its_metadata_and_its_free_axes \
	pruning/test_structured.py::test_pruned_twice_then_quantized_it_reloads_and_exports
# Without bytecode, each process that a test starts would compile PyTorch and transformers again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-floors test-libraries lint benchmark-pages setup

demo: $(DEMO_STAMP)
	$(BIN)/halka demo --out out/demo

test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadfile --no-loadscope-reorder

# The oldest versions that pyproject.toml allows, and the oldest runtime that an application may have.
# The extra executorch has a floor of its own, which is the version in constraints.txt.
test-floors: $(FLOORS)/.installed $(STAMP)
	$(UV) pip install -q -p $(FLOORS) --no-deps -e .
	OMP_NUM_THREADS=1 $(BIN)/pytest -q tests/floors
	OMP_NUM_THREADS=1 $(FLOORS)/bin/pytest -q $(addprefix tests/,$(ON_FLOORS))

$(FLOORS)/.installed: pyproject.toml | $(UV)
	$(UV) venv -q --clear -p $(BIN)/python $(FLOORS)
	$(UV) pip install -q -p $(FLOORS) --resolution lowest-direct "pytest>=8.3" \
		-r pyproject.toml $(addprefix --extra ,text vision audio gguf kernels parquet demo distributed)
	$(UV) venv -q -p $(BIN)/python $(FLOORS)/app
	$(UV) pip install -q -p $(FLOORS)/app onnxruntime==1.20.0
	touch $@

# Output folders in Optimum, sentence-transformers and transformers.js. It needs npm.
test-libraries: $(LIBRARIES)/.installed
	OMP_NUM_THREADS=1 $(BIN)/pytest -q tests/libraries

# Optimum needs transformers 4. The packages that it shares with .venv are borrowed, and halka is not among them.
$(LIBRARIES)/.installed: $(STAMP) tests/libraries/requirements.txt tests/libraries/package.json
	$(UV) venv -q --clear -p $(BIN)/python $(LIBRARIES)
	$(UV) pip install -q -p $(LIBRARIES) --no-deps -r tests/libraries/requirements.txt
	echo $(abspath .venv)/lib/*/site-packages > "$$(echo $(LIBRARIES)/lib/*/site-packages)/borrowed.pth"
	cd tests/libraries && npm install --ignore-scripts --no-audit --no-fund --no-package-lock --silent
	touch $@

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark-pages: setup
	$(BIN)/python benchmarks/write_pages.py

setup: $(STAMP)

$(STAMP): pyproject.toml constraints.txt | $(UV)
	$(PIP) --no-compile -e ".[dev]"
	touch $@ $(DEMO_STAMP)

$(DEMO_STAMP): pyproject.toml constraints.txt | $(UV)
	$(PIP) --no-compile -e ".[demo]"
	touch $@

# It comes first, so that the other environments can be installed beside this one.
$(UV):
	@$(PYTHON) -c 'import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 15) and "halka needs Python 3.11 to 3.14: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(PIP) -q uv
