"""Running a .pte file in ExecuTorch's runtime, with tensors in and out."""

import gc
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from halka.backends.executorch import library
from halka.backends.executorch.interface import METHOD, Interface
from halka.errors import ExportError, brief, warn
from halka.graph import tensors_of

NAME = "ExecuTorch"


class Program:
    """A file that halka wrote. `traced` has the runtime record the time of each operator."""

    def __init__(self, path: Path, threads: int | None = None, traced: bool = False) -> None:
        self._name, self._threads = path.name, threads
        try:
            with library.captured_log():
                self.loaded = (
                    library.module("runtime").Runtime.get().load_program(path, enable_etdump=traced)._program
                )
                self.interface = Interface.model_validate_json(self.loaded.load_method(METHOD)([])[0])
        except (RuntimeError, ValueError) as error:
            raise ExportError(f"{NAME} cannot open {path.name}: {brief(error)}") from error

    @cached_property
    def forward(self) -> Any:
        use_threads(self._threads)
        _OPEN.add(self)
        with library.captured_log() as first_line:
            try:
                return self.loaded.load_method("forward")
            except RuntimeError as error:
                raise ExportError(
                    f"{NAME} cannot load {self._name}: {first_line() or brief(error)}"
                ) from error

    def feed(self, inputs: Mapping[str, Any]) -> list[Tensor]:
        """The tensors that `forward` takes, in order. The runtime would misread other strides."""
        tensors = tensors_of(inputs)
        if absent := next((name for name in self.interface.inputs if name not in tensors), None):
            raise ExportError(
                f"The file takes {', '.join(self.interface.inputs)}, and the batch has no '{absent}'."
            )
        if not self.takes(tensors):
            given = ", ".join(f"{name} {list(tensors[name].shape)}" for name in self.interface.inputs)
            raise ExportError(
                f"The file takes {self.limits}, and not {given}. The bounds on the batch and the "
                "sequence are set by --batch-size and --seq-len when the model is compressed."
            )
        return [
            torch.empty(tensors[name].shape, dtype=getattr(torch, given.dtype)).copy_(tensors[name].detach())
            for name, given in self.interface.inputs.items()
        ]

    @property
    def limits(self) -> str:
        def shape(most: list[int], free: list[int]) -> str:
            return ", ".join("up to " * (dim in free) + str(size) for dim, size in enumerate(most))

        return ", ".join(f"{name} [{shape(x.most, x.free)}]" for name, x in self.interface.inputs.items())

    def takes(self, inputs: Mapping[str, Any]) -> bool:
        tensors = tensors_of(inputs)
        return all(
            tensors[name].ndim == len(given.most)
            and all(
                size == most or (dim in given.free and 0 < size < most)
                for dim, (size, most) in enumerate(zip(tensors[name].shape, given.most, strict=True))
            )
            for name, given in self.interface.inputs.items()
        )

    def __call__(self, inputs: Mapping[str, Any]) -> dict[str, Tensor]:
        feed = self.feed(inputs)
        try:
            return dict(zip(self.interface.outputs, self.forward(feed), strict=True))
        except RuntimeError as error:
            raise ExportError(f"{NAME} fails on {[list(x.shape) for x in feed]}: {brief(error)}") from error

    def in_parts(self, inputs: Mapping[str, Any]) -> dict[str, Tensor]:
        """As a call, for any number of rows."""
        tensors = tensors_of(inputs)
        dims = {name: x.batch for name, x in self.interface.inputs.items() if x.batch is not None}
        whole = None in self.interface.outputs.values()  # such an output is of all rows together
        if whole or not dims or not self.interface.inputs.keys() <= tensors.keys() or self.takes(tensors):
            return self(tensors)
        name, dim = next(iter(dims.items()))
        rows, first = tensors[name].shape[dim], self.interface.inputs[name]
        parts = []
        for index in torch.arange(rows).split(first.most[dim]):
            if dim not in first.free:  # a short last part is filled up
                index = index[torch.arange(first.most[dim]) % len(index)]
            parts.append(
                self(tensors | {key: tensors[key].cpu().index_select(at, index) for key, at in dims.items()})
            )
        return {
            key: _joined([part[key] for part in parts], at or 0, first.most[dim]).narrow(at or 0, 0, rows)
            for key, at in self.interface.outputs.items()
        }


def _joined(parts: list[Tensor], dim: int, most: int) -> Tensor:
    squeezed = most == 1 and parts[0].shape[dim : dim + 1] != (1,)
    return (torch.stack if squeezed else torch.cat)(parts, dim)


_OPEN: WeakSet[Program] = WeakSet()


def use_threads(threads: int | None) -> int:
    """Returns how many it has. The process has one pool, and replacing that crashes the loaded methods."""
    bindings = library.module(library.BINDINGS)
    if (count := bindings._threadpool_get_thread_count()) == (threads := threads or count):
        return count
    for program in _OPEN:
        vars(program).pop("forward", None)
    gc.collect()
    loaded = bindings.ExecuTorchMethod, bindings.ExecuTorchModule
    if any(type(each) in loaded for holder in gc.get_objects() for each in gc.get_referents(holder)):
        warn(f"{NAME} keeps its {count} threads, and not {threads}, because other programs are loaded in it.")
        return count
    with library.captured_log():
        bindings._unsafe_reset_threadpool(threads)
    return threads
