"""Queries with passages, and how relevant each passage is."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace

from halka.data.cells import key, number, text
from halka.data.columns import find_column
from halka.data.labels import numeric_labels
from halka.data.options import ReadOptions
from halka.data.samples import Samples, whole_groups
from halka.data.tables import Table
from halka.data.texts import text_in

# The names of its column. One called "score" or "rank" is as likely a retriever's, and numbers may be ids.
_RELEVANCE = ("relevance", "relevant", "rel", "grade", "isselected", "label", "labels")
_QUERIES, _PASSAGES = {"query", "question"}, {"passage", "context", "document", "positive"}
_MOST_PASSAGES = 100  # of a query, where a file has more samples than are wanted

_Row = tuple[int, tuple[str, ...], str]  # its line, its query and passage, and its label


def are_queries(table: Table, columns: list[int]) -> bool:
    """Whether the names of a pair's columns say that the first is a query for the second."""
    names = [key(table.columns[column]) for column in columns]
    return len(names) == 2 and names[0] in _QUERIES and names[1] in _PASSAGES


def are_answers(samples: Samples, options: ReadOptions) -> bool:
    """Whether each row is a query with the passage that answers it, and so needs no label.

    Where most queries have several passages, those are as likely a retriever's candidates.
    """
    passages = Counter(query for query, _ in set(samples.inputs))
    alone = sum(count == 1 for count in passages.values())
    return options.wants_labels and samples.labels is None and 2 * alone > passages.total()


def relevance_in(samples: Samples) -> list[float] | None:
    """As for classes, a blank or a negative number means no label."""
    if samples.labels is None or not any(value for value, _ in samples.labels):
        return None
    written = {"": "-1", "false": "0", "true": "1"}
    labels = [(written.get(value.lower(), value), place) for value, place in samples.labels]
    return numeric_labels(replace(samples, labels=labels), "relevance")


def read_judgements(table: Table, columns: list[int], options: ReadOptions) -> Samples:
    """One pass counts each query's passages, and a second reads those of the chosen queries."""
    label, keys = None, {key(name): name for name in table.columns}
    named = options.label_column or next((keys[name] for name in _RELEVANCE if name in keys), None)
    if options.wants_labels and named:
        label = find_column(table, "label", named)
    elif options.wants_labels and len(keys) > len(columns):
        table.notes.append("No labels. If a column holds the relevance, say so with --label-column.")

    def rows() -> Iterator[_Row]:
        for line, cells in table.rows():
            texts = tuple(text_in(table, line, cells[column]) for column in columns)
            yield line, texts, "" if label is None else text(cells[label])

    passages = Counter(hash(texts[0]) if all(texts) else None for _, texts, _ in rows())
    skipped, limit = passages.pop(None, 0), options.limit
    most = limit if passages.total() <= limit else min(limit, max(_MOST_PASSAGES, limit // len(passages)))
    queries = whole_groups(
        {query: min(count, most) for query, count in passages.items()}, limit, options.seed
    )
    lists: dict[str, list[_Row]] = defaultdict(list)
    for row in (row for row in rows() if all(row[1]) and hash(row[1][0]) in queries):
        (own := lists[row[1][0]]).append(row)
        if len(own) > 2 * most:
            own[:] = _most_relevant(own, most)
    chosen = sorted(row for own in lists.values() for row in _most_relevant(own, most))
    notes = table.notes + [f"Skipped {skipped:,} rows without text."] * bool(skipped)
    if any(passages[query] > most for query in queries):
        notes.append(f"Each query keeps {most:,} passages: the relevant ones, and then the first.")
    return Samples(
        [texts for _, texts, _ in chosen],
        passages.total(),
        notes,
        None if label is None else [(value, table.place(line)) for line, _, value in chosen],
        places=[table.position(line) for line, _, _ in chosen],
    )


def _most_relevant(rows: list[_Row], count: int) -> list[_Row]:
    return sorted(rows, key=lambda row: -(number(row[2]) or row[2].lower() == "true"))[:count]
