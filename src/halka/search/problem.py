"""`Problem`: all that a search knows of a model. The model itself may stay on disk."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Protocol

import numpy as np
from torch import nn

from halka.backends.runner import Runner
from halka.measure.results import Latency
from halka.search.clock import Clock
from halka.search.record import Attempt, Record
from halka.search.space import Plan
from halka.session import Session
from halka.spec import Budget
from halka.tasks.metrics import Metric


class Space(Protocol):
    """A model's choices, with the sensitivity and the costs of each."""

    def plain(self) -> Plan:
        """The default recipe."""

    def solve(self, prices: np.ndarray, limits: np.ndarray) -> Plan | None:
        """The plan with the least `totals @ prices` among those with `totals <= limits`."""


class Problem(ABC):
    """Attributes:
    exact: whether sizes are known beforehand. If not, the default recipe is measured first, to learn them.
    exact_costs: whether a plan has its file's very costs, and so needs no margin.
    distills: whether training can give a candidate a second chance.
    resumes: whether building goes on where a time limit stopped it. What was built is then always measured.
    notes: on what went wrong.
    float_ms: the original's time in the units of the plans', if that is known before any is built.
    """

    exact = exact_costs = distills = resumes = False
    float_ms: float | None = None

    def __init__(self, session: Session, budget: Budget, clock: Clock) -> None:
        self.session, self.budget, self.clock = session, budget, clock
        self.notes: list[str] = []

    @property
    @abstractmethod
    def fingerprint(self) -> object:
        """Of the model and the calibration data."""

    @abstractmethod
    def expected_error(self, score: Metric | None, agreement: Metric | None) -> float:
        """About what the budget allows, in the units of the plans' errors."""

    @abstractmethod
    def start(self, record: Record) -> None:
        """Called once, before what follows."""

    @abstractmethod
    def space(self, allowed: float, most: float, cuts: bool) -> Space:
        """For an error of about `allowed`, and at most `most`. `cuts` are slow to measure the first time."""

    @abstractmethod
    def build(self, plan: Plan | None, new: bool = True, distill: bool = False) -> nn.Module | None:
        """Without a plan, the default recipe's. None if that would be a model which has been tried."""

    def latencies(self, plan: Plan, runner: Runner) -> tuple[Latency, Latency] | None:
        """The original's and a candidate's, where a program runs them and the budget minds speed."""
        return None

    def check(self, attempt: Attempt, model: nn.Module, runner: Runner) -> None:  # noqa: B027
        """Add to the summary of a candidate that has passed so far what further data shows."""

    @abstractmethod
    def describe(self, plan: Plan, model: nn.Module | None = None) -> str: ...

    @abstractmethod
    def restore(self, attempt: Attempt, folder: Path) -> nn.Module:
        """The model of an earlier attempt, whose files are in `folder`."""

    def store(self, model: nn.Module, folder: Path) -> None:  # noqa: B027
        """What `restore` needs beside the exported files."""

    @property
    def mends(self) -> float:
        """By how many times a candidate may exceed its limits, and still be worth distilling."""
        return 1

    @property
    def under_way(self) -> Plan | None:
        """The plan whose distillation a stopped run left unfinished."""
        return None

    def discard(self, plan: Plan) -> None:  # noqa: B027
        """Its model will not be asked for again."""

    def end_candidate(self) -> None:  # noqa: B027
        """Clear away the work that led to it."""

    @property
    def frozen(self) -> dict[str, str]:
        """Why a part of the model was no choice."""
        return {}

    @property
    def complete(self) -> bool:
        """Whether there was time to measure all choices."""
        return True
