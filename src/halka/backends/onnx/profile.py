"""Each layer's time in ONNX Runtime, from the runtime's own profiler."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path
from statistics import median
from typing import Any

import onnx
import onnxruntime
from torch import Tensor

from halka.backends.onnx.file import OnnxFile
from halka.backends.onnx.naming import MARK
from halka.backends.runner import OTHER, LayerRun, owner_of
from halka.graph.kv_cache import TOKENS, calls_for, one_by_one, stepping
from halka.scratch import scratch_folder

_WARM_UP, _RUNS = 1, 5
_PRODUCT = re.compile("Conv|MatMul|Gemm|LSTM|GRU")
_HOLD_OTHERS = {"If", "Loop", "Scan"}  # whose time is that of the nodes inside
_NUMBER = re.compile(rf".*{MARK}(\d+)", re.DOTALL)
# A convolution in blocked layout is named after the value that it gives.
_BLOCKED = re.compile(r"(.+?)(_bn|_mul)?_nchwc(_token_\d+)?")
_BLOCKED_FROM = {None: "Conv", "_bn": "BatchNormalization", "_mul": "Mul"}
_ACTIVATIONS = {"Relu", "Clip", "LeakyRelu", "HardSigmoid", "HardSwish", "Sigmoid", "Tanh"}
_FUSED = {"BatchNormalization", "Add", "Mul", *_ACTIVATIONS}

_Event = dict[str, Any]


def profile_layers(
    path: Path, inputs: Mapping[str, Tensor], threads: int | None, layers: Collection[str]
) -> dict[str, LayerRun]:
    """The median time of each of `layers` in one call of a file that halka wrote, and the rest as `OTHER`.

    A layer's time includes what the runtime fused into it. One that has no node left is absent.
    """
    nodes, wanted = _Nodes(path), set(layers)
    runs = _kernel_events(path, inputs, threads)
    times: dict[str, list[float]] = defaultdict(lambda: [0.0] * len(runs), {OTHER: [0.0] * len(runs)})
    products: dict[str, int] = defaultdict(int)
    last = {OTHER: 0}
    for index, events in enumerate(runs):
        for event in events:
            node = nodes.source(event["name"].removesuffix("_kernel_time"))
            layer = OTHER if node is None else owner_of(node.name.rpartition(MARK)[0], wanted)
            times[layer][index] += event["dur"] / 1000
            if index == 0 and node is not None and layer != OTHER:
                last[layer] = nodes.outputs(node, event)
                products[layer] += last[layer] if _PRODUCT.search(event["args"]["op_name"]) else 0
    return {layer: LayerRun(median(ms), products[layer] or last.get(layer, 0)) for layer, ms in times.items()}


def _kernel_events(path: Path, inputs: Mapping[str, Tensor], threads: int | None) -> list[list[_Event]]:
    """For each run, an event for each node."""
    with scratch_folder() as folder:
        options = onnxruntime.SessionOptions()
        options.enable_profiling, options.profile_file_prefix = True, str(folder / "profile")
        runner = OnnxFile(path, threads, options=options)
        session, calls = runner.session, calls_for(inputs) if runner.caches else 1
        try:
            feed = runner.feed(inputs)
            for _ in range(_WARM_UP + _RUNS):
                if calls > 1:
                    one_by_one(stepping(runner.decoder(), inputs), inputs[TOKENS])
                else:
                    session.run(None, feed)
        finally:
            written = session.end_profiling()
        events = json.loads(Path(written).read_bytes(), strict=False)
    runs: list[list[_Event]] = [[] for _ in range(_WARM_UP + _RUNS)]
    ended = 0
    for event in events:  # in the order in which they ended
        ended += event["name"] == "model_run"
        if event["name"].endswith("_kernel_time") and event["args"]["op_name"] not in _HOLD_OTHERS:
            runs[ended // calls].append(event)
    return runs[_WARM_UP:]


class _Nodes:
    """A file's nodes, found by the names that they have after the runtime's fusions."""

    def __init__(self, path: Path) -> None:
        graph = onnx.load(path, load_external_data=False).graph
        nodes = [onnx.NodeProto.FromString(node.SerializeToString()) for node in graph.node]  # frees the file
        nodes += [inner for node in nodes for attribute in node.attribute for inner in attribute.g.node]
        self.numbered = {match[1]: node for node in nodes if (match := _NUMBER.match(node.name))}
        self.producers = {value: node for node in nodes for value in node.output}
        shapes = {
            value.name: value.type.tensor_type.shape.dim for value in (*graph.value_info, *graph.output)
        }
        self.channels = {name: dims[1].dim_value for name, dims in shapes.items() if len(dims) > 2}

    def source(self, name: str) -> onnx.NodeProto | None:
        if match := _NUMBER.match(name):
            return self.numbered.get(match[1])
        if not (match := _BLOCKED.fullmatch(name)):
            return None
        node, main = self.producers.get(match[1]), _BLOCKED_FROM[match[2]]
        while node is not None and node.op_type != main and node.op_type in _FUSED:
            node = self.producers.get(node.input[0])
        return node if node is not None and node.op_type == main and _NUMBER.fullmatch(node.name) else None

    def outputs(self, node: onnx.NodeProto, event: _Event) -> int:
        shapes = [shape for each in event["args"].get("output_type_shape", ()) for shape in each.values()]
        if not shapes:
            return 0
        if node.op_type == "Conv" and "_nchwc" in event["name"]:  # its channels are padded to whole blocks
            shapes[0][1] = self.channels.get(node.output[0]) or shapes[0][1]
        return math.prod(shapes[0])
