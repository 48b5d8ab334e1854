"""Channel rules for layers, norms and matrix products."""

import math

import numpy as np
from torch.fx import Node

from halka.graph.channel_step import RuleTable, Step
from halka.graph.labels import Labels, Layout, describe, module_of, shape_of
from halka.graph.rules import operands


def _layer(weight: Node) -> str:
    return str(weight.target).rpartition(".")[0]


def _register(s: Step, kind: str, inputs: Labels, outputs: Labels) -> None:
    weight = s["weight"]
    if weight.op == "get_attr":
        s.tracker.readers.append((str(weight.target), inputs))
        s.tracker.writers.append((_layer(weight) or str(weight.target), kind, outputs))
    elif module_of(s.node):  # frozen, and to be reported
        s.tracker.writers.append((module_of(s.node), kind, outputs))


def _linear(s: Step) -> Layout:
    t, weight, last = s.tracker, s["weight"], s.rank - 1
    inputs, outputs = s.channels(last), t.slot(weight, 0)
    t.join(inputs, t.slot(weight, 1))
    s.attach(outputs, "bias")
    _register(s, "linear", inputs, outputs)
    s.work(math.prod(shape_of(s.node)) * len(inputs), [inputs, outputs])
    return s.layout(s.x) | {last: outputs}


def _convolution(s: Step) -> Layout:
    t, weight, groups = s.tracker, s["weight"], s["groups"]
    transposed = "transpose" in str(s.node.target)
    dim = s.rank - len(shape_of(weight)) + 1
    layout, inputs = s.without(s.x, range(dim + 1, s.rank)), s.channels(dim)
    whole, part = t.slot(weight, 0), t.slot(weight, 1)
    multiplies = math.prod(shape_of(s.x if transposed else s.node)) * math.prod(shape_of(weight)[1:])
    if groups == len(inputs) > 1:  # depthwise: each output follows its one input
        outputs = inputs.repeat(shape_of(s.node)[dim] // groups)
        t.join(whole, inputs if transposed else outputs)
        s.work(multiplies, [outputs])
    else:
        outputs = np.tile(part, groups) if transposed else whole
        t.join(whole if transposed else np.tile(part, groups), inputs)
        t.couple(whole, groups)
        _register(s, "conv", inputs, outputs)
        s.work(multiplies, [inputs, outputs])
    s.attach(outputs, "bias")
    return layout | {dim: outputs}


def _embedding(s: Step) -> Layout:
    weight, t = s["weight"], s.tracker
    s.without(s["indices"], range(s.rank))
    t.freeze(t.slot(weight, 0), describe(s.node))
    t.writers.append((_layer(weight), "embedding", t.slot(weight, 1)))
    return {s.rank - 1: t.slot(weight, 1)}


def _channel_norm(s: Step) -> Layout:
    layout, channels = s.without(s.x, range(2, s.rank)), s.channels(1)
    s.attach(channels, "weight", "bias", "running_mean", "running_var")
    if s["num_groups"] is not None:
        s.tracker.couple(channels, s["num_groups"])
        s.mark("mixed", channels)
    return layout | {1: channels}


def _layer_norm(s: Step) -> Layout:
    if len(s["normalized_shape"]) > 1:
        return s.without(s.x, range(s.rank - len(s["normalized_shape"]), s.rank))
    channels = s.channels(s.rank - 1)
    s.attach(channels, "weight", "bias")
    s.mark("mixed", channels)
    s.spells_out({0: channels})
    return s.layout(s.x)


def _prelu(s: Step) -> Layout:
    if shape_of(s["weight"]) != (1,):
        s.attach(s.channels(1), "weight")
    return s.layout(s.x)


def _batched_product(s: Step, sources: list[Node], multiplies: float, heads: dict[Node, Layout]) -> Layout:
    """Only the batch dimensions of a product of two activations can be cut. Those are attention heads."""
    layouts = [
        heads.get(x) or s.without(x, range(max(0, len(shape_of(x)) - 2), len(shape_of(x)))) for x in sources
    ]
    result = s.meet(zip(sources, layouts, strict=True), range(s.rank - 2))
    for labels in result.values():
        s.mark("attention", labels)
    s.work(multiplies, result.values())
    return result


def _matmul(s: Step) -> Layout:
    return _batched_product(s, list(s.node.args[:2]), math.prod(shape_of(s.node)) * shape_of(s.x)[-1], {})  # type: ignore[arg-type]


def _matmul_and_add(s: Step) -> Layout:
    return _batched_product(s, operands(s.node), math.prod(shape_of(s.node)) * shape_of(s["batch1"])[-1], {})


def _attention(s: Step) -> Layout:
    query, key, heads = s["query"], s["key"], {}
    for source in (key, s["value"]) if s["enable_gqa"] else ():
        layout = s.without(source, (s.rank - 2, s.rank - 1))
        if (labels := layout.get(s.rank - 3)) is not None:
            heads[source] = layout | {s.rank - 3: labels.repeat(shape_of(query)[-3] // len(labels))}
    multiplies = (math.prod(shape_of(query)) + math.prod(shape_of(s.node))) * shape_of(key)[-2]
    if s["enable_gqa"] and shape_of(key)[-3] == 1:
        heads = {}
    return _batched_product(s, operands(s.node), multiplies, heads)


LAYERS: RuleTable = {
    _linear: "linear",
    _convolution: "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d",
    _embedding: "embedding",
    _channel_norm: "batch_norm instance_norm group_norm",
    _layer_norm: "layer_norm rms_norm",
    _prelu: "prelu",
    _matmul: "matmul bmm mm",
    _matmul_and_add: "baddbmm",
    _attention: "scaled_dot_product_attention",
}
