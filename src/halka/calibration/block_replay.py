"""Sequential calibration on one of a decoder's own blocks."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial

from torch import Tensor

from halka.calibration.cache import ActivationCache
from halka.calibration.sequential import Activations, LayerGroup
from halka.decoders import Block, Branch


class BlockReplay:
    """A `Replay` from the residual stream in `inputs` to that in `outputs`, which have `count` windows.

    A branch's readers are a group, and so is its writer. `through` leaves out a writer's wide input.
    """

    def __init__(self, block: Block, inputs: ActivationCache, outputs: ActivationCache, count: int) -> None:
        self._block, self._numbers = block, range(count)
        self._inputs, self._outputs = inputs, outputs
        self._cache, self._recorded = ActivationCache(device=block.device), False

    def up_to(self, group: LayerGroup) -> Iterator[Activations]:
        index, branch = self._branch_of(group)
        for number in self._numbers:
            with self._skipping(index, number):
                residual, x = self._block.inputs_of(self._inputs[number], branch.norm, group[0])
            if group != branch.readers:
                self._cache[f"inner-{index}-{number}"] = x
            yield Activations(input=x, residual=residual)

    def finish(self) -> None:
        """After `up_to` every group: fill `outputs`."""
        for number in self._numbers:
            with self._skipping(len(self._block.branches), number):
                self._outputs[number] = self._block(self._inputs[number])

    def through(self, group: LayerGroup) -> Iterator[Activations]:
        if not self._recorded:
            self._record()
        index, branch = self._branch_of(group)
        for number in self._numbers:
            residual, result = self._stream(index, number), self._stream(index + 1, number)
            x = self._block.layer(branch.norm)(residual) if group == branch.readers else None
            yield Activations(input=x, residual=residual, result=result)

    def close(self) -> None:
        self._cache.close()

    def _branch_of(self, group: LayerGroup) -> tuple[int, Branch]:
        return next((index, each) for index, each in enumerate(self._block.branches) if group in each.groups)

    def _record(self) -> None:
        """One run gives the stream at every group. The block's matrices are then let go."""
        for number in self._numbers:
            *earlier, last = self._block.trace(self._inputs[number])
            self._outputs[number] = last.result
            for index, run in enumerate(earlier, 1):
                self._cache[f"stream-{index}-{number}"] = run.result
        for branch in self._block.branches:
            for name in (*branch.readers, branch.writer):
                self._block.layer(name).to("meta")
        self._recorded = True

    def _stream(self, branches: int, number: int) -> Tensor:
        """After so many."""
        if 0 < branches < len(self._block.branches):
            return self._cache[f"stream-{branches}-{number}"]
        return (self._outputs if branches else self._inputs)[number]

    def _skipping(self, branches: int, number: int) -> ExitStack:
        """So many are finished, and do not run again: their writers take the inputs that `up_to` kept."""
        stack = ExitStack()
        for index, branch in enumerate(self._block.branches[:branches]):
            stack.enter_context(self._block.answering(branch, partial(self._written, index, number)))
        return stack

    def _written(self, index: int, number: int) -> Tensor:
        if (key := f"written-{index}-{number}") in self._cache:
            return self._cache[key]
        branch = self._block.branches[index]
        y = self._block.layer(branch.writer)(self._cache[f"inner-{index}-{number}"])
        if branch is not self._block.branches[-1]:
            self._cache[key] = y
        return y
