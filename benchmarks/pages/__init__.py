"""Results in, Markdown out. Nothing here imports PyTorch or a peer.

Each benchmark has a module here with a `BENCHMARK`, and a page in docs/ with the two markers.
"""

from pathlib import Path

from pages import architectures, int8, kernels, language, migration, phones, pruning, search, training
from pages.benchmark import Benchmark
from pages.markdown import paragraphs

# In the order of the front page.
BENCHMARKS = [
    module.BENCHMARK
    for module in (search, int8, phones, language, kernels, pruning, training, migration, architectures)
]
FRONT_PAGE = "benchmarks.md"
START, END = "<!-- results: written by `make benchmark-pages` -->", "<!-- end of results -->"
_UNMEASURED = "This benchmark has no results yet."


def current_pages(docs: Path) -> dict[Path, str]:
    """Each page as it should be: its own prose, with today's results between the markers."""
    blocks, sections = {}, []
    for benchmark in BENCHMARKS:
        results = benchmark.read()
        blocks[benchmark.page] = benchmark.render(results) if results else _UNMEASURED
        sections.append(_front_section(benchmark, results))
    blocks[FRONT_PAGE] = paragraphs(*sections)
    return {docs / page: _spliced(docs / page, block) for page, block in blocks.items()}


def _front_section(benchmark: Benchmark, results: dict) -> str:
    return paragraphs(
        f"## {benchmark.title}",
        f"{benchmark.method} [Figures and method]({benchmark.page}).",
        benchmark.summarize(results) if results else _UNMEASURED,
    )


def _spliced(path: Path, block: str) -> str:
    before, _, rest = path.read_text(encoding="utf-8").partition(START)
    if END not in rest:
        raise SystemExit(f"{path} needs the lines {START} and {END}")
    return paragraphs(before + START, block, rest[rest.index(END) :])
