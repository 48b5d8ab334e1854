"""The inputs that an ONNX file declares."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import onnx_ir as ir
from torch import Tensor

from halka.errors import DataError, ModelError

BATCH = "batch"
_MEANS_BATCH = re.compile(r".*batch.*|bs?", re.IGNORECASE)
_MEANS_NOTHING = re.compile(r"unk__\d+|p2o\.DynamicDimension\.\d+|s\d+|.+_\d+")  # as exporters number axes
_NUMBERS = re.compile(r"u?int(8|16|32|64)|float(16|32|64)|bool")

Shape = list[int | str]


class Port(NamedTuple):
    """`dtype` is NumPy's name. A free axis has a name, which for that of the samples is `BATCH`."""

    dtype: str
    shape: Shape | None  # None if not even the rank is declared

    @property
    def is_float(self) -> bool:
        return self.dtype.startswith("float")

    @property
    def batch_axis(self) -> int | None:
        return self.shape.index(BATCH) if self.shape and BATCH in self.shape else None

    @property
    def fixed_length(self) -> int | None:
        """Of [rows, tokens]."""
        return (
            self.shape[1] if self.shape and len(self.shape) == 2 and isinstance(self.shape[1], int) else None
        )

    def takes(self, shape: Sequence[int]) -> bool:
        if self.shape is None:
            return True
        sizes = zip(self.shape, shape, strict=False)
        return len(shape) == len(self.shape) and all(isinstance(own, str) or own == x for own, x in sizes)

    def sized(self, shape: Sequence[int]) -> "Port":
        """With those sizes for all axes but the batch's."""
        return Port(
            self.dtype, [BATCH if axis == self.batch_axis else size for axis, size in enumerate(shape)]
        )

    def __str__(self) -> str:
        return self.dtype if self.shape is None else f"{self.dtype} [{', '.join(map(str, self.shape))}]"


Ports = dict[str, Port]


def ports_of(graph: ir.Graph) -> Ports:
    """Of the inputs that a call must give."""
    inputs = {str(value.name): value for value in graph.inputs if not value.is_initializer()}
    dtypes = {}
    for value in (*inputs.values(), *graph.outputs):
        dtypes[value.name] = value.type.dtype.numpy().name if isinstance(value.type, ir.TensorType) else ""
        if not _NUMBERS.fullmatch(dtypes[value.name]):
            raise ModelError(
                f"The file's {value.name!r} is a {value.type}. halka takes files whose inputs and outputs "
                "are tensors of numbers."
            )
    if not inputs:
        raise ModelError("The file has no inputs.")
    known = {
        name: [getattr(x, "value", x) for x in v.shape] for name, v in inputs.items() if v.shape is not None
    }
    shapes = named_axes(known)
    return {name: Port(dtypes[name], shapes.get(name)) for name in inputs}


def named_axes(declared: Mapping[str, Sequence[Any]]) -> dict[str, Shape]:
    """Exporters leave a free axis without a name, or call it -1 or "?". The batch's may have any name."""

    def named(size: Any, otherwise: str) -> int | str:
        return size if (size > 0 if isinstance(size, int) else size not in (None, "", "?")) else otherwise

    shapes = {name: [named(x, f"{name}_{at}") for at, x in enumerate(own)] for name, own in declared.items()}
    first = next(filter(None, shapes.values()), [1])
    batch = next((x for x in first if _MEANS_BATCH.fullmatch(str(x))), first[0])
    for shape in filter(None, shapes.values()) if isinstance(batch, str) else ():
        free = [axis for axis, size in enumerate(shape) if isinstance(size, str)]
        if batch in shape:
            shape[shape.index(batch)] = BATCH
        elif free and (free[0] == 0 or len(free) == 1) and _may_be_batch(str(shape[free[0]])):
            shape[free[0]] = BATCH
    return shapes


def _may_be_batch(name: str) -> bool:
    return bool(_MEANS_BATCH.fullmatch(name) or _MEANS_NOTHING.fullmatch(name))


def check_inputs(ports: Ports, inputs: Mapping[str, Tensor]) -> None:
    for name, port in ports.items():
        if not isinstance(x := inputs.get(name), Tensor):
            raise DataError(f"The file takes {', '.join(ports)}, and the data has no array {name!r}.")
        if not port.takes(x.shape) or (x.is_floating_point() and not port.is_float):
            given = Port(str(x.dtype).removeprefix("torch."), list(x.shape))
            raise DataError(f"The data does not fit the file's input {name!r}: it takes {port}, not {given}.")
