"""Each layer's time in OpenVINO, from the runtime's own counters."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from halka.backends.onnx.naming import MARK
from halka.backends.openvino.file import OpenVinoFile
from halka.backends.runner import OTHER, LayerRun, owner_of
from halka.graph.kv_cache import TOKENS, calls_for, one_by_one, stepping

PRODUCTS = ("Convolution", "Deconvolution", "FullyConnected", "MatMul")
_NO_WORK = ("Const", "Input", "Output")
_RUNS = 8


class Kernel(NamedTuple):
    """A node of the graph that the runtime runs."""

    kind: str
    names: str  # of the file's nodes that were fused into it, with commas between
    ms: float  # the mean of its runs, if they were counted
    outputs: int  # 0 if its shape is free


def kernels_of(compiled: Any) -> Iterator[Kernel]:
    for node in compiled.get_runtime_model().get_ordered_ops():
        facts = {key: value.astype(str) for key, value in node.get_rt_info().items()}
        if facts["layerType"] not in _NO_WORK and node.get_output_size():  # storing a state gives nothing
            time, shape = facts["execTimeMcs"], node.get_output_partial_shape(0)
            yield Kernel(
                facts["layerType"],
                f"{node.get_friendly_name()},{facts['originalLayersNames']}",
                float(time) / 1000 if time.isdigit() else 0.0,
                math.prod(shape.to_shape()) if shape.is_static else 0,
            )


def profile_layers(
    path: Path, inputs: Mapping[str, Tensor], threads: int | None, layers: Collection[str]
) -> dict[str, LayerRun]:
    """The time of each of `layers` in one call, with what was fused into it, and the rest as `OTHER`."""
    file = OpenVinoFile(path, threads, profiled=inputs)
    calls = calls_for(inputs) if file.caches else 1
    for _ in range(_RUNS):
        if calls > 1:
            one_by_one(stepping(file.decoder(), inputs), inputs[TOKENS])
        else:
            file(inputs)
    times: dict[str, float] = defaultdict(float, {OTHER: 0.0})
    products: dict[str, int] = defaultdict(int)
    last = {OTHER: 0}
    for kernel in kernels_of(file.compiled):
        paths = (name.partition(MARK)[0] for name in kernel.names.split(",") if MARK in name)
        layer = next((found for each in paths if (found := owner_of(each, layers)) != OTHER), OTHER)
        times[layer] += kernel.ms * calls
        if layer != OTHER:
            last[layer] = kernel.outputs
            products[layer] += kernel.outputs * (kernel.kind in PRODUCTS)
    return {layer: LayerRun(ms, products[layer] or last[layer]) for layer, ms in times.items()}
