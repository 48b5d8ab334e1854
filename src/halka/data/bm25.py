"""Okapi BM25 (Robertson and Zaragoza, 2009), with Lucene's weights, which are never negative."""

import re
from collections.abc import Iterator, Sequence

import numpy as np
from scipy import sparse

_K1, _B = 1.2, 0.75
_QUERIES_AT_ONCE = 64


def best_matches(queries: Sequence[str], passages: Sequence[str], count: int) -> Iterator[list[int]]:
    """For each query, the positions of the `count` best passages, the best first."""
    counts = _word_counts([*passages, *queries])
    weights, asked = counts[: len(passages)].tocoo(), counts[len(passages) :].sign()
    lengths, holders = weights.sum(1), np.bincount(weights.col, minlength=weights.shape[1])
    idf = np.log1p((len(passages) - holders + 0.5) / (holders + 0.5))
    damping = _K1 * (1 - _B + _B * lengths / max(lengths.mean(), 1))
    weights.data = idf[weights.col] * weights.data / (weights.data + damping[weights.row])
    by_word = weights.T.tocsr()
    for start in range(0, len(queries), _QUERIES_AT_ONCE):
        for scores in (asked[start : start + _QUERIES_AT_ONCE] @ by_word).toarray():
            best = np.sort(np.argpartition(-scores, count - 1)[:count])
            yield best[np.argsort(-scores[best], kind="stable")].tolist()


def _word_counts(texts: Sequence[str]) -> sparse.csr_array:
    """[texts, words]"""
    numbers: dict[str, int] = {}
    rows = [
        np.array(
            [numbers.setdefault(word, len(numbers)) for word in re.findall(r"\w+", text.casefold())], int
        )
        for text in texts
    ]
    places = np.repeat(np.arange(len(rows)), list(map(len, rows))), np.concatenate(rows)
    return sparse.csr_array((np.ones(len(places[0])), places), shape=(len(rows), len(numbers) + 1))
