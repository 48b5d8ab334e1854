"""PyTorch's tutorial calls beside halka's."""

from cases import CASES
from records import RESULTS

from pages.benchmark import Benchmark
from pages.markdown import paragraphs, shape_text, table

BASELINE = "fp32"


def render(results: dict) -> str:
    sections = (_section(CASES[name].title, entry) for name, entry in results.items())
    return paragraphs(*sections)


def _section(title: str, entry: dict) -> str:
    rows, lines = entry["rows"], []
    for row in rows.values():
        quality = f"{row['quality']:.2f} ({row['quality'] - rows[BASELINE]['quality']:+.2f})"
        lines.append(
            [
                row["call"],
                "**halka**" if row["peer"] else "PyTorch",
                f"{row['bytes'] / 1e6:.1f}",
                f"{row['ms']:.1f}",
                *(quality, f"{row['agreement']:.2f}", f"{row['seconds']:.1f}"),
            ]
        )
    header = ["call", "by", "MB", "ms", "accuracy (change)", "agreement", "call, s"]
    return paragraphs(
        f"**{title}**, evaluated on {rows[BASELINE]['samples']} samples, and timed on "
        f"{shape_text(entry['timed_shape'])}.",
        table(header, lines, labels=2),
    )


BENCHMARK = Benchmark(RESULTS / "migration.json", render)
