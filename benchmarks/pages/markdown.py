"""Tables, and the phrases and cells that several benchmarks share."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def paragraphs(*parts: str) -> str:
    return "\n\n".join(parts)


def table(header: Sequence[str], rows: Iterable[Sequence[str]], labels: int = 1) -> str:
    """The first `labels` columns are set left, and the rest right. A short row ends in empty cells."""
    rule = ["---"] * labels + ["---:"] * (len(header) - labels)
    lines = ([*line, *[""] * (len(header) - len(line))] for line in (header, rule, *rows))
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def shape_text(shape: Iterable[int]) -> str:
    return " × ".join(map(str, shape))


def met_text(met: bool) -> str:
    return "yes" if met else "**no**"


def goals_text(goals: Sequence[tuple[str, bool]]) -> str:
    """How many are met, and the text of each that is not."""
    missed = [text for text, met in goals if not met]
    total = f"{len(goals) - len(missed)} of {counted(len(goals), 'goal')} met."
    return f"{total} **Missed:** {'; '.join(missed)}." if missed else total


def span_text(values: Iterable[float], form: str) -> str:
    ordered = sorted(values)
    return " to ".join(dict.fromkeys(format(value, form) for value in (ordered[0], ordered[-1])))


def origin_text(results: dict[str, dict]) -> str:
    """The commit, machine and versions of a benchmark's rows. Those that share them share a sentence."""
    rows = defaultdict(list)
    for name, entry in results.items():
        machine = entry["machine"]
        source = f"commit {entry['commit']}"
        cpu = f"{machine['cpu']}, {machine['isa']}, {machine['system']}"
        packages = ", ".join(f"{package} {number}" for package, number in machine["versions"].items())
        rows[f"{source}, {counted(entry['threads'], 'thread')} of {cpu}: {packages}"].append(f"`{name}`")
    return "\n".join(f"- <sub>{', '.join(names)}: {origin}.</sub>" for origin, names in rows.items())


def save_svg(figure: "Figure", path: Path) -> None:
    """With no date and fixed ids, so that the same results give the same file."""
    from matplotlib import rc_context

    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "halka"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
