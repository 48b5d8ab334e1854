"""What each width, each dropped block and each share of zeros would do to a model's outputs."""

from contextlib import suppress

import numpy as np
from pydantic import BaseModel

from halka.deadline import OutOfTime
from halka.errors import ModelError
from halka.graph import ChannelGroup
from halka.pruning import Prunables, sparsity_errors
from halka.pruning.state import Run
from halka.search.factors import Ranks
from halka.search.reductions import Reduction
from halka.spec import Option

# Shares of a group to keep. They are close where a model with little slack will end, and where one with much.
_SHARES = (*np.linspace(1, 0.25, 13), 0.2, 0.16, 0.125, 0.09, 0.06, 0.03, 0)
AMOUNTS = (0.5, 0.65, 0.75, 0.85, 0.92)
# For a target that skips zeros: by role and structure, the options that gain from it. Integer kernels skip
# words of four inputs, which a convolution's blocks do not line up with.
SPARSE = {
    "linear": {"1x4": [Option("int8", "static"), Option("int8", "dynamic")], "weights": [Option("int8")]},
    "conv": {"weights": [Option("int8")]},
}


class Widths(BaseModel):
    """One group's choices, the whole first."""

    name: str
    kind: str
    units: list[int]
    error: list[float]
    shares: list[tuple[str, int, float]]  # a layer, its weight's dimension, and the group's part of that


class Block(BaseModel):
    name: str
    modules: list[str]
    error: float

    def holds(self, layer: str) -> bool:
        return any(f"{layer}.".startswith(f"{path}.") for path in self.modules)


class Cuts(BaseModel):
    groups: list[Widths] = []
    blocks: list[Block] = []
    zeros: dict[str, dict[str, list[float]]] = {}  # by layer and structure, the error of each of `AMOUNTS`
    factors: dict[str, list[Ranks]] = {}  # by layer
    reductions: list[Reduction] = []
    frozen: dict[str, str] = {}  # why a group or block is no choice
    complete: bool = True  # whether there was time for all but the factors, which get what there is

    def error_of(self, widths: dict[str, int], drop: list[str]) -> float:
        cut = (x.error[x.units.index(widths[x.name])] for x in self.groups if x.name in widths)
        return sum(cut) + sum(block.error for block in self.blocks if block.name in drop)

    def scale(self, factor: float, zeros: bool = True) -> None:
        """The errors of widths and blocks, and perhaps of zeros."""
        for curve in (
            *(x.error for x in self.groups),
            *(x for each in self.zeros.values() for x in each.values() if zeros),
        ):
            curve[:] = (factor * error for error in curve)
        for block in self.blocks:
            block.error *= factor


def measure_cuts(prunables: Prunables, interest: float) -> Cuts:
    """As much as there is time for. `interest` is about the error that the whole model can take."""
    cuts = Cuts(complete=False)
    with suppress(OutOfTime):
        for group, error in prunables.width_errors(4 * interest / max(len(prunables.levels), 4)):
            cuts.groups.append(_widths(group, prunables.levels[group], error))
        blocks = [
            Block(name=b.modules[-1], modules=list(b.modules), error=d) for b, d in prunables.block_errors()
        ]
        stacks = {block.name.rpartition(".")[0]: block for block in sorted(blocks, key=lambda b: b.error)}
        # The block that matters most in each list stays, so that no list is emptied.
        cuts.blocks = [b for b in blocks if b not in stacks.values() or len(b.modules) > 1]
        cuts.complete = True
    measured = {group.name for group in cuts.groups}
    late = [group.name for group in prunables.levels if group.name not in measured]
    cuts.frozen = dict.fromkeys(late, "there was no time to measure it") | prunables.manifest.frozen
    return cuts


def measure_zeros(cuts: Cuts, run: Run) -> None:
    """Add as many layers to `cuts` as there is time for."""
    try:
        for name, curves in sparsity_errors(run, {role: list(x) for role, x in SPARSE.items()}, AMOUNTS):
            cuts.zeros[name] = curves
    except ModelError as error:
        cuts.frozen.setdefault("", str(error).rstrip("."))
    except OutOfTime:
        cuts.complete = False


def _widths(group: ChannelGroup, levels: np.ndarray, error: np.ndarray) -> Widths:
    if len(levels) > len(_SHARES):
        levels = np.unique([levels[np.abs(levels - group.size * (1 - share)).argmin()] for share in _SHARES])
    shares = [
        (name.rpartition(".")[0], dim, float((units >= 0).mean()))
        for (name, dim), units in group.slots.items()
        if name.endswith(".weight") and dim < 2
    ]
    return Widths(
        name=group.name,
        kind=group.kind,
        units=(group.size - levels).tolist(),
        error=np.nan_to_num(error[levels], nan=1e6, posinf=1e6).tolist(),
        shares=shares,
    )
