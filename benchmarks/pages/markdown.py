"""Tables, and the phrases and cells that several pages share."""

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


def machine_text(entries: Iterable[dict], versions: bool = True) -> str:
    """A sentence for each machine among entries that `runtimes.circumstances` was added to."""
    sentences = []
    for entry in entries:
        machine, threads = entry["machine"], counted(entry["threads"], "thread")
        packages = ", ".join(f"{name} {number}" for name, number in machine["versions"].items())
        where = f"Measured with {threads} on {machine['cpu']} ({machine['system']})"
        sentences.append(f"{where}: {packages}." if versions else f"{where}.")
    return paragraphs(*dict.fromkeys(sentences))


def head_to_head(header: Sequence[str], rows: Iterable[Sequence[str]], entries: Iterable[dict]) -> str:
    """A table of the front page, whose first two columns are the case and the peer, and its hardware."""
    return paragraphs(table(header, rows, labels=2), machine_text(entries, versions=False))


def times(ratio: float) -> str:
    """How many times better halka does. A loss is bold."""
    text = f"{ratio:.2f}" if ratio >= 0.01 else f"{ratio:.1g}"
    return f"**{text}×**" if float(text) < 1 else f"{text}×"


def points(lead: float) -> str:
    """By how many points halka leads. A loss is bold."""
    text = f"{lead:+z.2f}"
    return f"**{text}**" if float(text) < 0 else text
