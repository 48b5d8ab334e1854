"""Sequential calibration: the original and the compressed model advance together, and stop at each group of
layers that share an input.

A group is changed before the compressed model goes past it, so later layers see its error and can make up
for it. Each model runs its own code, about once, and what it still needs lies in the activation cache.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple, Protocol

from torch import Tensor

LayerGroup = tuple[str, ...]


class Activations(NamedTuple):
    """What one model has at a group, for one batch. A field that the model's layout lacks is None."""

    input: Tensor | None = None
    output: Tensor | None = None  # of a layer that is a group of its own, or of the group's branch
    residual: Tensor | None = None  # the stream that the group's branch is added to
    result: Tensor | None = None  # that stream, after the branch
    routing: tuple[
        Tensor, ...
    ] = ()  # for a mixture's experts: those that each token goes to, and its weights


class Replay(Protocol):
    """A model that runs on all batches a stretch at a time. Groups are asked for in running order."""

    def up_to(self, group: LayerGroup) -> Iterator[Activations]:
        """Each batch's `input` and `residual`. The group does not run, and may be changed afterwards."""

    def through(self, group: LayerGroup) -> Iterator[Activations]:
        """Each batch's activations once the group has run, for a model that is not changed."""


def sequential(
    original: Replay, compressed: Replay, groups: Iterable[LayerGroup]
) -> Iterator[tuple[LayerGroup, Iterator[tuple[Activations, Activations]]]]:
    """Each group with both models' activations for each batch, which must be read to the end."""
    for group in groups:
        yield group, zip(original.through(group), compressed.up_to(group), strict=True)
