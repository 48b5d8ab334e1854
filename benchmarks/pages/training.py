"""Training beside Brevitas."""

from records import RESULTS

from pages.benchmark import Benchmark
from pages.markdown import head_to_head, machine_text, met_text, paragraphs, points, shape_text, table, times

_MOST_COST = 1.6


def render(results: dict) -> str:
    texts = [entry for name, entry in results.items() if name.startswith("distilbert")]
    sections = [
        ("Fashion-MNIST", [results["fashion"]] if "fashion" in results else [], _fashion),
        ("DistilBERT SST-2", texts, _distilbert),
        ("The cost of a step", [results["cost"]] if "cost" in results else [], _cost),
    ]
    return paragraphs(
        *(
            paragraphs(f"### {title}", machine_text(entries), section(entries))
            for title, entries, section in sections
            if entries
        )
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
    return f"Accuracy after {steps:,} steps. The float network's is {fp32:.2f}.\n\n{table(header, lines)}"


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
    return f"The original's accuracy is {entries[0]['after']['fp32_quality']:.2f}.\n\n{table(header, lines)}"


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
    return table(["model", "batch", "float step, ms", "**halka**", "Brevitas", "goal", "met"], lines)


def summarize(results: dict) -> str:
    entries = {name: results[name] for name in ("fashion", "cost") if name in results}
    rows = [
        [
            "Fashion-MNIST, {}-bit weights and {}-bit activations".format(*row["bits"]),
            "Brevitas",
            points(row["halka"] - row["brevitas"]),
        ]
        for row in entries.get("fashion", {}).get("rows", ())
    ]
    rows += [
        [f"a step of {row['model']}", "Brevitas", "", times(row["brevitas"] / row["halka"])]
        for row in entries.get("cost", {}).get("rows", ())
        if "brevitas" in row
    ]
    return head_to_head(["case", "peer", "accuracy", "speed"], rows, entries.values())


BENCHMARK = Benchmark(
    "Training",
    "Quantization-aware training of a small CNN, from the same weights and for the same steps, with one "
    "seed. Distilling a pruned DistilBERT has no peer, and gains little in minutes on a CPU.",
    RESULTS / "training.json",
    "training-benchmarks.md",
    render,
    summarize,
)
