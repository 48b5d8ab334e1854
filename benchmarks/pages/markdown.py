"""Tables, and the phrases and cells that several benchmarks share."""

from collections.abc import Iterable, Sequence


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


def machine_text(entries: Iterable[dict]) -> str:
    """A sentence for each machine among entries that `runtimes.circumstances` was added to."""
    sentences = []
    for entry in entries:
        machine, threads = entry["machine"], counted(entry["threads"], "thread")
        packages = ", ".join(f"{name} {number}" for name, number in machine["versions"].items())
        sentences.append(f"Measured with {threads} on {machine['cpu']} ({machine['system']}): {packages}.")
    return paragraphs(*dict.fromkeys(sentences))
