"""Batches as users have them, turned into calls of a model."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from inspect import Parameter
from itertools import chain
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from halka.errors import DataError, reason
from halka.graph import (
    StaticModel,
    bind,
    call,
    map_tensors,
    named_outputs,
    same_outputs,
    signature_of,
    tensors_of,
)
from halka.layers import working_copy

Forward = Callable[[nn.Module, Any], Any]

_LABEL_KEYS = ("labels", "label", "targets", "target", "y")
_VALUES_PER_SLICE = 2**21  # of a whole data set given as one tensor
_TRIED: WeakKeyDictionary[nn.Module, dict[int | None, bool]] = WeakKeyDictionary()  # by `_as_arguments`


@dataclass(frozen=True)
class Batch:
    inputs: dict[str, Any]  # by forward's argument names; empty if `forward` never calls the model itself
    label: Any = None
    forward: Forward | None = None
    raw: Any = None  # what `forward` takes
    direct: bool | None = None  # whether to call the model without `forward`; by default, if it is captured

    @property
    def tensors(self) -> dict[str, Tensor]:
        return tensors_of(self.inputs) or tensors_of([self.raw])

    @property
    def size(self) -> int:
        return next((len(tensor) for tensor in self.tensors.values() if tensor.ndim), 1)

    @property
    def mask(self) -> Tensor | None:
        """[rows, tokens], false on padding."""
        for name, real in (("attention_mask", 1), ("src_key_padding_mask", 0), ("key_padding_mask", 0)):
            mask = self.inputs.get(name)
            if isinstance(mask, Tensor) and mask.ndim == 2:
                additive = mask.is_floating_point() and bool((mask < 0).any())
                return mask == 0 if additive else mask == real
        return None

    def map(self, change: Callable[[Tensor], Any]) -> "Batch":
        """The batch with `change` applied to each tensor."""
        inputs, label, raw = map_tensors([self.inputs, self.label, self.raw], lambda _, x: change(x))
        if hasattr(self.raw, "data") and isinstance(self.raw, Mapping):  # a tokenizer's BatchEncoding
            raw = type(self.raw)(raw)  # type: ignore[call-arg]
        return replace(self, inputs=inputs, label=label, raw=raw)

    def flat(self) -> list[Tensor]:
        """Every tensor, in the order in which `map` meets them."""
        found: list[Tensor] = []
        map_tensors([self.inputs, self.label, self.raw], lambda _, x: found.append(x))
        return found

    def refilled(self, tensors: Iterable[Tensor]) -> "Batch":
        """The batch with these in place of its `flat` tensors."""
        remaining = iter(tensors)
        return self.map(lambda _: next(remaining))

    def run(self, model: nn.Module) -> Any:
        """The model's output, on copies of the tensors, since some models write to their inputs."""
        device = first_tensor(model).device
        batch = self.map(lambda tensor: tensor.to(device, copy=True))
        # A captured model lacks the methods that `forward` may use on the way to its call.
        direct = isinstance(model, StaticModel) if self.direct is None else self.direct
        if self.forward is None or (direct and self.inputs):
            return call(model, batch.inputs)
        return self.forward(model, batch.raw)


def first_tensor(model: nn.Module) -> Tensor:
    """One that shows the model's device and precision."""
    tensors = chain(model.parameters(), (b for name, b in model.named_buffers() if name.endswith("like")))
    return next((tensor for tensor in tensors if tensor.is_floating_point()), torch.empty(0))


def to_batch(model: nn.Module, raw: Any, forward: Forward | None = None) -> Batch:
    """One of the user's batches. A tuple fills the required arguments; one item left over is the label."""
    if isinstance(raw, Batch):
        return raw
    if forward is not None:
        return Batch(_intercept(model, raw, forward), _label_in(raw), forward, raw)
    label = None
    if isinstance(raw, list | tuple) and len(raw) in (1, 2) and isinstance(raw[0], Mapping):
        raw, label = raw[0], raw[1] if len(raw) == 2 else None
    if _is_ids_and_mask(model, raw):
        raw, label = {"input_ids": raw[0], "attention_mask": raw[1]}, raw[2] if len(raw) == 3 else None
    if isinstance(raw, Mapping):
        args, kwargs = (), _by_name(model, raw)
        label = _label_in({k: v for k, v in raw.items() if k not in kwargs}) if label is None else label
        shift = getattr(model, "prepare_decoder_input_ids_from_labels", None)
        if shift and isinstance(label, Tensor) and "decoder_input_ids" not in kwargs:
            kwargs["decoder_input_ids"] = shift(labels=label)
    else:
        items = list(raw) if isinstance(raw, list | tuple) else [raw]
        items, count = _as_arguments(model, items)
        if len(items) > count + 1 or not tensors_of([_as_tensor(item, model) for item in items[:count]]):
            raise DataError(
                f"Cannot pass a batch of {', '.join(type(item).__name__ for item in items[:5])} "
                f"to forward{_arguments(model)}. Give tensors, a dict by argument name, or "
                "forward=lambda model, batch: ..."
            )
        args, kwargs, label = tuple(items[:count]), {}, items[count] if len(items) > count else None
    try:
        inputs = bind(model, args, kwargs)
    except TypeError as error:
        raise DataError(f"The batch does not fit forward{_arguments(model)}: {error}.") from error
    label = torch.tensor(label) if isinstance(label, np.ndarray) and label.dtype.kind in "biuf" else label
    return Batch({name: _as_tensor(value, model) for name, value in inputs.items()}, label)


def _is_ids_and_mask(model: nn.Module, raw: Any) -> bool:
    """A text model requires no argument, but a tuple's mask is plainly not its label."""
    if (
        not isinstance(raw, list | tuple)
        or len(raw) not in (2, 3)
        or not all(isinstance(x, Tensor) for x in raw[:2])
    ):
        return False
    takes_both = {"input_ids", "attention_mask"} <= signature_of(model).parameters.keys()
    return takes_both and raw[0].shape == raw[1].shape and bool(((raw[1] == 0) | (raw[1] == 1)).all())


def _as_tensor(value: Any, model: nn.Module) -> Any:
    """Arrays become tensors, and floats take the model's precision."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        value = torch.from_numpy(value.copy())
    if isinstance(value, Tensor) and value.is_floating_point():
        return value.detach().to(first_tensor(model).dtype)
    return value


def _arguments(model: nn.Module) -> str:
    return f"({', '.join(list(signature_of(model).parameters)[:6])})"


def _as_arguments(model: nn.Module, items: list[Any]) -> tuple[list[Any], int]:
    """A tuple's items, and how many of them `forward` takes. Where its signature cannot tell, it is tried."""
    packed = any(p.kind is Parameter.VAR_POSITIONAL for p in signature_of(model).parameters.values())
    count = len(items) if packed else max(1, len(_required(model)))
    pictures = all(isinstance(x, Tensor) and x.is_floating_point() and x.ndim > 2 for x in items)
    one_list = not packed and count == 1 and pictures
    if not (one_list or (packed and len(items) > max(1, len(_required(model))))):
        return items, count
    answers, key = _TRIED.setdefault(model, {}), len(items) if packed else None
    if key not in answers and (packed or len(items) > 1):
        answers[key] = (_ends_in_label if packed else _is_one_list)(working_copy(model), items)
    if not answers.get(key):
        return items, count
    return (items, count - 1) if packed else ([items], 1)


def _ends_in_label(model: nn.Module, items: list[Any]) -> bool:
    """The model runs without the last item, and that is a class for each row, or is of no use to it."""
    if (without := _try(model, items[:-1])) is None:
        return False
    last = _as_tensor(items[-1], model)
    if isinstance(last, Tensor) and last.ndim == 1 and not last.is_floating_point():
        return True
    return (whole := _try(model, items)) is None or same_outputs(whole, without)


def _is_one_list(model: nn.Module, items: list[Any]) -> bool:
    return _try(model, items[:1]) is None and _try(model, [items]) is not None


def _try(model: nn.Module, args: list[Any]) -> dict[str, Tensor] | None:
    with suppress(Exception), torch.random.fork_rng(devices=[]), torch.no_grad():
        return named_outputs(Batch(bind(model, tuple(_as_tensor(x, model) for x in args), {})).run(model))
    return None


def _required(model: nn.Module) -> list[str]:
    parameters = signature_of(model).parameters.values()
    return [p.name for p in parameters if p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD]


def _by_name(model: nn.Module, raw: Mapping[str, Any]) -> dict[str, Any]:
    """The entries that are arguments. Labels and bookkeeping (ids, texts) are left out."""
    parameters, required = signature_of(model).parameters, _required(model)
    # An optional `labels` argument would make the model return a loss.
    inputs = {*required, *(key for key in parameters if not key.startswith("label"))}
    entries = {key: value for key, value in raw.items() if key not in _LABEL_KEYS or key in inputs}
    named = {key: value for key, value in entries.items() if key in parameters}
    tensors = {key: value for key, value in entries.items() if isinstance(value, Tensor | np.ndarray)}
    if named:
        takes_any = any(p.kind is Parameter.VAR_KEYWORD for p in parameters.values())
        # Hugging Face models take any keyword, but only to pass options on.
        return tensors | named if takes_any and not hasattr(model, "config") else named
    if len(required) == 1 and len(tensors) == 1:
        return {required[0]: next(iter(tensors.values()))}
    if not tensors:
        raise DataError(f"The batch's keys ({', '.join(map(str, raw))}) hold no tensor for forward.")
    return tensors


def _label_in(raw: Any) -> Any:
    return next((raw[key] for key in _LABEL_KEYS if key in raw), None) if isinstance(raw, Mapping) else None


class _Called(BaseException):
    """Stops the user's `forward` at its call of the model."""


def _intercept(model: nn.Module, raw: Any, forward: Forward) -> dict[str, Any]:
    inputs: dict[str, Any] = {}

    def record(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        inputs.update(bind(module, args, kwargs))
        raise _Called

    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()} if model.training else {}
    with model.register_forward_pre_hook(record, with_kwargs=True), suppress(_Called), torch.no_grad():
        forward(model, raw)
        for name, buffer in buffers.items():  # it ran parts of the model, which may have learned from it
            model.get_buffer(name).copy_(buffer)
    return inputs


def iter_batches(model: nn.Module, data: Any, forward: Forward | None = None) -> Iterator[Batch]:
    """Each batch of `data`, checked. A lone tensor, array or dict is taken as the whole data set."""
    for number, raw in enumerate(raw_batches(data), 1):
        try:
            batch = to_batch(model, raw, forward)
        except Exception as error:
            raise DataError(f"Batch {number}: {reason(error)}") from error
        for name, tensor in batch.tensors.items():
            if tensor.is_floating_point() and not _is_sound(name, tensor):
                raise DataError(f"Batch {number} has NaN or inf in '{name}'.")
        if batch.size:
            yield batch


def _is_sound(name: str, tensor: Tensor) -> bool:
    """Finite; or a mask, in which -inf has a meaning."""
    finite = tensor.isfinite()
    if finite.all():
        return True
    is_mask = "mask" in name or "bias" in name or not tensor[finite].any()
    return is_mask and bool((finite | tensor.isneginf()).all())


def raw_batches(data: Any) -> Iterable[Any]:
    """The batches of `data`, as the user gave them."""
    if isinstance(data, str | os.PathLike):
        raise DataError(f"Expected batches, not the path '{data}'. halka.compress reads paths.")
    if isinstance(data, Tensor | np.ndarray) and data.ndim:
        step = max(1, _VALUES_PER_SLICE // max(1, int(np.prod(data.shape[1:]))))
        return (data[start : start + step] for start in range(0, len(data), step))
    if isinstance(data, Mapping):
        return [data]
    if isinstance(data, torch.utils.data.Dataset) and not isinstance(data, Iterable):
        return torch.utils.data.DataLoader(data, batch_size=16, generator=torch.Generator())
    if not isinstance(data, Iterable):
        raise DataError(f"Expected an iterable of batches, got {type(data).__name__}.")
    return data
