"""A finetune step that cuts shapes: rounds of pruning and training."""

from collections.abc import Callable

from torch import nn

from halka.errors import ModelError
from halka.layers import ledger_of
from halka.spec import FinetuneStep, PruneStep
from halka.training.loop import DEFAULT_STEPS


def prune_and_recover(
    model: nn.Module,
    step: FinetuneStep,
    prune: Callable[[nn.Module, PruneStep], nn.Module],
    train: Callable[[nn.Module, FinetuneStep], nn.Module],
) -> nn.Module:
    """Each round keeps the same share of what is left, and gets the same share of the steps or the time."""
    assert step.prune is not None
    keep = (step.prune.keep_flops or 1 - (step.prune.amount or 0)) ** (1 / step.rounds)
    cut = step.prune.model_copy(
        update={"keep_flops": keep} if step.prune.keep_flops else {"amount": 1 - keep}
    )
    steps = step.steps or (None if step.time_limit else DEFAULT_STEPS)
    for turn in range(step.rounds):
        try:
            model = prune(model, cut)
        except ModelError as error:
            if not turn:
                raise
            ledger_of(model).note(f"Round {turn + 1} cut nothing. {error}")
        share = {
            "steps": steps and (steps + turn) // step.rounds,
            "time_limit": step.time_limit and step.time_limit / step.rounds,
        }
        model = train(model, step.model_copy(update={"prune": None, **share}))
    return model
