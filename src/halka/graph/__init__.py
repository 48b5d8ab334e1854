"""How a model is called, its captured graph, and the operator rules that read that graph."""

from halka.graph.axes import Axis, Shapes, accepts, probe_shapes, resize, size_of
from halka.graph.calls import (
    bind,
    call,
    map_tensors,
    named_outputs,
    same_outputs,
    signature_of,
    tensors_of,
    with_tensors,
    without_cache,
)
from halka.graph.capture import quietly, size_limits, traceable
from halka.graph.channels import ChannelGroup, ChannelMap, map_channels
from halka.graph.placement import Placement, place_edges
from halka.graph.residuals import Bypass, find_bypasses
from halka.graph.scaling import scalable_streams
from halka.graph.selection import Selector, is_numbered, matching, selector_strings
from halka.graph.static import Interface, StaticModel, to_static

__all__ = [
    "Axis",
    "Bypass",
    "ChannelGroup",
    "ChannelMap",
    "Interface",
    "Placement",
    "Selector",
    "Shapes",
    "StaticModel",
    "accepts",
    "bind",
    "call",
    "find_bypasses",
    "is_numbered",
    "map_channels",
    "map_tensors",
    "matching",
    "named_outputs",
    "place_edges",
    "probe_shapes",
    "quietly",
    "resize",
    "same_outputs",
    "scalable_streams",
    "selector_strings",
    "signature_of",
    "size_limits",
    "size_of",
    "tensors_of",
    "to_static",
    "traceable",
    "with_tensors",
    "without_cache",
]
