"""PyTorch's tutorial calls beside halka's."""

from cases import CASES
from records import RESULTS

from pages.benchmark import Benchmark
from pages.markdown import head_to_head, machine_text, paragraphs, points, shape_text, table, times

BASELINE = "fp32"


def render(results: dict) -> str:
    sections = (_section(CASES[name].title, entry) for name, entry in results.items())
    return paragraphs(machine_text(results.values()), *sections)


def _section(title: str, entry: dict) -> str:
    rows, lines = entry["rows"], []
    for row in rows.values():
        quality = f"{row['quality']:.2f} ({row['quality'] - rows[BASELINE]['quality']:+.2f})"
        lines.append(
            [
                row["call"],
                "**halka**" if row["peer"] else "PyTorch",
                f"{row['bytes'] / 1e6:.1f}",
                *(f"{row['ms']:.1f}", f"{rows[BASELINE]['ms'] / row['ms']:.2f}×"),
                *(quality, f"{row['agreement']:.2f}", f"{row['seconds']:.1f}"),
            ]
        )
    header = ["call", "by", "MB", "ms", "speed-up", "accuracy (change)", "agreement", "call, s"]
    return paragraphs(
        f"### {title}",
        f"Evaluated on {rows[BASELINE]['samples']} samples, and timed on {shape_text(entry['timed_shape'])}.",
        table(header, lines, labels=2),
    )


def summarize(results: dict) -> str:
    lines = [
        [
            f"{CASES[name].title}, {row['call']}",
            peer["call"],
            times(peer["ms"] / row["ms"]),
            times(peer["bytes"] / row["bytes"]),
            points(row["quality"] - peer["quality"]),
        ]
        for name, entry in results.items()
        for row in entry["rows"].values()
        if (peer := entry["rows"].get(row["peer"]))
    ]
    return head_to_head(["halka", "peer", "speed", "size", "accuracy"], lines, results.values())


BENCHMARK = Benchmark(
    "PyTorch's tutorial calls",
    "`quantize_dynamic` and `torch.nn.utils.prune` beside the calls that replace them, all inside PyTorch.",
    RESULTS / "migration.json",
    "migrating.md",
    render,
    summarize,
)
