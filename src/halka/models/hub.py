"""Fetching a model's files from the Hugging Face hub, and keeping its libraries off the screen."""

import json
import logging
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path, PurePosixPath
from typing import Any

from halka.errors import HalkaError, ModelError, brief, require

NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_SMALL_FILES = {".json", ".txt", ".model", ".spm", ".jinja", ".tiktoken", ".codes"}
_WEIGHTS = r"model([.-].*)?(?<!fp16)\.safetensors", r"pytorch_model(-.*)?\.bin"  # in order of preference
_GRAPHS = [
    f"{at}{name}.onnx" for name in ("model", "decoder_model_merged", "decoder_model") for at in ("", "onnx/")
]


@contextmanager
def quiet(bars: bool = False) -> Iterator[None]:
    """Hold back warnings, log lines and, unless `bars`, the hub libraries' progress bars."""
    with ExitStack() as undo, warnings.catch_warnings(action="ignore"):
        undo.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.ERROR)
        library = sys.modules.get("transformers")
        if library and not bars and library.logging.is_progress_bar_enabled():
            library.logging.disable_progress_bar()
            undo.callback(library.logging.enable_progress_bar)
        yield


@contextmanager
def loading(what: str) -> Iterator[None]:
    """Run another library's loader quietly, and turn its many kinds of failure into one."""
    try:
        with quiet():
            yield
    except HalkaError:
        raise
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise needs_trust(f"Loading {what} runs code that comes with the model") from error
        raise ModelError(f"Cannot load {what}: {brief(error)}") from error


def needs_trust(reason: str) -> ModelError:
    return ModelError(f"{reason}. If you trust its source, add --trust (in Python, trust=True).")


def read_json(path: Path, default: Any = None) -> Any:
    """The content of a model's JSON file; `default` if there is no such file."""
    if not path.is_file():
        return default
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ModelError(f"Cannot read {path}: {brief(error)}") from error


def write_json(path: Path, content: Any) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")


def fetch(name: str, weights: bool = True, trust: bool = False) -> Path:
    """The cache's folder for a hub model, filled with the files that halka uses and no others."""
    extra = "vision" if name.startswith("timm/") else "text"
    hub = require("huggingface_hub", extra)
    without_bars = require("huggingface_hub.utils", extra).disable_progress_bars

    with quiet(bars=True):
        try:  # unlike a download, this does not retry for half a minute when there is no network
            files = [entry.rfilename for entry in hub.model_info(name, timeout=10).siblings]
        except Exception as error:
            for settings in ("config.json", ADAPTER_CONFIG):
                if isinstance(cached := hub.try_to_load_from_cache(name, settings), str):
                    return Path(cached).parent
            raise ModelError(
                f"There is no file or folder {name}, and the Hugging Face hub gave no model of that name "
                f"({_cause(error)}). Check the spelling and the connection; for a private model, "
                "run `hf auth login`."
            ) from error
        if (settings := ADAPTER_CONFIG if ADAPTER_CONFIG in files else "config.json") not in files:
            raise ModelError(f"{name} has no config.json, so it is not a whole transformers or timm model.")
        small, large = _wanted(files, trust)
        if weights and not large and any(file.endswith(".onnx") for file in files):
            raise ModelError(
                f"{name} is several ONNX files. Download the one to compress, and give its path."
            )
        try:
            with without_bars():
                folder = Path(hub.hf_hub_download(name, settings)).parent
            for file in small + (large if weights else []):
                if not (folder / file).exists():
                    with without_bars() if file in small else nullcontext():
                        hub.hf_hub_download(name, file)
        except Exception as error:
            raise ModelError(f"Cannot download {name} ({_cause(error)}): {brief(error)}") from error
    return folder


def _cause(error: BaseException) -> str:
    """The hub client's own messages are long, and alike for a typing error and a lost connection."""
    status = getattr(getattr(error, "response", None), "status_code", None)
    if status:
        return f"HTTP {status}"
    return _cause(error.__cause__) if error.__cause__ else type(error).__name__


def _wanted(files: list[str], trust: bool) -> tuple[list[str], list[str]]:
    """Settings and weights, from the top folder and from sentence-transformers' numbered ones."""
    paths = _settings_and_weights(files)
    small = [str(path) for path in paths if path.suffix in _SMALL_FILES or (trust and path.suffix == ".py")]
    large = [ADAPTER_WEIGHTS] if {ADAPTER_CONFIG, ADAPTER_WEIGHTS} <= set(files) else weights_among(files)
    if not large and (graph := onnx_among(files)):
        large = [
            graph,
            *(file for file in files if re.fullmatch(rf"{re.escape(graph)}[._]data(_\d+)?", file)),
        ]
    return small, large


def onnx_among(files: list[str]) -> str | None:
    """The whole float model, by its usual names; or the only file."""
    graphs = [file for file in files if file.endswith(".onnx")]
    halves = any(PurePosixPath(file).name == "encoder_model.onnx" for file in graphs)
    usual = (name for name in _GRAPHS if name in graphs and not halves)
    return next(usual, graphs[0] if len(graphs) == 1 else None)


def weights_among(files: list[str]) -> list[str]:
    """Those of PyTorch."""
    paths = _settings_and_weights(files)
    large: list[str] = []
    for parent in dict.fromkeys(path.parent for path in paths):
        choices = (
            [str(path) for path in paths if path.parent == parent and re.fullmatch(pattern, path.name)]
            for pattern in _WEIGHTS
        )
        large += next(filter(None, choices), [])
    return large


def _settings_and_weights(files: list[str]) -> list[PurePosixPath]:
    return [PurePosixPath(file) for file in files if re.fullmatch(r"(\d+_\w+/)?[^/]+", file)]
