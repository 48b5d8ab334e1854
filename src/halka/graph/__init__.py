"""How a model is called, its captured graph, and the operator rules that read that graph."""

from halka.graph.axes import Axis, Shapes, accepts, probe_shapes
from halka.graph.calls import (
    bind,
    call,
    map_tensors,
    named_outputs,
    signature_of,
    tensors_of,
    with_tensors,
    without_cache,
)
from halka.graph.capture import capture, quietly, traceable
from halka.graph.placement import Placement, place_edges
from halka.graph.scaling import scalable_streams
from halka.graph.selection import Selector, matching, selector_strings
from halka.graph.static import Interface, StaticModel, build_static, to_static

__all__ = [
    "Axis",
    "Interface",
    "Placement",
    "Selector",
    "Shapes",
    "StaticModel",
    "accepts",
    "bind",
    "build_static",
    "call",
    "capture",
    "map_tensors",
    "matching",
    "named_outputs",
    "place_edges",
    "probe_shapes",
    "quietly",
    "scalable_streams",
    "selector_strings",
    "signature_of",
    "tensors_of",
    "to_static",
    "traceable",
    "with_tensors",
    "without_cache",
]
