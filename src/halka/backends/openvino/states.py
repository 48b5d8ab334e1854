"""A decoder's KV cache as OpenVINO's states, which stay inside the runtime from one call to the next."""

from typing import Any

import numpy as np

from halka.backends.openvino.file import BEAMS, library
from halka.graph.kv_cache import PAST, PRESENT, TOKENS

_OPTIONS = "runtime_options"


def keep_in_states(graph: Any) -> Any:
    """The graph without its cache's inputs and outputs. It takes each row's origin, for beam search."""
    given = {port.any_name: port for port in graph.outputs if port.any_name.startswith(f"{PRESENT}.")}
    if not given or not any(port.any_name.startswith(f"{PAST}.") for port in graph.inputs):
        return graph
    openvino = library()
    ops = openvino.opset13
    beams = ops.parameter([-1], np.int32, name=BEAMS)
    beams.output(0).set_names({BEAMS})
    rows = ops.gather(ops.shape_of(graph.input(TOKENS)), [0], 0)
    sinks = []
    for name, port in given.items():
        present = port.node.input_value(0)
        _, heads, _, width = present.get_partial_shape()
        facts = openvino.op.util.VariableInfo()
        facts.variable_id, facts.data_type = name, openvino.Type.f32
        facts.data_shape = openvino.PartialShape([openvino.Dimension(), heads, openvino.Dimension(), width])
        variable = openvino.op.util.Variable(facts)
        if ".encoder." in name:  # the runtime computes a state's first value only after a reset
            readers = present.get_target_inputs()
            read = kept = ops.read_value(present, variable)
        else:
            readers, kept = graph.input(name.replace(PRESENT, PAST)).get_target_inputs(), present.node
            shape = ops.concat([rows, ops.constant(np.array([heads.get_length(), 0, width.get_length()]))], 0)
            read = ops.gather(ops.read_value(ops.broadcast(np.float32(0), shape), variable), beams, 0)
        for reader in readers:
            reader.replace_source_output(read.output(0))
        sinks.append(ops.assign(kept, variable))
    inputs = [port.node for port in graph.inputs if not port.any_name.startswith(f"{PAST}.")]
    outputs = [port.node for port in graph.outputs if port.any_name not in given]
    stateful = openvino.Model(outputs, sinks, [*inputs, beams], graph.friendly_name)
    for name, value in graph.get_rt_info(_OPTIONS).astype(dict).items():
        stateful.set_rt_info(value, [_OPTIONS, name])
    stateful.set_rt_info("f32", [_OPTIONS, "KV_CACHE_PRECISION"])  # by default it is rounded to 8 bits
    return stateful
