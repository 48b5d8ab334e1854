"""The floor under a compressed file's quality: what the default must hold, and any other is told against."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from halka.tasks.classification import ACCURACY, TOP1
from halka.tasks.intervals import Interval
from halka.tasks.metrics import COSINE, DIFFERENCES, RELATIVE_ERROR, Metric, Quality
from halka.tasks.table import METRICS

_ONE_STANDARD_ERROR = 0.68  # the confidence of the interval that allows for the size of the sample


class Miss(NamedTuple):
    text: str
    room: float  # about the share of the outputs' squared error that would be just within the floor


def floor_misses(
    quality: Quality,
    interval: Callable[[str, float], Interval | None] = lambda name, confidence: None,
    metrics: Iterable[Metric] = METRICS.values(),
) -> list[Miss]:
    """The `metrics` that are beyond their floor by more than a standard error.

    `interval(name, confidence)` is that of a score's drop or of an agreement, as `Paired` gives it.
    """
    misses, waived = [], _waived(quality)
    for metric in sorted(metrics, key=lambda metric: not metric.is_score):
        name, limit = metric.name, metric.floor
        if limit is None or metric in waived or name not in quality.reference_scores | quality.agreement:
            continue
        ends = interval(name, _ONE_STANDARD_ERROR)
        if metric.is_score:
            loss = metric.drop(quality.reference_scores[name], quality.scores[name])
            least = ends[0] if ends else loss
        else:
            loss = abs(metric.perfect - quality.agreement[name])
            least = metric.perfect - ends[1] if ends else loss
        if min(loss, least) > limit.most + 1e-9:
            misses.append(Miss(limit.text.format(loss, limit.most), (limit.most / loss) ** limit.power))
    return misses


def _waived(quality: Quality) -> list[Metric]:
    waived = []
    # Few labels cannot show that accuracy holds, and only then must the answers.
    ends, limit = quality.accuracy_drop_interval, ACCURACY.floor
    if ends and limit and ends[1] <= limit.most:
        waived.append(TOP1)
    if any(METRICS[name].stands_alone for name in quality.agreement):
        waived += DIFFERENCES
    if quality.agreement.get(RELATIVE_ERROR.name) == 0:  # rows of zeros have no cosine
        waived.append(COSINE)
    return waived
