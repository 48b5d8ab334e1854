"""A call of a model as a dict from `forward`'s argument names to values, and its results by name."""

import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from inspect import Parameter
from typing import Any

from torch import Tensor, nn

Inputs = dict[str, Any]


class WatchedOutputs(dict[str, Tensor]):
    """Outputs, with tensors from inside the model whose errors count as theirs do."""

    def __init__(self, outputs: Any = (), watched: Sequence[Tensor] = ()) -> None:
        super().__init__(outputs)
        self.watched = watched


class _AnyName(Parameter):
    def __init__(self, name: str, kind: Any, **more: Any) -> None:
        super().__init__("valid", kind, **more)
        self._name = name


def named_parameter(name: str, default: Any) -> Parameter:
    """A file's input may have a name such as "input.1", which Python's own cannot."""
    return _AnyName(name, Parameter.POSITIONAL_OR_KEYWORD, default=default)


def signature_of(model: nn.Module) -> inspect.Signature:
    """The signature of `forward`; for a captured model, that of the original's."""
    return vars(model).get("original_signature") or inspect.signature(model.forward)


def bind(model: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Inputs:
    """Name a call's arguments. Items of `*args` become args_0, args_1, ... Raises TypeError."""
    signature = signature_of(model)
    kwargs, inputs = dict(kwargs), Inputs()
    for name in (name for name, p in signature.parameters.items() if p.kind is Parameter.VAR_POSITIONAL):
        while (key := f"{name}_{len(args)}") in kwargs:
            args = (*args, kwargs.pop(key))
    for name, value in signature.bind(*args, **kwargs).arguments.items():
        kind = signature.parameters[name].kind
        if kind is Parameter.VAR_POSITIONAL:
            inputs |= {f"{name}_{index}": item for index, item in enumerate(value)}
        elif kind is Parameter.VAR_KEYWORD:
            inputs |= value
        else:
            inputs[name] = value
    return inputs


def call(model: nn.Module, inputs: Inputs) -> Any:
    """Undo `bind` and call the model, passing by position what can be."""
    kwargs = dict(inputs)
    args: list[Any] = []
    for name, parameter in signature_of(model).parameters.items():
        if parameter.kind is Parameter.VAR_POSITIONAL:
            start = len(args)
            while (key := f"{name}_{len(args) - start}") in kwargs:
                args.append(kwargs.pop(key))
        if parameter.kind > Parameter.POSITIONAL_OR_KEYWORD or name not in kwargs:
            break
        args.append(kwargs.pop(name))
    return model(*args, **kwargs)


def without_cache(model: nn.Module, inputs: Inputs) -> Inputs:
    """The call with a Hugging Face model's KV cache off: a graph cannot return one."""
    has_cache = "use_cache" in signature_of(model).parameters and inputs.get("use_cache") is None
    return {**inputs, "use_cache": False} if has_cache else inputs


def map_tensors(value: Any, change: Callable[[str, Tensor], Any], name: str = "") -> Any:
    """Rebuild nested dicts, lists and tuples with `change(name, tensor)` in place of each tensor."""
    if isinstance(value, Tensor):
        return change(name, value)
    prefix = f"{name}_" if name else ""
    if isinstance(value, Mapping):
        return {key: map_tensors(item, change, f"{prefix}{key}") for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [map_tensors(item, change, f"{prefix}{index}") for index, item in enumerate(value)]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value


def tensors_of(inputs: Any) -> dict[str, Tensor]:
    """The tensors among `inputs`; nested ones are named like `state_0`."""
    found: dict[str, Tensor] = {}
    map_tensors(inputs, found.setdefault)
    return found


def with_tensors(inputs: Inputs, tensors: Mapping[str, Tensor]) -> Inputs:
    return map_tensors(inputs, lambda name, _: tensors[name])


def named_outputs(output: Any) -> dict[str, Tensor]:
    """The tensors of any model's output, in order: "output", "output_0", ..., or their own keys."""
    return {
        name if name and not name[0].isdigit() else f"output_{name}".rstrip("_"): tensor
        for name, tensor in _walk(output, "")
    }


def _walk(value: Any, name: str) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield name, value
        return
    if isinstance(value, Mapping):
        items = list(value.items())
    elif isinstance(value, list | tuple):
        items = list(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    elif dataclasses.is_dataclass(value):
        items = [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    else:
        return
    for key, item in items:
        yield from _walk(item, f"{name}_{key}" if name else str(key))


def same_outputs(found: Any, expected: Any, values: bool = True) -> bool:
    """Whether two outputs have the same tensors: in shape, and with `values` up to float rounding."""
    ours, theirs = named_outputs(found), named_outputs(expected)
    if [x.shape for x in ours.values()] != [x.shape for x in theirs.values()]:
        return False
    for a, b in zip(ours.values(), theirs.values(), strict=True) if values else ():
        tolerance = 1e-3 if b.element_size() >= 4 else 5e-2
        a, b = a.double().nan_to_num(0, 0, 0), b.double().nan_to_num(0, 0, 0)
        if (a - b).norm() > tolerance * b.norm():
            return False
    return True
