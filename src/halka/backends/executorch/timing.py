"""Layers' times in XNNPACK, for the timing tables. Lowering takes seconds, so a program holds many layers."""

from functools import partial

from torch import Tensor, nn

from halka.backends.dummy_layers import dummy_layer
from halka.backends.executorch import library
from halka.backends.executorch.interface import Interface
from halka.backends.executorch.lower import lower, trace
from halka.backends.executorch.profile import profile_layers
from halka.backends.executorch.support import stored_bits
from halka.backends.executorch.target import TARGET
from halka.backends.timing import BY_ROW, EMPTY_CALL, Product, Timings
from halka.errors import ExportError
from halka.graph import Shapes, bind
from halka.numerics import Format
from halka.scratch import scratch_folder

_VERSION = 1  # of the layers that are timed; tables of another are not read
_TOGETHER = 24


def timings(machine: str, threads: int) -> Timings:
    identity = _VERSION, machine, "executorch", library.installed_version(), threads
    return Timings(identity, _as_run, partial(_measure, threads=threads))


def _as_run(product: Product) -> Product:
    """The time of a table's lookups is not recorded apart, and counts with the work between the layers."""
    if product.compute in ("gather", EMPTY_CALL.compute):
        return EMPTY_CALL
    if product.compute == "float" or (product.kernel and product.compute == "dynamic"):
        product = product._replace(compute="float", weights="")
    elif product.kernel:
        product = product._replace(weights="int8")
    else:
        name = product.weights.removesuffix(BY_ROW)
        narrow = stored_bits(Format(name).bits, "linear") == 4
        product = product._replace(
            compute="dynamic", weights=product.weights.replace(name, "int4") if narrow else "int8"
        )
    return product


class _SideBySide(nn.Module):
    def __init__(self, layers: tuple[nn.Module, ...]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, *inputs: Tensor) -> list[Tensor]:
        return [layer(x) for layer, x in zip(self.layers, inputs, strict=True)]


def _measure(products: list[Product], threads: int) -> list[float]:
    products = products[:_TOGETHER]
    layers, tensors = zip(*(dummy_layer(_stand_in(each), TARGET) for each in products), strict=True)
    model, names = _SideBySide(layers), [f"layers.{index}" for index in range(len(products))]
    inputs = bind(model, tuple(x.contiguous() for x in tensors), {})
    lowered = lower(trace(model, Shapes(inputs, ()), {}), Interface.of(inputs, dict.fromkeys(names)))
    with scratch_folder() as scratch:
        (path := scratch / "layers.pte").write_bytes(lowered.program)
        runs = profile_layers(path, inputs, threads, names, runs=15)
    if not runs.keys() >= set(names):
        raise ExportError("ExecuTorch did not record a time for each layer, and a search needs those.")
    return [max(runs[name].ms, 1e-4) for name in names]


def _stand_in(product: Product) -> Product:
    """The delegate takes no convolution in three dimensions, so one of as much work is timed."""
    if product == EMPTY_CALL:
        return Product("float", 1, 1, (1,))
    if len(product.kernel) < 3:
        return product
    return Product("float", product.work // product.rows // product.outputs, product.outputs, (product.rows,))
