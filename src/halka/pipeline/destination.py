"""Where a run works, what it resumes from, and where its result goes."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from torch import nn

from halka import processes
from halka.checkpoint import guard_save_pretrained
from halka.errors import BudgetError, warn
from halka.files import claimed
from halka.layers import manifest_of
from halka.pipeline.output import Output, output_in, publish
from halka.pipeline.plan import Plan, Request
from halka.report import Report
from halka.report.wording import floor_missed, shortfalls
from halka.scratch import Scratch, scratch_folder, writing_in
from halka.spec import Recipe
from halka.tasks import Task


@dataclass(eq=False, repr=False)
class Result:
    """The compressed module, the recipe that made it, and the report on its exported file."""

    model: nn.Module
    recipe: Recipe
    report: Report
    _files: Scratch  # removed with the last `Result` that refers to it

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the file that was measured, the checkpoint, the recipe, the report and any preprocessor."""
        with output_in(folder, self.report.target) as output:
            publish(self._files.path, output.folder)

    def __repr__(self) -> str:
        return str(self.report)

    def _repr_html_(self) -> str:
        return self.report._repr_html_()


@dataclass
class Destination:
    files: Scratch  # in which the result is put together
    output: Output | None
    state: Path | None

    def check(self, task: Task) -> None:
        """Only with the task are the names of all files known."""
        if self.output:
            with scratch_folder() as assets:
                task.save_assets(assets)
                self.output.check([entry.name for entry in assets.iterdir()], task)

    def deliver(self, model: nn.Module, report: Report) -> Result:
        """Raises `BudgetError` if a search missed its budget."""
        search, recipe = report.search, Recipe.load(manifest_of(model).recipe or {})
        result = Result(guard_save_pretrained(model), recipe, report, self.files)
        if self.output:
            self.output.deliver(self.files.path, missed_budget=bool(search and not search.met))
            self.output.clear_state(keep_work=bool(search and search.ended != "finished"))
        if search and not search.met:
            error = BudgetError(" ".join(search.statements))
            error.nearest = result
            raise error
        stopped = search.statements[-1:] if search and search.ended != "finished" else []
        for line in (*floor_missed(report), *shortfalls(report), *stopped):
            warn(line)
        return result


@contextmanager
def claim_destination(request: Request, plan: Plan) -> Iterator[Destination]:
    """The first process writes for all."""
    output, state, writes = None, request.checkpoint, not processes.rank()
    with ExitStack() as stack:
        if request.out is not None and writes:
            output = stack.enter_context(output_in(request.out, request.target, may_miss=bool(plan.budget)))
        if state and writes and not (output and state.resolve() == output.folder.resolve()):
            stack.enter_context(claimed(state))
            stack.enter_context(writing_in(state))
        elif output and not state and (plan.budget or plan.backend.target.blockwise):
            state = output.state()
        destination = Destination(Scratch(), output, state)
        try:
            yield destination
        except BaseException as error:
            if getattr(error, "nearest", None) is None:
                destination.files.remove()
            raise
