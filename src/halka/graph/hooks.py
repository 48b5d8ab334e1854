"""Running a user's forward hooks on a captured graph, which calls only the layers among its modules.

While a model is traced, a mark is put into the graph wherever a module begins or ends. The marks are then
taken out again, and what is kept of each is its place, and the nodes that hold its tensors.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils import _pytree as pytree

from halka.errors import ModelError
from halka.layers.functions import users_hooks

MARK = "mark_module"
_LIBRARY = torch.library.Library("halka", "FRAGMENT")
_LIBRARY.define(f"{MARK}(Tensor[] tensors, int number) -> ()")
_LIBRARY.impl(MARK, lambda tensors, number: None, "CompositeExplicitAutograd")
_TENSOR = object()  # stands for one among a call's values


@dataclass
class Mark:
    """Where a module is entered, with its (args, kwargs), or left, with its output."""

    path: str
    entering: bool
    leaves: list[Any]
    structure: Any
    addresses: list[str] = field(default_factory=list)  # of its tensors
    position: int | None = None  # of the first node after it; None inside a no_grad or autocast block


@contextmanager
def marking(model: nn.Module) -> Iterator[list[Mark]]:
    """While `model` is traced in the block, its modules are marked, and the user's hooks are held back."""
    marks: list[Mark] = []

    def mark(path: str, entering: bool, values: Any) -> None:
        leaves, structure = pytree.tree_flatten(values)
        plain = [x if isinstance(x, bool | int | float | str) else None for x in leaves]
        kept = [_TENSOR if isinstance(x, Tensor) else same for x, same in zip(leaves, plain, strict=True)]
        if tensors := [x for x in leaves if isinstance(x, Tensor)]:
            getattr(torch.ops.halka, MARK)(tensors, len(marks))
        marks.append(Mark(path, entering, kept, structure))

    def enter(path: str, _: nn.Module, args: Any, kwargs: Any) -> None:
        mark(path, True, (args, kwargs))

    def leave(path: str, _: nn.Module, args: Any, output: Any) -> None:
        mark(path, False, output)

    with ExitStack() as stack:
        for path, module in model.named_modules():
            for table in (module._forward_pre_hooks, module._forward_hooks):
                stack.callback(table.update, {key: table.pop(key) for key in users_hooks(table)})
            if path:
                entering = partial(enter, path)
                stack.enter_context(
                    module.register_forward_pre_hook(entering, prepend=True, with_kwargs=True)
                )
                stack.enter_context(module.register_forward_hook(partial(leave, path)))
        yield marks


class HookRunner:
    """For one call of a graph. `gains` are those by which equalization scaled a node's channels."""

    def __init__(
        self, marks: list[Mark], modules: Mapping[str, nn.Module], gains: Mapping[str, list[float]]
    ) -> None:
        self._modules, self._gains = modules, gains
        self._pending = [mark for mark in reversed(marks) if mark.path in modules]
        if lost := next((mark.path for mark in self._pending if mark.position is None), None):
            raise ModelError(
                f"This static model cannot run a hook on '{lost}'. Register it on the original model, and "
                "quantize that."
            )
        self._wanted = {address for mark in self._pending for address in mark.addresses}
        self._values: dict[str, tuple[fx.Node, Any]] = {}
        self._calls: dict[str, tuple[Any, Any, dict[fx.Node, Any]]] = {}  # of the modules that are running

    def note(self, node: fx.Node, value: Any) -> None:
        for address in self._wanted.intersection([node.meta["address"], *node.meta["stands_for"]]):
            self._values[address] = node, value

    def run_before(self, node: fx.Node, env: dict[fx.Node, Any]) -> None:
        """What a hook returns takes the place of its values in `env`."""
        while self._pending and (self._pending[-1].position or 0) <= node.meta["position"]:
            mark = self._pending.pop()
            tensors = [self._read(address) for address in mark.addresses]
            given, versions = iter(tensors), [_version(x) for x in tensors]
            values = pytree.tree_unflatten(
                [next(given) if x is _TENSOR else x for x in mark.leaves], mark.structure
            )
            module = self._modules[mark.path]
            if mark.entering:
                values = _run_pre_hooks(module, *values)
                self._calls[mark.path] = *values, dict(self._values[address] for address in mark.addresses)
                before: dict[fx.Node, Any] = {}
            else:
                args, kwargs, before = self._calls.pop(mark.path)
                values = _run_hooks(module, args, kwargs, values)
            results = [x for x in pytree.tree_leaves(values) if isinstance(x, Tensor)]
            if len(results) != len(tensors):
                raise ModelError(
                    f"In a static model, a hook on '{mark.path}' must return as many tensors as it got."
                )
            outputs = {self._values[address][0] for address in mark.addresses}
            for source, value in before.items():  # what a pre-hook gave the module was for it alone
                if source not in outputs:
                    self._put(source, value, env)
            for address, old, new, version in zip(mark.addresses, tensors, results, versions, strict=True):
                if new is not old or _version(new) != version:
                    source = self._values[address][0]
                    self._put(source, new * self._gain(source, new), env)

    def _gain(self, node: fx.Node, like: Tensor) -> Tensor | int:
        gain = self._gains.get(node.meta["address"])
        return 1 if gain is None else like.new_tensor(gain).view(-1, *[1] * (like.ndim - 2))

    def _read(self, address: str) -> Tensor:
        node, value = self._values[address]
        return value / self._gain(node, value) if node.meta["address"] in self._gains else value

    def _put(self, node: fx.Node, value: Any, env: dict[fx.Node, Any]) -> None:
        self.note(node, value)
        if node in env:
            env[node] = value


def _version(tensor: Tensor) -> object:
    """It changes when the tensor is written to. Under inference mode that is not counted, so is assumed."""
    return object() if tensor.is_inference() else tensor._version


def _run_pre_hooks(module: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
    for key, hook in users_hooks(module._forward_pre_hooks).items():
        if key in module._forward_pre_hooks_with_kwargs:
            args, kwargs = hook(module, args, kwargs) or (args, kwargs)
        elif (result := hook(module, args)) is not None:
            args = result if isinstance(result, tuple) else (result,)
    return args, kwargs


def _run_hooks(module: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
    for key, hook in users_hooks(module._forward_hooks).items():
        result = hook(module, args, *[kwargs] * (key in module._forward_hooks_with_kwargs), output)
        output = output if result is None else result
    return output
