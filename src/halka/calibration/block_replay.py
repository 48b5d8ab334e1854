"""Sequential calibration on one of a decoder's own blocks."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor

from halka.calibration.cache import ActivationCache
from halka.calibration.sequential import Activations
from halka.decoders import Block, Branch, Group
from halka.decoders.block import arguments_at, by_token, first_of, replaced_forward
from halka.memory import spare_bytes


class BlockReplay:
    """A `Replay` from the residual stream in `inputs` to that in `outputs`, which have `count` windows.

    For a branch's writer, `through` gives the output in place of the input, which may be much wider.
    """

    def __init__(self, block: Block, inputs: ActivationCache, outputs: ActivationCache, count: int) -> None:
        self._block, self._numbers = block, range(count)
        self._inputs, self._outputs = inputs, outputs
        self._cache, self._recorded = (
            ActivationCache(device=block.device, room=spare_bytes(block.device)),
            False,
        )

    def up_to(self, group: Group) -> Iterator[Activations]:
        block, branch = self._block, self._block.groups[group]
        earlier = block.branches[: block.branches.index(branch)]
        for number in self._numbers:
            stream = self._inputs[number]
            with self._skipping(earlier, number):
                args, kwargs = arguments_at(block.layer(group[0]), partial(block, stream))
            x, *routing = (*args, *kwargs.values())
            if group == (branch.writer,):
                self._cache[f"{branch.path}-inner-{number}"] = x
            yield Activations(
                input=by_token(x), residual=self._before(branch, stream, number), routing=tuple(routing)
            )

    def finish(self) -> None:
        """After `up_to` every group: fill `outputs`."""
        for number in self._numbers:
            with self._skipping(self._block.branches, number, keep=False):
                self._outputs[number] = self._block(self._inputs[number])

    def through(self, group: Group) -> Iterator[Activations]:
        if not self._recorded:
            self._record()
        branch = self._block.groups[group]
        for number in self._numbers:
            residual = self._before(branch, self._inputs[number], number)
            written = by_token(self._cache[f"{branch.path}-written-{number}"])
            result = residual.add(written, alpha=branch.gain) if branch.gain else self._outputs[number]
            x = None if group == (branch.writer,) else by_token(self._cache[f"{group[0]}-input-{number}"])
            yield Activations(input=x, output=written, residual=residual, result=result)

    def close(self) -> None:
        self._cache.close()

    def _record(self) -> None:
        """One run gives all that is needed of every group. The block's matrices are then let go."""
        block = self._block
        readers = [group[0] for group, branch in block.groups.items() if group != (branch.writer,)]
        parts = [branch.path for branch in block.branches]
        for number in self._numbers:
            trace = block.trace(self._inputs[number], {*readers, *parts})
            self._outputs[number] = trace.result
            for path in readers:
                self._cache[f"{path}-input-{number}"] = trace.inputs[path][0]
            for path in parts:
                self._cache[f"{path}-written-{number}"] = trace.outputs[path]
        for path in parts:
            block.layer(path).to("meta")
        self._recorded = True

    def _before(self, branch: Branch, stream: Tensor, number: int) -> Tensor:
        """The block's `stream`, with what the earlier branches have added to it."""
        for each in self._block.branches[: self._block.branches.index(branch)]:
            if each.gain:
                stream = stream.add(by_token(self._cache[f"{each.path}-written-{number}"]), alpha=each.gain)
        return stream

    def _skipping(self, finished: list[Branch], number: int, keep: bool = True) -> ExitStack:
        """These run no more than once again: a writer takes the input that `up_to` kept."""
        stack = ExitStack()
        for branch in finished:
            module = self._block.layer(branch.path)
            stack.enter_context(
                replaced_forward(module, partial(self._answer, branch, number, keep, module.forward))
            )
        return stack

    def _answer(
        self,
        branch: Branch,
        number: int,
        keep: bool,
        forward: Callable[..., Any],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if (key := f"{branch.path}-written-{number}") in self._cache:
            y = self._cache[key]
        else:
            if branch.writer:
                write = forward if branch.writer == branch.path else self._block.layer(branch.writer)
                y = write(self._cache[inner := f"{branch.path}-inner-{number}"])
                del self._cache[inner]
            else:
                y = first_of(forward(*args, **kwargs))
            if keep:
                self._cache[key] = y
        return y if branch.extras is None else (y, *[None] * branch.extras)
