"""A finetune step that cuts shapes: rounds of pruning and training."""

import glob
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from typing import TypeVar

from torch import nn

from halka.errors import ModelError
from halka.graph import is_numbered
from halka.layers import manifest_of, renamed
from halka.spec import FinetuneStep, PruneStep
from halka.training.loop import DEFAULT_STEPS

Step = TypeVar("Step", PruneStep, FinetuneStep)


def prune_and_recover(
    model: nn.Module,
    step: FinetuneStep,
    prune: Callable[[nn.Module, PruneStep], nn.Module],
    train: Callable[[nn.Module, FinetuneStep], nn.Module],
) -> nn.Module:
    """Each round keeps the same share of what is left, and gets the same share of the steps or the time.

    Whole layers are too coarse to share out, so they all go in the first round.
    """
    assert step.prune is not None
    whole, widths = step.prune, [name for name in step.prune.shapes if name != "layers"]
    rounds = step.rounds if widths else 1
    keep = (whole.keep_flops or 1 - (whole.amount or 0)) ** (1 / rounds)
    cut = whole.model_copy(update={"keep_flops": keep} if whole.keep_flops else {"amount": 1 - keep})
    names, edits = [name for name, _ in model.named_modules()], len(manifest_of(model).edits)
    first, cut = [cut], cut.model_copy(update={"structure": widths})
    if whole.amount and widths and "layers" in whole.shapes:
        first = [cut, whole.model_copy(update={"structure": ["layers"]})]
    for each in first:
        model = prune(model, each)
    paths = renamed(names, manifest_of(model).edits[edits:])
    remaining = dict(model.named_modules())
    paths = {old: new for old, new in paths.items() if new in remaining}
    step, cut = _following(step, names, paths), _following(cut, names, paths)

    steps = step.steps or (None if step.time_limit else DEFAULT_STEPS)
    for turn in range(rounds):
        try:
            model = prune(model, cut) if turn else model
        except ModelError as error:
            manifest_of(model).note(f"Round {turn + 1} cut nothing. {error}")
        share = {
            "steps": steps and (steps + turn) // rounds,
            "time_limit": step.time_limit and step.time_limit / rounds,
        }
        model = train(model, step.model_copy(update={"prune": None, **share}))
    return model


def _following(step: Step, names: list[str], paths: Mapping[str, str]) -> Step:
    """The step with selectors that mean the same modules under their new `paths`."""

    def now(selector: str) -> list[str]:
        matched = [name for name in names if fnmatchcase(name, selector)]
        if not (matched and is_numbered(selector)):
            return [selector]
        return [glob.escape(paths[name]) for name in matched if name in paths]

    lists = {"layers": step.layers, "skip": step.skip}
    return step.model_copy(update={k: [x for each in v for x in now(each)] for k, v in lists.items() if v})
