"""The sweep over architectures."""

import re
from collections import defaultdict

from records import RESULTS

from pages.benchmark import Benchmark
from pages.markdown import paragraphs, span_text, table


def render(results: dict) -> str:
    """Models that are frozen for the same reasons share a row."""
    results = results["all"]["models"]
    passed = {name: each for name, each in results.items() if "failure" not in each}
    by_causes = defaultdict(dict)
    for name, each in passed.items():
        by_causes["; ".join(sorted(set(map(_cause, each["frozen"])))) or "nothing"][name] = each
    rows = [
        [
            ", ".join(models),
            causes,
            span_text((sum(each["frozen"].values()) for each in models.values()), ".0%"),
            span_text((each["out_of_reach"] for each in models.values()), ".0%"),
        ]
        for causes, models in by_causes.items()
    ]
    return paragraphs(
        f"{len(passed)} of {len(results)} pass every step.",
        table(["models", "frozen by", "frozen", "out of reach"], rows, labels=2),
        *(f"**{name} failed**: {each['failure']}" for name, each in results.items() if name not in passed),
    )


def _cause(reason: str) -> str:
    """A reason without its explanation."""
    return re.split(r"[,:] ", reason.removeprefix("they are "))[0]


BENCHMARK = Benchmark(RESULTS / "architectures.json", render)
