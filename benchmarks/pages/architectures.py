"""The sweep over architectures."""

import re

from records import RESULTS

from pages.benchmark import Benchmark
from pages.markdown import table


def render(results: dict) -> str:
    header = ["model", "from", "steps", "frozen by", "FLOPs cut", "parameters cut", "frozen", "out of reach"]
    return table(header, ([name, each["library"], *_cells(each)] for name, each in results.items()), labels=4)


def _cells(result: dict) -> list[str]:
    if "failure" in result:
        return [f"**failed**: {result['failure']}"]
    frozen = result["frozen"]
    shares = result["flops_cut"], result["parameters_cut"], sum(frozen.values()), result["out_of_reach"]
    return [
        "pass, with `generate()`" if result["generates"] else "pass",
        "; ".join(dict.fromkeys(map(_cause, frozen))),
        *(f"{share:.0%}" for share in shares),
    ]


def _cause(reason: str) -> str:
    """A reason without its explanation."""
    return re.split(r"[,:] ", reason.removeprefix("they are "))[0]


def summarize(results: dict) -> str:
    return f"{sum('failure' not in each for each in results.values())} of {len(results)} pass every step."


BENCHMARK = Benchmark(
    "Architectures",
    "Small versions of known models are pruned, quantized, saved and exported. This is a check, with no peer "
    "and no timing.",
    RESULTS / "architectures.json",
    "architectures.md",
    render,
    summarize,
)
