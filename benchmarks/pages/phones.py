"""halka's .pte files beside those of ExecuTorch's XNNPACK quantizer."""

from cases import CASES
from records import RESULTS

from pages.benchmark import Benchmark
from pages.markdown import goals_text, paragraphs, shape_text, table

_LABELS = {
    "peer": "XNNPACK quantizer",
    "peer_eager": "XNNPACK quantizer, eager attention",
    "halka": "**halka**",
}


def render(results: dict) -> str:
    return paragraphs(
        *(_section(CASES[name].title, entry) for name, entry in results.items()),
        goals_text([goal for name, entry in results.items() for goal in _goals(name, entry)]),
    )


def lead(methods: dict) -> float:
    """halka's speed ÷ the faster peer's."""
    return min(found["ms"] for name, found in methods.items() if name != "halka") / methods["halka"]["ms"]


def _goals(name: str, entry: dict) -> list[tuple[str, bool]]:
    methods = entry["methods"]
    ours, theirs = methods["halka"], methods["peer"]["agreement"]
    speed, drop = lead(methods), ours["fp32_quality"] - ours["quality"]
    goals = {
        "resnet18": [
            ("at most 12 MB", ours["bytes"] / 1e6, ours["bytes"] <= 12e6),
            ("agreement of 97.8%, and the peer's", ours["agreement"], ours["agreement"] >= max(97.8, theirs)),
            ("at most 1.05 of the peer's latency", 1 / speed, 1 / speed <= 1.05),
        ],
        "distilbert": [
            ("twice the peer's speed", speed, speed >= 2),
            ("a drop of at most 1", drop, drop <= 1),
        ],
    }
    return [(f"{CASES[name].title}, {goal} ({value:.2f})", met) for goal, value, met in goals[name]]


def _section(title: str, entry: dict) -> str:
    methods, rows = entry["methods"], []
    for name in (name for name in _LABELS if name in methods):
        row = methods[name]
        costs = [
            f"{row['bytes'] / 1e6:.1f}",
            f"{row['memory'] / 1e6:.0f}",
            f"{row['ms']:.1f}",
            f"{row['seconds']:.0f}",
        ]
        rows.append(
            [
                _LABELS[name],
                *costs,
                *([_accuracy(row), f"{row['agreement']:.2f}"] if "quality" in row else []),
            ]
        )
    ours = methods["halka"]
    facts = [
        f"**{title}.** halka ran with `{' '.join(ours['flags'])}`"
        + f", and chose: {entry['summary']}" * bool(entry["summary"])
    ]
    facts.append(f"Evaluated on {ours['samples']} samples, and timed on {shape_text(entry['timed_shape'])}")
    if unseen := ours.get("unseen"):
        facts.append(
            f"On {unseen['samples']} that the search never saw, halka's accuracy is {_accuracy(unseen)}"
        )
    header = ["method", "MB", "working memory, MB", "ms", "build, s", "accuracy (change)", "agreement"]
    return paragraphs(". ".join(facts) + ".", table(header, rows))


def _accuracy(row: dict) -> str:
    return f"{row['quality']:.2f} ({row['quality'] - row['fp32_quality']:+.2f})"


BENCHMARK = Benchmark(RESULTS / "phones.json", render)
