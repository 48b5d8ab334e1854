"""Results in, Markdown out. Nothing here imports PyTorch or a peer.

Each benchmark has a module here with a `BENCHMARK`, and a pair of markers in docs/benchmarks.md.
"""

from data_sets import DATA_SETS

from pages import (
    architectures,
    headline,
    int8,
    kernels,
    language,
    libraries,
    micro,
    migration,
    onnx_files,
    phones,
    pruning,
    scaling,
    search,
    training,
)
from pages.markdown import origin_text, paragraphs, table

BENCHMARKS = [
    module.BENCHMARK
    for module in (
        search,
        int8,
        libraries,
        onnx_files,
        phones,
        micro,
        language,
        kernels,
        pruning,
        training,
        migration,
        architectures,
        scaling,
    )
]
START, END = "<!-- results: {} -->", "<!-- end -->"


def with_results(page: str) -> str:
    """The page as it should be: its own prose, with today's results between each pair of markers."""
    for benchmark in BENCHMARKS:
        results = benchmark.read()
        page = _with_block(
            page, benchmark.results.stem, paragraphs(benchmark.render(results), origin_text(results))
        )
    sources = ((each.contents, each.source) for each in DATA_SETS.values())
    return _with_block(page, "data", table(["files", "source"], sources, labels=2))


def with_headline(readme: str) -> str:
    return _with_block(readme, "headline", headline.render())


def _with_block(page: str, name: str, block: str) -> str:
    before, _, rest = page.partition(start := START.format(name))
    old, end, after = rest.partition(END)
    if not end or START.partition("{")[0] in old:
        raise SystemExit(f"The page needs the line {start}, and {END} after it.")
    return paragraphs(before + start, block, end + after)
