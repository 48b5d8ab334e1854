"""The functions that a model holds beside its modules: hooks, a replaced `forward`, and compiled code."""

import copy
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn
from torch.fx import Graph, Node

# Their hooks are part of how a model computes, or are halka's own for the length of a pass.
_LIBRARIES = ("torch", "transformers", "timm", "accelerate", "halka")
_OF_ANY_MODULE = set(vars(nn.Module())) - {"_compiled_call_impl"}
_OPAQUE = str, int, float, type(None), type, ModuleType, Tensor, Graph, Node
_DEPTH = 4


def uncompiled(value: Any) -> Any:
    """What `torch.compile` was given, if it made this module or function."""
    dynamo = sys.modules.get("torch._dynamo.eval_frame")
    while dynamo and isinstance(value, dynamo.OptimizedModule):
        value = value._orig_mod
    return dynamo.innermost_fn(value) if dynamo and isinstance(value, FunctionType) else value


def users_hooks(table: dict[int, Callable[..., Any]]) -> dict[int, Callable[..., Any]]:
    def home(hook: Any) -> str:
        return str(getattr(hook.func if isinstance(hook, partial) else hook, "__module__", ""))

    return {key: hook for key, hook in table.items() if home(hook).partition(".")[0] not in _LIBRARIES}


def hooked(model: nn.Module) -> dict[str, nn.Module]:
    """The modules that a user's forward hooks watch."""
    return {
        path: module
        for path, module in model.named_modules()
        if users_hooks(module._forward_hooks) or users_hooks(module._forward_pre_hooks)
    }


def shared_hooks(model: nn.Module) -> dict[int, Any]:
    """The user's hooks, by id. A copy shares them, so that each still reaches the object it reports to."""
    parts = {id(x) for module in model.modules() for x in (module, *vars(module).values())}
    tables = (x for module in model.modules() for x in (module._forward_hooks, module._forward_pre_hooks))
    return {id(x): x for table in tables for x in users_hooks(table).values() if id(x) not in parts}


def rebind_functions(twin: nn.Module, copies: dict[int, Any]) -> None:
    """Make the functions in a model's copy use that copy. `copies` has each part by its original's id.

    `deepcopy` shares functions, so one that refers to the original would go on running the original.
    """
    modules = list(twin.modules())
    rebind_attributes(modules, copies)
    rebound = _Rebinder(modules, copies, depth=0)
    for module in modules:
        for table in (module._forward_hooks, module._forward_pre_hooks):
            table.update({key: rebound(hook) for key, hook in table.items()})
        own = vars(module).get("forward")
        if isinstance(own, MethodType) and own == MethodType(type(module).forward, module):
            del module.forward  # it was only compiled


def rebind_attributes(modules: list[nn.Module], copies: dict[int, Any]) -> None:
    """A module may also reach its layers through a plain list, an object or a function."""
    rebound = _Rebinder(modules, copies, _DEPTH)
    for module in modules:
        vars(module).update({k: rebound(x) for k, x in vars(module).items() if k not in _OF_ANY_MODULE})


class _Rebinder:
    """Looks `depth` levels into containers and objects, and remakes those that lead to the original."""

    def __init__(self, modules: list[nn.Module], copies: dict[int, Any], depth: int) -> None:
        self._copies, self._depth = copies, depth
        self._done: dict[int, tuple[Any, Any]] = {
            id(x): (x, x) for x in (*modules, *filter(_is_module, copies.values()))
        }

    def __call__(self, value: Any) -> Any:
        """`value` itself, unless it is or refers to a part of the original."""
        if isinstance(value := self._copies.get(id(value), value), _OPAQUE):
            return value
        if id(value) not in self._done:
            self._done[id(value)] = value, value  # for what refers to itself
            is_function = isinstance(value, FunctionType | MethodType | partial)
            self._done[id(value)] = (
                value,
                self._rebound(uncompiled(value)) if is_function else self._held(value),
            )
        return self._done[id(value)][1]

    def _held(self, holder: Any) -> Any:
        if not self._depth:
            return holder
        is_list = type(holder) in (list, tuple)
        table = holder if isinstance(holder, dict) else getattr(holder, "__dict__", {})
        items = enumerate(holder) if is_list else list(table.items())
        self._depth -= 1
        changed = {key: new for key, old in items if (new := self(old)) is not old}
        self._depth += 1
        if not changed:
            return holder
        if is_list:
            return type(holder)(changed.get(index, old) for index, old in enumerate(holder))
        made = copy.copy(holder)
        (made if isinstance(made, dict) else vars(made)).update(changed)
        return made

    def _rebound(self, function: Any) -> Any:
        if isinstance(function, MethodType):
            parts = [function.__func__, function.__self__]
            return MethodType(*map(self, parts)) if self._changes(parts) else function
        if isinstance(function, partial):
            if not self._changes([function.func, *function.args, *function.keywords.values()]):
                return function
            keywords = {name: self(value) for name, value in function.keywords.items()}
            return _like(function, partial(self(function.func), *map(self, function.args), **keywords))
        if not isinstance(function, FunctionType):
            return self(function)
        cells, defaults = function.__closure__ or (), function.__defaults__ or ()
        keywords, space = function.__kwdefaults__ or {}, function.__globals__
        # A global variable counts if it is a part of the model, or a method of one.
        used = {name: space[name] for name in function.__code__.co_names if name in space}
        used = {name: x for name, x in used.items() if isinstance(x, nn.Module | nn.Parameter | MethodType)}
        if not self._changes([*map(_contents, cells), *defaults, *keywords.values(), *used.values()]):
            return function
        if self._changes(list(used.values())):
            space = space | {name: self(value) for name, value in used.items()}
        cells = tuple(
            x if self(_contents(x)) is _contents(x) else CellType(self(_contents(x))) for x in cells
        )
        made = FunctionType(function.__code__, space, function.__name__, tuple(map(self, defaults)), cells)
        made.__kwdefaults__ = {name: self(value) for name, value in keywords.items()}
        return _like(function, made)

    def _changes(self, parts: list[Any]) -> bool:
        return any(self(part) is not part for part in parts)


def _is_module(value: Any) -> bool:
    return isinstance(value, nn.Module)


def _contents(cell: CellType) -> Any:
    with suppress(ValueError):  # a variable that has no value yet
        return cell.cell_contents
    return None


def _like(original: Any, made: Any) -> Any:
    """With the attributes of `functools.wraps`, from which its signature is read."""
    vars(made).update(vars(original))
    return made
