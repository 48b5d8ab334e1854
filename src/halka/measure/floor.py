"""The floor under a compressed file's quality: what the default must hold, and any other is told against."""

from collections.abc import Callable
from typing import NamedTuple

from halka.tasks.intervals import Interval
from halka.tasks.metrics import Quality

_ONE_STANDARD_ERROR = 0.68  # the confidence of the interval that allows for the size of the sample


class _Limit(NamedTuple):
    most: float  # loss
    text: str  # of the loss and the limit
    power: int  # 1 if the loss grows as the outputs' squared error does, 2 if as its root


# A score's loss is its drop, and an agreement's is what it lacks. Changed answers are about as often right
# as wrong, so two in a hundred go with a point of accuracy. An error of 14% goes with a cosine of 0.99.
_LIMITS = {
    "accuracy": _Limit(1, "accuracy falls by {:.2f} points, where the floor allows {:g}", 2),
    "spearman": _Limit(1, "Spearman's correlation falls by {:.2f} points, where the floor allows {:g}", 1),
    "perplexity": _Limit(3, "perplexity rises by {:.1f}%, where the floor allows {:g}%", 1),
    "top1": _Limit(2, "{:.1f}% of the answers change, where the floor allows {:g}%", 2),
    "decisions": _Limit(1, "{:.1f}% of the labels' decisions change, where the floor allows {:g}%", 2),
    "cosine": _Limit(0.01, "the cosine with the original is {:.4f} under 1, where the floor allows {:g}", 1),
    "relative_error": _Limit(14, "the outputs are off by {:.1f}%, where the floor allows {:g}%", 2),
}


class Miss(NamedTuple):
    text: str
    room: float  # about the share of the outputs' squared error that would be just within the floor


def floor_misses(
    quality: Quality, interval: Callable[[str, float], Interval | None] = lambda name, confidence: None
) -> list[Miss]:
    """The figures that are beyond the floor by more than a standard error.

    `interval(name, confidence)` is that of a score's drop or of an agreement, as `Paired` gives it.
    """
    new, old, agreement = quality.scores, quality.reference_scores, quality.agreement
    losses: dict[str, tuple[float, float]] = {}  # as measured, and the least that the sample allows for
    for name in (name for name in _LIMITS if name in old):
        drop = 100 * (new[name] / old[name] - 1) if name == "perplexity" else old[name] - new[name]
        losses[name] = drop, (interval(name, _ONE_STANDARD_ERROR) or [drop])[0]
    # Few labels cannot show that accuracy holds, and then the answers must.
    proven = quality.accuracy_drop_interval and quality.accuracy_drop_interval[1] <= _LIMITS["accuracy"].most
    for name in (name for name in ("top1", "decisions") if name in agreement and not proven):
        most = (interval(name, _ONE_STANDARD_ERROR) or [agreement[name]])[-1]
        losses[name] = 100 - agreement[name], 100 - most
    if "cosine" in agreement and agreement.get("relative_error") != 0:  # rows of zeros have no cosine
        losses["cosine"] = (1 - agreement["cosine"],) * 2
    if "relative_error" in agreement:
        losses["relative_error"] = (100 * agreement["relative_error"],) * 2
    return [
        Miss(limit.text.format(loss, limit.most), (limit.most / loss) ** limit.power)
        for name, (loss, least) in losses.items()
        if min(loss, least) > (limit := _LIMITS[name]).most + 1e-9
    ]
