"""Checks of a candidate beyond the evaluation data's own figures."""

from collections.abc import Sequence
from statistics import NormalDist

from halka.backends.runner import LibraryRunner
from halka.calibration import Batch
from halka.calibration.calling import Predictor
from halka.measure.quality import Outcome
from halka.measure.results import Estimate
from halka.progress import track
from halka.tasks import Task
from halka.tasks.expected_drop import ChangedAnswers, Mean, weighed
from halka.tasks.tally import finite, scored_first

_TRUST = 0.35  # the share by which the original's own probabilities may misjudge a drop
_UNLIKE = 2  # standard errors


def expected_drop(
    outcome: Outcome, file: LibraryRunner, original: Predictor, unlabelled: Sequence[Batch]
) -> float | None:
    """On new data: the measured drop, weighed with what the changed answers say. A gain earns nothing."""
    drop, changes = outcome.drop, outcome.changes
    if drop is None or drop.interval is None or changes is None:
        return None
    belief, implied = changes
    if unlabelled:
        answers = ChangedAnswers()
        for batch in track(unlabelled, "Comparing more answers"):
            scores, reference = (finite(scored_first(side(batch))[0]) for side in (file, original))
            answers.add(scores, reference, None)
        more = answers.drop(belief)
        # Data that the model was trained on can be much easier than new data.
        if implied.value - more.value < _UNLIKE * (implied.variance + more.variance) ** 0.5:
            implied = pooled(implied, outcome.quality.samples, more, sum(batch.size for batch in unlabelled))
    width = 2 * NormalDist().inv_cdf((1 + drop.confidence) / 2)
    measured = Mean(max(drop.value, 0), ((drop.interval[1] - drop.interval[0]) / width) ** 2)
    return weighed(measured, Mean(implied.value, implied.variance + (_TRUST * implied.value) ** 2)).value


def pooled(first: Mean, count: int, second: Mean, other_count: int) -> Mean:
    share = count / (count + other_count)
    variance = share**2 * first.variance + (1 - share) ** 2 * second.variance
    return Mean(share * first.value + (1 - share) * second.value, variance)


def agreement_on(
    task: Task, file: LibraryRunner, original: Predictor, batches: Sequence[Batch]
) -> Estimate | None:
    tally = task.tally()
    for batch in track(batches, "Comparing on long texts"):
        tally.add(batch, file(batch), original(batch))
    _, agreements = tally.budget_metrics(tally.result())
    name = next((metric.name for metric in agreements if metric.name in tally.paired), None)
    if name is None:
        return None
    return Estimate(name=name, value=tally.paired.value(name), interval=tally.paired.interval(name))
