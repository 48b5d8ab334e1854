"""Training beside Brevitas."""

from records import RESULTS

from pages.benchmark import Benchmark
from pages.markdown import met_text, paragraphs, shape_text, table

_MOST_COST, _LEAST_ACCURACY = 1.6, 90.0


def render(results: dict) -> str:
    return paragraphs(
        _fashion(results["fashion"]), _distilbert(results["distilbert"]), _cost(results["cost"])
    )


def _fashion(entry: dict) -> str:
    fp32, steps, rows = (entry[key] for key in ("fp32", "steps", "rows"))
    lines = [
        [
            "{} and {}".format(*row["bits"]),
            *(f"{row[key]:.2f} ({row[key] - fp32:+.2f})" for key in ("before", "halka", "brevitas")),
            f"falls ≤ {row['allowed']}",
            met_text(fp32 - row["halka"] <= row["allowed"]),
        ]
        for row in rows
    ]
    header = ["bits of weights and activations", "untrained", "**halka**", "Brevitas", "goal", "met"]
    return paragraphs(
        f"**Fashion-MNIST**, after {steps:,} steps. The float network's accuracy is {fp32:.2f}.",
        table(header, lines),
    )


def _distilbert(entry: dict) -> str:
    before, after = entry["before"], entry["after"]
    line = [
        f"`keep_flops={entry['cut']['keep_flops']}`",
        f"{entry['seconds'] / 60:.0f}",
        f"{entry['steps']:,}",
        *(f"{x:.2f}" for x in (before["quality"], after["quality"], after["agreement"])),
        f"{entry['bytes'] / 1e6:.1f}",
        f"≥ {_LEAST_ACCURACY}",
        met_text(after["quality"] >= _LEAST_ACCURACY),
    ]
    header = ["cut", "minutes", "steps", "untrained", "**trained**", "agreement", "MB", "goal", "met"]
    text = f"**DistilBERT SST-2.** The original's accuracy is {after['fp32_quality']:.2f}."
    return paragraphs(text, table(header, [line]))


def _cost(entry: dict) -> str:
    lines = [
        [
            row["model"],
            shape_text(row["shape"]),
            f"{row['float']:.0f}",
            *(f"{row[key] / row['float']:.2f}×" if key in row else "" for key in ("halka", "brevitas")),
            f"≤ {_MOST_COST}×",
            met_text(row["halka"] <= _MOST_COST * row["float"]),
        ]
        for row in entry["rows"]
    ]
    header = ["model", "batch", "float step, ms", "**halka**", "Brevitas", "goal", "met"]
    return paragraphs("**The cost of a step.**", table(header, lines))


BENCHMARK = Benchmark(RESULTS / "training.json", render)
