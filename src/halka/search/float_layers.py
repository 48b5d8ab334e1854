"""Keeping the default recipe's file from being slower than float. Every layer keeps its small weights."""

from collections.abc import Callable, Collection
from pathlib import Path

from halka.backends.runner import OTHER, LibraryRunner
from halka.layers import CompressedLayer, manifest_of
from halka.measure.costs import time_runners
from halka.progress import say
from halka.search.build import selector_for
from halka.search.fallback import settled_step
from halka.session import Session, Solution
from halka.spec import Recipe
from halka.text import count_text

_LEAST_MS = 1  # of the float file. Below that, a call's own cost and chance decide
_CLEARLY_FASTER = 1.1
_IN_FLOAT = "computes in float, with compressed weights: integers are slower here"


def keep_up_with_float(
    session: Session, solution: Solution, folder: Path, build: Callable[[Recipe], Solution]
) -> Solution:
    """`solution` is in `folder`, and so is what `build` makes.

    First the layers that the runtime's profile shows to be slower in integers go to float. They may cost
    their neighbours more in conversions than they gain, so if that is not enough, all go.
    """
    integer = [
        name
        for name, x in solution.model.named_modules()
        if isinstance(x, CompressedLayer) and x.input_quantizer
    ]
    backend = session.backend
    if not (integer and session.target.narrow_floats) or backend.handicap or session.forecast:
        return solution
    if (speedup := _speedup(session, folder)) is None or speedup >= _CLEARLY_FASTER:
        return solution
    first, seconds = solution, solution.seconds
    step = settled_step(session, solution.model)

    def with_floats(names: Collection[str]) -> Solution:
        nonlocal seconds
        more = [{"layers": list(map(selector_for, names)), "activations": None}] * bool(names)
        overrides = {"overrides": [*step.get("overrides", []), *more]} if more else {}
        built = build(Recipe.load({"steps": [{"quantize": step | overrides}]}))
        built.default_misses, built.given_up = first.default_misses, first.given_up
        built.seconds = seconds = seconds + built.seconds
        manifest_of(built.model).left_in_float |= manifest_of(first.model).left_in_float | dict.fromkeys(
            names, _IN_FLOAT
        )
        return built

    speedups: dict[tuple[str, ...], float] = {(): speedup}
    for names in dict.fromkeys([_slower(session, folder, integer), tuple(integer)]):
        if names and max(speedups.values()) < (1 if len(names) == len(integer) else _CLEARLY_FASTER):
            layers = count_text(len(names), "layer")
            say(f"The file is {max(speedups.values()):.2f}× as fast as float. Trying {layers} in float.")
            solution = with_floats(names)
            worse = len(solution.candidate.floor_misses) > len(first.candidate.floor_misses)
            speedups[names] = 0 if worse else _speedup(session, folder) or 0
    best = max(speedups, key=speedups.__getitem__)
    return solution if best == next(reversed(speedups)) else with_floats(best)


def _speedup(session: Session, folder: Path) -> float | None:
    original, small = session.open_original(), session.open(folder)
    if not (isinstance(original, LibraryRunner) and isinstance(small, LibraryRunner)):
        return None
    (before, after), _ = time_runners(
        [(original, session.timed), (small, session.timed)], [], session.threads, rounds=3
    )
    return before.median_ms / after.median_ms if before.median_ms >= _LEAST_MS else None


def _slower(session: Session, folder: Path, layers: list[str]) -> tuple[str, ...]:
    """The time between the layers, beyond the float file's, is charged to them by their outputs."""
    before, after = (
        runner.profile(session.timed, layers) for runner in (session.open_original(), session.open(folder))
    )
    timed = [name for name in layers if name in before and name in after]
    if not timed:
        return ()
    for_a_value = max(after[OTHER].ms - before[OTHER].ms, 0) / max(
        sum(after[name].outputs for name in timed), 1
    )
    return tuple(
        name for name in timed if after[name].ms + for_a_value * after[name].outputs > before[name].ms
    )
