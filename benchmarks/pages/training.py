"""Training beside Brevitas."""

from records import RESULTS

from pages.benchmark import Benchmark
from pages.markdown import counted, machine_text, met_text, paragraphs, shape_text, table

_MOST_COST = 1.6


def render(results: dict) -> str:
    texts = [entry for name, entry in results.items() if name.startswith("distilbert")]
    fashion, cost = ([results[name]] if name in results else [] for name in ("fashion", "cost"))
    sections = [(fashion, _fashion), (texts, _distilbert), (cost, _cost)]
    return paragraphs(
        *(section(entries) for entries, section in sections if entries), machine_text(fashion + texts or cost)
    )


def _fashion(entries: list[dict]) -> str:
    fp32, steps, rows = (entries[0][key] for key in ("fp32", "steps", "rows"))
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


def _distilbert(entries: list[dict]) -> str:
    lines = []
    for entry in entries:
        cut, before, after = entry["cut"], entry["before"], entry["after"]
        what = (
            f"`keep_flops={cut['keep_flops']}`"
            if "keep_flops" in cut
            else f"{cut['amount']:.0%} in {cut['structure']} blocks"
        )
        lines.append(
            [
                what + ", int8" * entry["int8"],
                f"{entry['minutes']:.0f}",
                f"{entry['steps']:,}",
                *(f"{x:.2f}" for x in (before["quality"], after["quality"], after["agreement"])),
                f"{entry['bytes'] / 1e6:.1f}",
                f"≥ {entry['goal']}",
                met_text(after["quality"] >= entry["goal"]),
            ]
        )
    header = ["cut", "minutes", "steps", "untrained", "**trained**", "agreement", "MB", "goal", "met"]
    original = entries[0]["after"]["fp32_quality"]
    return paragraphs(
        f"**DistilBERT SST-2.** The original's accuracy is {original:.2f}.", table(header, lines)
    )


def _cost(entries: list[dict]) -> str:
    lines = [
        [
            row["model"],
            shape_text(row["shape"]),
            f"{row['float']:.0f}",
            *(f"{row[key] / row['float']:.2f}×" if key in row else "" for key in ("halka", "brevitas")),
            f"≤ {_MOST_COST}×",
            met_text(row["halka"] <= _MOST_COST * row["float"]),
        ]
        for row in entries[0]["rows"]
    ]
    header = ["model", "batch", "float step, ms", "**halka**", "Brevitas", "goal", "met"]
    return paragraphs(
        f"**The cost of a step**, on {counted(entries[0]['threads'], 'thread')}.", table(header, lines)
    )


BENCHMARK = Benchmark(RESULTS / "training.json", render)
