"""Time against depth, and memory against size."""

from records import RESULTS

from pages.benchmark import Benchmark
from pages.markdown import paragraphs, table


def render(results: dict) -> str:
    ratios, memory = results["depth"]["ratios"], results["memory"]
    rows = [[model, *(f"{ratio:.1f}" for ratio in own.values())] for model, own in ratios.items()]
    size, peak = memory["bytes"] / 1e9, memory["peak_bytes"] / 1e9
    return paragraphs(
        table(["100 layers ÷ 10", *ratios["MLP"]], rows),
        f"The MLP of {size:.1f} GB peaks at {peak:.1f} GB, which is {peak / size:.1f} times its size.",
    )


BENCHMARK = Benchmark(RESULTS / "scaling.json", render)
