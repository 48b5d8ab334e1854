"""The path that every model, task and target takes."""

import math
import time
from contextlib import ExitStack
from pathlib import Path

from halka.deadline import OutOfTime, within
from halka.decoders import Decoder
from halka.errors import warn
from halka.measure.programs import SECOND_HALVES
from halka.pipeline.destination import Result, claim_destination
from halka.pipeline.finish import finish
from halka.pipeline.opening import open_session
from halka.pipeline.plan import Plan, Request, make_plan
from halka.progress import say
from halka.search import hold_floor, keep_up_with_float, out_of_time, search
from halka.session import Session, Solution
from halka.spec import Recipe
from halka.steps.block_types import takes_blocks


def run(request: Request) -> Result:
    plan = make_plan(request)
    with claim_destination(request, plan) as destination, ExitStack() as stack:
        session, folder = open_session(request, plan, destination, stack), destination.files.path
        if plan.budget:
            solution = search(session, plan.budget, plan.recipe, folder)
        else:
            solution = _follow(session, plan, folder)
        try:
            report = finish(session, plan, solution, folder)
        except KeyboardInterrupt:
            if solution.search is None or solution.search.ended == "interrupted":
                raise
            say("The search has ended, and its result is being saved. Ctrl-C again gives that up.")
            report = finish(session, plan, solution, folder)
        return destination.deliver(solution.model, report)


def _follow(session: Session, plan: Plan, folder: Path) -> Solution:
    """Apply the recipe, export its result and evaluate that."""

    def build(recipe: Recipe, time_limit: float | None = None) -> Solution:
        started = time.monotonic()
        try:
            with within((time_limit or math.inf) - (started - session.started)):
                model = session.apply(recipe, layers=session.layers, skip=session.skip)
        except OutOfTime:
            raise out_of_time(session, time_limit) from None
        for earlier in list(folder.iterdir()):  # of a file that missed the floor
            earlier.unlink()
        seconds, candidate = time.monotonic() - started, session.evaluate(model, folder)
        return Solution(model, candidate, seconds + candidate.export_seconds)

    if any(step.quantize and takes_blocks(step.quantize, session.target) for step in plan.recipe.steps):
        Decoder(session.task.model)  # refuses other architectures at once
    session.export_original()
    recipe = plan.recipe
    if plan.holds_floor and session.evaluation and not session.task.outputs_line_up:
        recipe = Recipe.load(
            {"steps": [{"quantize": recipe.to_dict()["steps"][0]["quantize"] | {"max_error": None}}]}
        )
    solution = build(recipe, plan.time_limit)
    if plan.holds_floor:
        solution = keep_up_with_float(session, hold_floor(session, solution, build), folder, build)
    solution.seconds += session.data.seconds
    for note in solution.candidate.notes:
        if note != SECOND_HALVES:
            warn(note)
    return solution
