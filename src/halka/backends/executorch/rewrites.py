"""Rewrites of the edge graph that keep its answers, and let the delegate take more of it in one piece."""

import re
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.passes.infra.pass_base import PassResult

from halka.backends.executorch import library

_QUANTIZE = "quantized_decomposed.quantize_per_tensor.default"
_DEQUANTIZE = "quantized_decomposed.dequantize_per_tensor.default"
_VIEW, _CONV = "aten.view_copy.default", "aten.convolution.default"
_MOVES = (
    *(f"aten.{name}.default" for name in ("cat", "permute_copy", "unsqueeze_copy", "max_pool2d")),
    _VIEW,
)
_UNFOLDED = re.compile(r"quantize|aten\.(embedding|index|expand|repeat|full|arange)")
_COPIES = ("aten.alias_copy.default", "aten.expand_copy.default", "aten.clone.default", _VIEW)


def name_of(node: Node) -> str:
    return getattr(node.target, "__name__", "") if node.op == "call_function" else ""


def passes() -> list[Any]:
    base = library.module("exir.pass_base")

    class Fold(base.ExportedProgramPassBase):  # type: ignore[name-defined]
        def call(self, program: ExportedProgram) -> Any:
            return base.ExportedProgramPassResult(_fold_constants(program), True)

    return [Fold(), _rewrite]


def _fold_constants(program: ExportedProgram) -> ExportedProgram:
    """Compute now what depends on no input, unless that would decode weights or make the file larger."""
    kept = {node.target for node in program.graph.nodes if _UNFOLDED.search(name_of(node))}
    program = library.module("exir.passes.constant_prop_pass").constant_prop_pass(program, kept)
    for name, value in program.constants.items():
        if isinstance(value, torch.Tensor) and name.startswith("_prop"):  # it may be a view
            program.constants[name] = value.detach().clone(memory_format=torch.contiguous_format)
    return program


def _rewrite(module: GraphModule) -> PassResult:
    for step in (
        _drop_copy,
        _keep_pooled_dims,
        _round_once,
        _round_before_moving,
        _own_dequantize,
        _shield_float_conv1d,
        _free_one_size,
        _check_input,
    ):
        for node in list(module.graph.nodes):
            step(node)
        module.graph.eliminate_dead_code()
    module.recompile()
    return PassResult(module, True)


def _source(node: Node) -> Node:
    return node.all_input_nodes[0]


def _sizes(node: Node) -> list[str]:
    return [str(size) for size in node.meta["val"].shape]


def _drop_copy(node: Node) -> None:
    if name_of(node) == _VIEW and name_of(_source(node)) == _VIEW:
        node.update_arg(0, _source(_source(node)))
    if name_of(node) in _COPIES and _sizes(node) == _sizes(_source(node)):
        node.replace_all_uses_with(_source(node), lambda user: user.op != "output")


def _keep_pooled_dims(node: Node) -> None:
    """The delegate takes a mean over an image only with keepdim."""
    if name_of(node) != "aten.mean.dim" or _source(node).meta["val"].ndim != 4 or node.meta["val"].ndim != 2:
        return
    if sorted(dim % 4 for dim in node.args[1]) == [2, 3]:  # type: ignore[union-attr, operator]
        with node.graph.inserting_before(node):
            kept = node.graph.call_function(node.target, (*node.args[:2], True), node.kwargs)  # type: ignore[arg-type]
        kept.meta = node.meta | {"val": node.meta["val"][..., None, None]}
        if (channels := _sizes(node)[1]).isdigit():
            node.target, node.args, node.kwargs = _operator("view_copy"), (kept, [-1, int(channels)]), {}


def _operator(name: str) -> Any:
    return getattr(library.module("exir.dialects._ops").ops.edge.aten, name).default


def _round_once(node: Node) -> None:
    """A convolution rounds its input to the grid that it already arrives on."""
    if name_of(node) == _QUANTIZE and _is_on_grid(_source(node), node):
        node.replace_all_uses_with(_source(_source(node)))


def _is_on_grid(value: Node, quantize: Node) -> bool:
    return name_of(value) == _DEQUANTIZE and value.args[1:] == quantize.args[1:]


def _round_before_moving(node: Node) -> None:
    """In integers, these operators only copy bytes. So their inputs must be on their output's grid."""
    quantize = next(iter(node.users), node)
    if name_of(node) not in _MOVES or len(node.users) > 1 or name_of(quantize) != _QUANTIZE:
        return
    graph, grid = node.graph, quantize.args[1:]
    for value in node.all_input_nodes:
        if name_of(value) == _DEQUANTIZE and not _is_on_grid(value, quantize):
            with graph.inserting_before(node):
                codes, rounded = graph.node_copy(_source(value)), graph.node_copy(value)
            codes.target, codes.args, codes.kwargs = quantize.target, (value, *grid), {}
            rounded.args = (codes, *grid)
            node.replace_input_with(value, rounded)


def _own_dequantize(node: Node) -> None:
    """An integer operator absorbs the nodes that dequantize its inputs, so it cannot share them."""
    for user in list(node.users)[1:] if name_of(node) == _DEQUANTIZE else ():
        with node.graph.inserting_before(user):
            user.replace_input_with(node, node.graph.node_copy(node))


def _shield_float_conv1d(node: Node) -> None:
    """Next to a quantizer, the delegate would take it for an integer one. A maximum has no integer form."""
    if (
        name_of(node) != _CONV
        or node.meta["val"].ndim != 3
        or "dequantize" in name_of(node.all_input_nodes[1])
    ):
        return
    edges = [(_source(node), node), *((node, user) for user in node.users)]
    for value, user in edges:
        if name_of(value) == _DEQUANTIZE or name_of(user) == _QUANTIZE:
            with node.graph.inserting_before(user):
                same = node.graph.call_function(_operator("maximum"), (value, value))
            same.meta = dict(value.meta)
            user.replace_input_with(value, same)


def _free_one_size(node: Node) -> None:
    """The delegate reshapes only to sizes that are numbers, of which one may be -1."""
    if name_of(node) == _VIEW:
        sizes = [int(size) if size.isdigit() else -1 for size in _sizes(node)]
        if sizes.count(-1) <= 1 and 0 not in sizes and node.meta["val"].dtype == torch.float32:
            node.update_arg(1, sizes)


def _check_input(node: Node) -> None:
    """Of an input with a free size, the runtime checks only that it fits: two rows pass for a longer one.

    A view to the promised sizes fails instead. It copies nothing.
    """
    shape = node.meta["val"].shape if node.op == "placeholder" else ()
    if not node.users or len({type(size) is int for size in shape}) < 2:
        return
    graph, users = node.graph, list(node.users)
    with graph.inserting_before(next(each for each in graph.nodes if each.op != "placeholder")):
        sizes: list[Any] = list(shape)
        for dim in (dim for dim, size in enumerate(shape) if type(size) is not int):
            sizes[dim] = graph.call_function(torch.ops.aten.sym_size.int, (node, dim))
            sizes[dim].meta = {"val": shape[dim]}
        checked = graph.call_function(_operator("view_copy"), (node, sizes))
    checked.meta = {"val": node.meta["val"].clone()}
    node.replace_all_uses_with(checked, users.__contains__)
