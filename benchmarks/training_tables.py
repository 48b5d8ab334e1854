"""Write the results of training.py into docs/training-benchmarks.md."""

import json

from tables import ROOT, machine_text, table, write_results

RESULTS = ROOT / "benchmarks" / "results" / "training.json"
_START = "<!-- results: written by benchmarks/training_tables.py -->"
_MOST_COST = 1.6


def render(results: dict) -> str:
    texts = [entry for name, entry in results.items() if name.startswith("distilbert")]
    sections = [
        ("Fashion-MNIST", [results["fashion"]] if "fashion" in results else [], _fashion),
        ("DistilBERT SST-2", texts, _distilbert),
        ("The cost of a step", [results["cost"]] if "cost" in results else [], _cost),
    ]
    return "\n\n".join(
        "\n\n".join([f"### {title}", *dict.fromkeys(map(machine_text, entries)), section(entries)])
        for title, entries, section in sections
        if entries
    )


def _met(met: bool) -> str:
    return "yes" if met else "**no**"


def _fashion(entries: list[dict]) -> str:
    fp32, steps, rows = (entries[0][key] for key in ("fp32", "steps", "rows"))
    lines = [
        [
            "{} and {}".format(*row["bits"]),
            *(f"{row[key]:.2f} ({row[key] - fp32:+.2f})" for key in ("before", "halka", "brevitas")),
            f"falls ≤ {row['allowed']}",
            _met(fp32 - row["halka"] <= row["allowed"]),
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
                _met(after["quality"] >= entry["goal"]),
            ]
        )
    header = ["cut", "minutes", "steps", "untrained", "**trained**", "agreement", "MB", "goal", "met"]
    return f"The original's accuracy is {entries[0]['after']['fp32_quality']:.2f}.\n\n{table(header, lines)}"


def _cost(entries: list[dict]) -> str:
    lines = [
        [
            row["model"],
            " × ".join(map(str, row["shape"])),
            f"{row['float']:.0f}",
            *(f"{row[key] / row['float']:.2f}×" if key in row else "" for key in ("halka", "brevitas")),
            f"≤ {_MOST_COST}×",
            _met(row["halka"] <= _MOST_COST * row["float"]),
        ]
        for row in entries[0]["rows"]
    ]
    return table(["model", "batch", "float step, ms", "**halka**", "Brevitas", "goal", "met"], lines)


if __name__ == "__main__":
    write_results(ROOT / "docs" / "training-benchmarks.md", _START, render(json.loads(RESULTS.read_text())))
