"""One of a decoder's own blocks, and the ways to look into it while it runs."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from halka.decoders.families import Branch, Family

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class BranchRun(NamedTuple):
    """What one branch saw. Each is [tokens, features]."""

    residual: Tensor  # the stream before it
    normalized: Tensor  # the readers' input
    inner: Tensor  # the writer's input
    result: Tensor  # the stream after it


class _Reached(Exception):
    pass


def arguments_at(module: nn.Module, run: Callable[[], object]) -> Arguments:
    """What `module` is called with. `run` is stopped there."""
    calls: list[Arguments] = []

    def stop(_: nn.Module, args: Any, kwargs: Any) -> None:
        calls.append((args, kwargs))
        raise _Reached

    with module.register_forward_pre_hook(stop, with_kwargs=True), suppress(_Reached):
        run()
    return calls[0]


@dataclass
class Block:
    """It maps the residual stream of one window, [tokens, features], to the next."""

    module: nn.Module
    family: Family
    arguments: Callable[[int], Arguments]  # that the model passes beside so many tokens

    @property
    def branches(self) -> tuple[Branch, ...]:
        return self.family.branches

    @property
    def device(self) -> torch.device:
        return next(self.module.parameters()).device

    def layer(self, name: str) -> Any:
        return self.module.get_submodule(self.family.inner[name])

    def __call__(self, stream: Tensor) -> Tensor:
        args, kwargs = self.arguments(len(stream))
        output = self.module(stream[None], *args, **kwargs)
        return (output[0] if isinstance(output, tuple) else output)[0]

    def trace(self, stream: Tensor) -> list[BranchRun]:
        """Run it. The last branch's result is the block's."""
        names = [(each.norm, each.readers[0], each.writer) for each in self.branches]
        with self._recording(*chain.from_iterable(names)) as inputs:
            output = self(stream)
        results = [*(inputs[each.norm] for each in self.branches[1:]), output]
        return [
            BranchRun(inputs[norm], inputs[reader], inputs[writer], result)
            for (norm, reader, writer), result in zip(names, results, strict=True)
        ]

    def inputs_of(self, stream: Tensor, earlier: str, last: str) -> tuple[Tensor, Tensor]:
        """Of two layers. The block runs only up to the `last`."""
        with self._recording(earlier, last) as inputs:
            arguments_at(self.layer(last), partial(self, stream))
        return inputs[earlier], inputs[last]

    @contextmanager
    def answering(self, branch: Branch, written: Callable[[], Tensor]) -> Iterator[None]:
        """Let the branch's attention or MLP give `written()`, without running."""
        module = self.module.get_submodule(self.family.inner[branch.writer].rpartition(".")[0])

        def answer(*args: Any, **kwargs: Any) -> Any:
            return (written()[None], None) if branch.attends else written()[None]

        own = vars(module).get("forward")
        vars(module)["forward"] = answer
        try:
            yield
        finally:
            del vars(module)["forward"]
            if own is not None:
                vars(module)["forward"] = own

    @contextmanager
    def _recording(self, *names: str) -> Iterator[dict[str, Tensor]]:
        inputs: dict[str, Tensor] = {}

        def record(name: str, _: nn.Module, args: tuple[Tensor]) -> None:
            inputs[name] = args[0][0]

        with ExitStack() as stack:
            for name in names:
                stack.enter_context(self.layer(name).register_forward_pre_hook(partial(record, name)))
            yield inputs
