"""One layer's time on halka's kernels, for the timing tables."""

from functools import partial

import torch

from halka.backends.dummy_layers import dummy_layer
from halka.backends.pytorch.target import TARGET
from halka.backends.timing import Product, Timings, each_alone, median_ms
from halka.calibration.calling import torch_threads
from halka.kernels import unannounced

_VERSION = 1  # of the layers that are timed; tables of another are not read


def timings(machine: object, threads: int) -> Timings:
    return Timings((_VERSION, machine, threads), _as_run, each_alone(partial(_measure, threads=threads)))


def _as_run(product: Product) -> Product:
    """Narrow integers are widened when they are packed."""
    return product._replace(weights="int8") if product.compute in ("static", "dynamic") else product


def _measure(product: Product, threads: int) -> float:
    with torch.no_grad(), torch_threads(threads), unannounced():
        layer, x = dummy_layer(product, TARGET)
        return median_ms(partial(layer, x))
