"""One of a decoder's own blocks, and the ways to look into it while it runs.

No family is known by name. A block is run on a few tokens, which shows the layers that share an input, and
which of its parts are added to the residual stream.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from halka.decoders.precision import in_bfloat16
from halka.layers.experts import Experts

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
Group = tuple[str, ...]  # layers that share an input; or a mixture's `Experts`, alone

PROBE_TOKENS = 8
_EXPLAINED = 1e-3  # of what a block adds to the stream: the most that its branches may leave over


class Branch(NamedTuple):
    """A part of a block that has matrices, such as its attention or its MLP.

    Attributes:
        groups: those whose first layer is in it, in running order.
        writer: the layer whose output is the branch's, if one's is.
        gain: what its output is multiplied by as it joins the stream; 0 if more than that is done to it.
        extras: how many more things it returns, if it returns a tuple.
    """

    path: str
    groups: tuple[Group, ...]
    writer: str | None
    gain: float
    extras: int | None


class Trace(NamedTuple):
    """One run. Tensors are as the block had them, by the path of their module."""

    inputs: dict[str, tuple[Tensor, ...]]
    outputs: dict[str, Tensor]
    extras: dict[str, int]  # as a `Branch`'s
    result: Tensor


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


@contextmanager
def replaced_forward(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    own = vars(module).get("forward")
    vars(module)["forward"] = forward
    try:
        yield
    finally:
        del vars(module)["forward"]
        if own is not None:
            vars(module)["forward"] = own


def first_of(output: Any) -> Tensor:
    return output if isinstance(output, Tensor) else output[0]


def by_token(x: Tensor) -> Tensor:
    """float32 [tokens, features]"""
    return x.detach().reshape(-1, x.shape[-1]).float()


@dataclass
class Block:
    """It maps the residual stream of one window, [tokens, features], to the next.

    With `fast`, its products are in bfloat16.
    """

    module: nn.Module
    arguments: Callable[[int], Arguments]  # that the model passes beside so many tokens
    branches: list[Branch] = field(default_factory=list)
    fast: bool = False

    @property
    def device(self) -> torch.device:
        return next(self.module.parameters()).device

    @property
    def dtype(self) -> torch.dtype:
        """Of its products."""
        return torch.bfloat16 if self.fast else torch.float32

    @property
    def groups(self) -> dict[Group, Branch]:
        """In running order."""
        return {group: branch for branch in self.branches for group in branch.groups}

    def layer(self, path: str) -> Any:
        return self.module.get_submodule(path)

    def __call__(self, stream: Tensor) -> Tensor:
        args, kwargs = self.arguments(len(stream))
        with in_bfloat16(stream.device, self.fast):
            return first_of(self.module(stream[None], *args, **kwargs))[0].float()

    def trace(self, stream: Tensor, paths: Collection[str]) -> Trace:
        """Run it, and keep what these modules take and give. One that runs twice is left out."""
        inputs, outputs, repeated = dict[str, tuple[Tensor, ...]](), dict[str, Tensor](), set[str]()
        extras: dict[str, int] = {}

        def record(path: str, _: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
            repeated.update({path} & inputs.keys())
            inputs[path] = *args, *kwargs.values()
            outputs[path] = first_of(output).detach().clone()  # the block may go on to write to it
            if not isinstance(output, Tensor):
                extras[path] = len(output) - 1

        with ExitStack() as stack:
            for path in paths:
                hook = partial(record, path)
                stack.enter_context(self.layer(path).register_forward_hook(hook, with_kwargs=True))
            result = self(stream)
        return Trace({path: x for path, x in inputs.items() if path not in repeated}, outputs, extras, result)

    def streams(self, stream: Tensor, trace: Trace) -> list[tuple[Tensor, Tensor]]:
        """Before and after each branch. Where they are not simply added, before and after the block."""
        if not any(branch.gain for branch in self.branches):
            return [(stream, trace.result)] * len(self.branches)
        streams = [stream]
        for branch in self.branches[:-1]:
            streams.append(streams[-1].add(by_token(trace.outputs[branch.path]), alpha=branch.gain))
        return list(zip(streams, [*streams[1:], trace.result], strict=True))

    def probe(self, width: int) -> Tensor:
        """A stream of a few tokens that is always the same."""
        noise = torch.randn(PROBE_TOKENS, width, generator=torch.Generator().manual_seed(0), device="cpu")
        return noise.to(self.device)

    def dissected(self, matrices: Collection[str], width: int) -> "Block":
        """The same, with its `branches`. A matrix that is not called once for each token is in no group."""
        stacks = [path for path, module in self.module.named_modules() if isinstance(module, Experts)]
        sites = [*stacks, *(path for path in matrices if not path.startswith(tuple(f"{x}." for x in stacks)))]
        parts = list(dict.fromkeys(path.partition(".")[0] for path in sites))
        stream, groups = self.probe(width), dict[object, list[str]]()
        trace = replace(self, fast=False).trace(stream, {*sites, *parts})
        for path, (x, *_) in trace.inputs.items():
            if path in sites and len(by_token(x)) == PROBE_TOKENS:
                groups.setdefault(path if path in stacks else (x.data_ptr(), x.shape[-1]), []).append(path)
        branches = []
        for part in (path for path in trace.inputs if path in parts):
            own = tuple(tuple(group) for group in groups.values() if group[0].partition(".")[0] == part)
            output, last = trace.outputs[part], own[-1] if own else ()
            writes = len(last) == 1 and last[0] not in stacks and trace.outputs[last[0]].equal(output)
            branches.append(Branch(part, own, last[0] if writes else None, 0, trace.extras.get(part)))
        gains = _gains([trace.outputs[branch.path] for branch in branches], trace.result - stream)
        return replace(
            self, branches=[x._replace(gain=gain) for x, gain in zip(branches, gains, strict=True)]
        )


def _gains(outputs: list[Tensor], added: Tensor) -> list[float]:
    """What the outputs are multiplied by to sum to `added`; zeros if they do not."""
    total = added.flatten().cpu().double()
    terms = total.new_zeros(len(total), len(outputs))
    for column, output in zip(terms.T, outputs, strict=True):
        if output.numel() == len(total):
            column.copy_(output.flatten().cpu())
    gains = (torch.linalg.pinv(terms) @ total).round(decimals=4)
    explained = (terms @ gains - total).norm() <= _EXPLAINED * total.norm()
    return (gains * explained).tolist()
