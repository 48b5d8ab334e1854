"""Results in, Markdown out. Nothing here imports PyTorch or a peer.

Each benchmark has a module here with a `BENCHMARK`, and a pair of markers in docs/benchmarks.md.
"""

from pages import (
    architectures,
    int8,
    kernels,
    language,
    libraries,
    micro,
    migration,
    onnx_files,
    phones,
    pruning,
    search,
    training,
)
from pages.markdown import paragraphs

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
    )
]
START, END = "<!-- results: {} -->", "<!-- end -->"


def with_results(page: str) -> str:
    """The page as it should be: its own prose, with today's results between each pair of markers."""
    for benchmark in BENCHMARKS:
        start = START.format(benchmark.results.name)
        before, _, rest = page.partition(start)
        old, end, after = rest.partition(END)
        if not end or START.partition("{")[0] in old:
            raise SystemExit(f"The page needs the line {start}, and {END} after it.")
        results = benchmark.read()
        block = benchmark.render(results) if results else "This benchmark has no results yet."
        page = paragraphs(before + start, block, end + after)
    return page
