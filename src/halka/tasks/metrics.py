"""What a metric is, and the metrics that several tasks share."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from halka.tasks.intervals import Interval, jackknife, share_interval


@dataclass
class Quality:
    """`scores` are against labels, `agreement` is against the reference; shares are in percent."""

    samples: int
    scores: dict[str, float] = field(default_factory=dict)
    reference_scores: dict[str, float] = field(default_factory=dict)
    agreement: dict[str, float] = field(default_factory=dict)
    accuracy_drop_interval: Interval | None = None
    drop_intervals: dict[str, Interval] = field(default_factory=dict)  # of each score, paired, at 95%

    def interval_of(self, name: str) -> Interval | None:
        """Older reports have only the accuracy's."""
        return self.accuracy_drop_interval if name == "accuracy" else self.drop_intervals.get(name)


class Limit(NamedTuple):
    """A metric's part in the floor on quality."""

    most: float  # loss
    text: str  # of the loss and the limit
    power: int  # 1 if the loss grows as the outputs' squared error does, 2 if as its root


def mean_percent(rows: Tensor) -> float:
    """rows: [samples, 1], or [samples, 2] with each one's summed part and its weight."""
    return (
        100
        * float(rows[:, 0].sum())
        / max(float(rows[:, 1].sum()) if rows.shape[1] > 1 else len(rows), 1e-30)
    )


@dataclass(frozen=True)
class Metric:
    """A score, which is against labels and judged by its drop; or an agreement with the original.

    Attributes:
        name: its key in a report.
        form: formats a value.
        unit: of a score's drop. An agreement has none.
        rises: whether less is better, so that a score's drop is its rise; in percent, if that is the unit.
        perfect: an agreement's value for the original itself.
        figure: the drop or the agreement, from a row for each sample. Without it there is no interval.
        answers: how many answers those rows count, if the figure is a share of them.
        exact_interval: from the rows and a confidence, in place of the jackknife's.
        error_for: about the squared error of the outputs, as a share of their variance, that goes with a
            loss. It tells a search where to try. A budget can be only about a metric that has one.
        stands_alone: whether an agreement covers what the outputs are for, and waives their floor.
    """

    name: str
    label: str
    form: str = "{:.2f}%"
    unit: str | None = None
    rises: bool = False
    perfect: float = 100
    figure: Callable[[Tensor], float] | None = None
    answers: Callable[[Tensor], float] | None = None
    exact_interval: Callable[[Tensor, float], Interval] | None = None
    floor: Limit | None = None
    error_for: Callable[[float], float] | None = None
    drop_form: str = ".2f"
    stands_alone: bool = False
    of_classes: bool = (
        False  # whether only the top class counts, so that errors are judged among the contenders
    )

    @property
    def is_score(self) -> bool:
        return self.unit is not None

    @property
    def noun(self) -> str:
        """The label, within a sentence."""
        return self.label.lower() if self.label.lower() == self.name else self.label

    def drop(self, old: float, new: float) -> float:
        if not self.rises:
            return old - new
        return 100 * (new / old - 1) if self.unit == "%" else new - old

    def after(self, old: float, drop: float) -> float:
        if not self.rises:
            return old - drop
        return old * (1 + drop / 100) if self.unit == "%" else old + drop

    def change_text(self, drop: float) -> str:
        """As a change of the score, without the unit."""
        return format((drop if self.rises else -drop) + 0.0, f"+{self.drop_form}")

    def interval(self, rows: Tensor, confidence: float) -> Interval | None:
        if self.exact_interval:
            return self.exact_interval(rows, confidence)
        if (figure := self.figure) is None:
            return None
        answers = self.answers(rows) if self.answers else 0
        return jackknife(lambda kept: figure(rows[kept]), len(rows), confidence, answers and 100 / answers)


def linear_error(for_a_unit: float) -> Callable[[float], float]:
    return lambda loss: for_a_unit * max(loss, 0.02)


def square_error(for_a_percent: float) -> Callable[[float], float]:
    return lambda loss: (for_a_percent * loss) ** 2


def exact_share(rows: Tensor, confidence: float) -> Interval:
    """The interval of `mean_percent` where each row is 0 or 1."""
    return share_interval(int(rows.sum()), len(rows), confidence)


def counted(rows: Tensor) -> float:
    return float(rows[:, -1].sum())


# Its loss is in percent of the original's score.
USERS_METRIC = Metric("metric", "Your metric", "{:.5g}", "", error_for=linear_error(0.015), drop_form=".3g")
KL = Metric("kl", "KL divergence", "{:.3g}", perfect=0)
COSINE = Metric(
    "cosine",
    "Cosine similarity",
    "{:.5f}",
    perfect=1,
    floor=Limit(0.01, "the cosine with the original is {:.4f} under 1, where the floor allows {:g}", 1),
)
# An error of 14% goes with a cosine of 0.99.
RELATIVE_ERROR = Metric(
    "relative_error",
    "Relative error",
    "{:.2%}",
    perfect=0,
    floor=Limit(0.14, "the outputs are off by {:.1%}, where the floor allows {:.0%}", 2),
)
MATCH = Metric(
    "match",
    "100% less the relative error",
    figure=lambda rows: 100 - 10 * mean_percent(rows) ** 0.5,
    error_for=square_error(0.01),
)
DIFFERENCES = MATCH, COSINE, RELATIVE_ERROR


def spearman(a: Tensor, b: Tensor) -> float:
    """Rank correlation of two vectors; ties share their mean rank. 0 if either is constant."""
    return F.cosine_similarity(_centred_ranks(a), _centred_ranks(b), dim=0).item()


def _centred_ranks(values: Tensor) -> Tensor:
    _, group, counts = values.unique(return_inverse=True, return_counts=True)
    ranks = (counts.cumsum(0) - counts.double() / 2)[group]
    return ranks - ranks.mean()
