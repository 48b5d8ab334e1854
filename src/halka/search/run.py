"""One search from start to end."""

import shutil
from contextlib import ExitStack
from pathlib import Path
from typing import Literal

import torch

from halka import processes
from halka.deadline import OutOfTime
from halka.errors import BudgetError, DataError, HalkaError
from halka.files import remove
from halka.kernels import unannounced
from halka.layers import manifest_of
from halka.measure.costs import working_memory
from halka.measure.quality import OutputEvaluation
from halka.measure.results import SearchSummary
from halka.progress import say
from halka.search.block_problem import BlockProblem
from halka.search.clock import Clock
from halka.search.fixed_sequence import fixed_sequence
from halka.search.integer_problem import IntegerProblem
from halka.search.layer_problem import LayerProblem
from halka.search.problem import Problem
from halka.search.record import Record
from halka.search.strategy import Strategy
from halka.search.trials import Trials
from halka.search.verdict import check_provable, statements
from halka.session import Session, Solution
from halka.spec import Budget, Recipe
from halka.tasks.metrics import USERS_METRIC, Metric

Ending = Literal["finished", "time", "interrupted"]


def search(session: Session, budget: Budget, recipe: Recipe, folder: Path) -> Solution:
    """Put the best file that it finds into `folder`. Only a search over block types starts from `recipe`."""
    if processes.count() > 1 and not _is_one_solve(session, budget):
        raise HalkaError("A search measures models on this machine, so run it in one process, and alone.")
    clock = Clock(session.started, budget.time_limit)
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        stack.enter_context(unannounced())
        metrics = _check_budget(session, budget)
        session.export_original()
        try:
            if session.target.blockwise:
                problem: Problem = BlockProblem(session, budget, clock, recipe)
            elif session.target.all_integer:
                problem = IntegerProblem(session, budget, clock, stack)
            else:
                if budget.max_memory:  # so that it fails now, if it is to
                    working_memory(session.open_original(), session.timed)
                problem = LayerProblem(session, budget, clock, stack)
            record = Record(session.state or session.scratch, _identity(problem))
            trials, ended = _run(problem, record, problem.expected_error(*metrics))
        except OutOfTime:
            raise out_of_time(session, budget.time_limit) from None
        position = trials.best
        model, attempt = trials.model(position), record.attempts[position]
    shutil.copytree(record.folder(position), folder, dirs_exist_ok=True)
    if ended == "finished" and not attempt.passed:  # more time, or a quieter machine, deserves a fresh start
        remove(record.journal.folder)
    manifest_of(model).frozen |= problem.frozen
    attempt.candidate.notes += problem.notes
    return Solution(model, attempt.candidate, clock.elapsed, _summary(problem, record, position, ended))


def out_of_time(session: Session, limit: float | None) -> BudgetError:
    if not session.target.blockwise:
        exporting = f"Each export alone takes about {session.export_seconds:,.0f} s, on any data. "
        return BudgetError(
            f"The time limit of {limit:,.0f} s is too short to build, measure and report even one file. "
            + exporting * (session.export_seconds >= 1)
            + "Allow more, or use fewer --samples and --eval-samples."
        )
    again = "The same call goes on where this one stopped. " if session.state else ""
    return BudgetError(f"The time limit came before the last block. {again}Fewer samples take less time.")


def _is_one_solve(session: Session, budget: Budget) -> bool:
    return session.target.blockwise and not (budget.limits_quality or budget.max_memory or budget.speedup)


def _check_budget(session: Session, budget: Budget) -> tuple[Metric | None, Metric | None]:
    """Refuse a limit on quality that the data cannot test. Returns the metrics that such limits are about."""
    if (evaluation := session.evaluation) is None:
        if budget.limits_quality:
            raise DataError("There is too little data to hold any out for evaluation. Give more, or --eval.")
        return None, None
    score, agreement = evaluation.budget_metrics(session.example)
    if budget.max_drop is not None and score is None:
        raise DataError(
            "max_drop needs labels, text for perplexity, scored pairs or a metric, and the evaluation data "
            "has none. Without them, the budget is --min-agreement (min_agreement= in Python), such as 98."
        )
    if evaluation.samples is not None:
        check_provable(budget, evaluation.samples, score, agreement)
    if score is USERS_METRIC and budget.confidence and budget.max_drop is not None:
        assert isinstance(evaluation, OutputEvaluation)
        if evaluation.metric_interval(evaluation.original, budget.confidence) is None:
            raise DataError(
                "confidence needs an interval for the metric. That takes eval_data as a list or a DataLoader "
                "of 5 batches or more, and a metric that also scores a list of some of them."
            )
    return score, agreement


def _identity(problem: Problem) -> object:
    """All that a search's findings rest on."""
    session = problem.session
    return (
        problem.fingerprint,
        problem.budget.model_dump(exclude={"time_limit"}),
        session.evaluation and session.evaluation.fingerprint,
        session.backend.label,
        [list(x.shape) for x in session.timed.tensors.values()],
        session.extent[:2],
        session.forecast and session.forecast.profile.model_dump_json(),
        (session.threads, session.samples, session.seed, session.include_samples),
    )


def _run(problem: Problem, record: Record, expected: float) -> tuple[Trials, Ending]:
    """Raises `OutOfTime` if there is no file to show."""
    confidence, trials = problem.budget.confidence, None
    try:
        problem.start(record)
        if record.attempts:
            say(f"Going on from the {len(record.attempts)} candidates in {record.journal.folder}.")
        trials = Trials(problem, Strategy(problem, expected), record)
        if not problem.exact:
            trials.baseline(confidence or 0.95)
        fixed_sequence(trials, confidence)
    except (KeyboardInterrupt, OutOfTime) as stop:
        if trials is None or not record.attempts:
            raise
        if isinstance(stop, OutOfTime):
            return trials, "time"
        say("Interrupted. Saving the best so far; Ctrl-C again leaves that to the next run.")
        return trials, "interrupted"
    if not record.attempts:
        if trials.cut_short:
            raise OutOfTime
        raise BudgetError("No mix of block types is within the budget.")
    return trials, "time" if trials.cut_short or not problem.complete else "finished"


def _summary(problem: Problem, record: Record, position: int, ended: Ending) -> SearchSummary | None:
    """None where a size was met by one solve, since nothing was searched for."""
    budget, clock, attempt = problem.budget, problem.clock, record.attempts[position]
    if _is_one_solve(problem.session, budget) and attempt.passed:
        return None
    candidates = [each.summary for each in record.attempts]
    said = statements(budget, attempt.summary, candidates)
    if ended != "finished":
        cause = "The time ran out" if ended == "time" else "The search was interrupted"
        said.append(f"{cause} before every candidate was tried. The same command goes on from there.")
    return SearchSummary(
        budget=budget,
        rungs=candidates,
        chosen=position,
        met=attempt.passed,
        ended=ended,
        seconds={"preparing": clock.elapsed - sum(clock.spent.values()), **clock.spent},
        statements=said,
    )
