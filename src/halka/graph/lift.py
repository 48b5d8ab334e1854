"""From an exported program to a graph that calls the model's own layers, and folding BatchNorm."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Graph, GraphModule, Node, map_arg

from halka.errors import ModelError
from halka.graph.affine import affine_after
from halka.graph.capture import PREFIX
from halka.graph.hooks import MARK, Mark
from halka.graph.rules import arguments, operands, operator_name, stored_tensor
from halka.layers import CONVS, hooked, replace_modules, weight_names
from halka.layers.attention import as_parameter, linear_from
from halka.layers.surgery import carry_hooks, is_frozen

_CONV_OPERATORS = {"conv1d": nn.Conv1d, "conv2d": nn.Conv2d, "conv3d": nn.Conv3d}
_LAYER_OPERATORS = (*_CONV_OPERATORS, "linear", "embedding")
_NO_EFFECT_IN_EVAL = ("dropout", "feature_dropout")
_NORM_PARTS = ("weight", "bias", "running_mean", "running_var")
_CHECKS = ("_assert_tensor_metadata",)


def unflatten(
    program: ExportedProgram, root: nn.Module, input_names: list[str], marks: Sequence[Mark] = ()
) -> Graph:
    """The program's graph, reading parameters from `root`, which holds the model's modules.

    Each node gets an address that does not depend on the tracer's names: the path of the module that
    ran it, the operator, and a count. The `marks` are taken out of the graph, and told their places.
    """
    if any(spec.kind is not OutputKind.USER_OUTPUT for spec in program.graph_signature.output_specs):
        raise ModelError("its forward changes buffers or inputs")
    specs = {spec.arg.name: spec for spec in program.graph_signature.input_specs}
    graph, counts = Graph(), Counter[str]()
    copies: dict[Node, Node] = {}
    names = iter(input_names)
    first_paths = {module: path for path, module in root.named_modules()}
    for node in program.graph.nodes:
        operator = operator_name(node)
        if operator == MARK:
            mark = marks[node.args[1]]
            mark.addresses, mark.position = [copies[x].meta["address"] for x in node.args[0]], len(copies)
        if operator in (*_CHECKS, MARK):
            continue
        if operator in _NO_EFFECT_IN_EVAL and not node.args[2]:
            copies[node] = copies[node.args[0]]
            continue
        spec = specs[node.name] if node.op == "placeholder" else None
        if spec is None or spec.kind is InputKind.USER_INPUT:
            copy = graph.node_copy(node, copies.__getitem__)
            if node.op == "get_attr":  # the body of a no_grad or autocast block
                root.add_module(node.target, _unmarked(getattr(program.graph_module, node.target)))
        elif spec.kind is InputKind.CONSTANT_TENSOR:
            root.register_buffer(f"_{node.name}", program.constants[spec.target], persistent=False)  # type: ignore[arg-type, index]
            copy = graph.get_attr(f"_{node.name}")
        else:
            owner, _, name = str(spec.target).removeprefix(PREFIX).rpartition(".")
            copy = graph.get_attr(f"{first_paths[root.get_submodule(owner)]}.{name}".lstrip("."))
        stack = [
            f"{path}.".removeprefix(PREFIX).strip(".")
            for path, _ in node.meta.get("nn_module_stack", {}).values()
        ]
        modules = list(dict.fromkeys(["", *stack]))
        if copy.op == "placeholder":
            address = f"input:{next(names)}"
        else:
            place = f"{modules[-1].replace('.', '/')}:{operator}"
            address = f"{place}:{counts[place]}"
            counts[place] += 1
        value = node.meta.get("val")
        copy.meta = {
            "address": address,
            "position": len(copies),
            "stands_for": [],  # the addresses of the nodes that were folded into it
            "tensor": isinstance(value, Tensor),
            "rank": getattr(value, "ndim", 0),
            "shape": _example_shape(value),
            "shapes": [_example_shape(item) for item in value] if isinstance(value, list | tuple) else [],
            "modules": modules,
        }
        copies[node] = copy
    for node in list(graph.nodes):
        if operator_name(node) in ("matmul", "mm"):
            _spell_as_linear(node)
    return graph


def _unmarked(body: nn.Module) -> nn.Module:
    for module in body.modules():
        if isinstance(module, GraphModule):
            for node in [node for node in module.graph.nodes if operator_name(node) == MARK]:
                module.graph.erase_node(node)
            module.recompile()
    return body


def _fold_into(node: Node, successor: Node) -> None:
    """`node` now computes what `successor` did."""
    node.meta["stands_for"] = [*node.meta["stands_for"], successor.meta["address"]]
    successor.replace_all_uses_with(node)
    node.graph.erase_node(successor)


def _spell_as_linear(product: Node) -> None:
    """Rewrite `x @ layer.weight.T`, and a `+ layer.bias` after it, as the linear operator."""
    x, flipped = product.args[0], operands(product)[-1]
    if operator_name(flipped) not in ("t", "numpy_T", "mT") or flipped.meta["rank"] != 2:
        return
    weight = operands(flipped)[0]
    if weight.op != "get_attr" or not str(weight.target).endswith(".weight"):
        return
    product.target, product.args = torch.ops.aten.linear.default, (x, weight)
    if not flipped.users:
        product.graph.erase_node(flipped)
    add = next(iter(product.users), product)
    if len(product.users) == 1 and operator_name(add) == "add" and not add.kwargs:
        bias = operands(add)[-1]
        own = bias.op == "get_attr" and bias.target == str(weight.target).removesuffix("weight") + "bias"
        if own and bias.meta["shape"] == weight.meta["shape"][:1]:
            product.args = (x, weight, bias)
            _fold_into(product, add)


def _example_shape(value: Any) -> tuple[int, ...]:
    sizes = value.shape if isinstance(value, Tensor) else ()
    return tuple(size if isinstance(size, int) else int(size.node.hint or 0) for size in sizes)


def lift_layers(graph: Graph, root: nn.Module, fold: bool, keep_hooks: bool) -> dict[str, str]:
    """Turn convolution, linear and embedding nodes into calls of plain layers at their original paths.

    Each call of a convolution gets a module of its own, since each has its own input grid. Returns the
    paths of those further modules, each with the path that it was copied from. `keep_hooks` says that a
    user's hooks were not traced.
    """
    reads: dict[str, list[Node]] = defaultdict(list)
    for node in graph.find_nodes(op="get_attr"):
        reads[str(node.target).rpartition(".")[0]].extend(node.users)
    copies, folded, plans = {}, set(), []
    replacements: dict[nn.Module, nn.Module] = {}
    for path, users in reads.items():
        calls = sorted(set(users))
        owner = root.get_submodule(path)
        if path and calls and weight_names(owner) and not owner._modules:
            layers = [_layer(node, path, root) for node in calls]
            if all(layer is not None for layer in layers):
                plans += [(path, index, *pair) for index, pair in enumerate(zip(calls, layers, strict=True))]
    for path, index, node, layer in plans:
        assert layer is not None
        name = f"{path}_call{index + 1}" if index else path
        x = node.args[1] if isinstance(layer, nn.Embedding) else node.args[0]
        folded |= _fold_batch_norm(node, layer, root) if fold else set()
        node.op, node.target, node.args, node.kwargs = "call_module", name, (x,), {}
        if index:
            copies[name] = path
            root.set_submodule(name, layer.eval())
        else:
            replacements[root.get_submodule(path)] = layer.eval()
    for node in graph.find_nodes(op="get_attr"):
        if not node.users:
            graph.erase_node(node)
    still_read = {str(node.target).rpartition(".")[0] for node in graph.find_nodes(op="get_attr")}
    for path in folded - still_read:
        if isinstance(root.get_submodule(path), nn.modules.batchnorm._BatchNorm):
            replacements[root.get_submodule(path)] = nn.Identity().eval()
    for old, new in replacements.items() if keep_hooks else ():
        if hooked(old):
            carry_hooks(old, new)
    replace_modules(root, replacements)
    return copies


def _is_stored(value: Any) -> bool:
    return value is None or (isinstance(value, Node) and value.op == "get_attr")


def _layer(node: Node, path: str, root: nn.Module) -> nn.Module | None:
    """A plain layer that computes `node` with the weight of the module at `path`, if there is one."""
    operator = operator_name(node)
    if operator not in _LAYER_OPERATORS:
        return None
    given = arguments(node)
    if given["weight"].target != f"{path}.weight" or not _is_stored(given.get("bias")):
        return None
    weight, bias = map_arg((given["weight"], given.get("bias")), partial(stored_tensor, root))
    if operator == "linear":
        return linear_from(weight, bias)
    layer: nn.Module
    if operator == "embedding":
        layer = nn.Embedding(len(weight), weight.shape[1], device="meta")
    else:
        geometry = {key: given[key] for key in ("stride", "padding", "dilation")}
        if any(isinstance(size, Node) for sizes in geometry.values() for size in sizes):
            return None
        geometry = {key: value[0] if len(value) == 1 else value for key, value in geometry.items()}
        groups = given["groups"]
        layer = _CONV_OPERATORS[operator](
            weight.shape[1] * groups, len(weight), weight.shape[2:], groups=groups, device="meta", **geometry
        )
        layer.register_parameter("bias", None if bias is None else as_parameter(bias))
    layer.weight = weight
    return layer


def batch_norm_after(node: Node, layer: nn.Module) -> Node | None:
    """The BatchNorm with stored statistics that alone reads the output of `layer` at `node`, if any."""
    norm = next(iter(node.users), None)
    channels_second = isinstance(layer, CONVS) or (isinstance(layer, nn.Linear) and node.meta["rank"] == 2)
    if norm is None or len(node.users) > 1 or operator_name(norm) != "batch_norm" or not channels_second:
        return None
    given = arguments(norm)
    return None if given["training"] or not all(_is_stored(given[key]) for key in _NORM_PARTS) else norm


def norm_path(norm: Node) -> str:
    """Of the module that holds a BatchNorm's statistics."""
    return str(arguments(norm)["running_mean"].target).rpartition(".")[0]


def batch_norm_factors(norm: Node, value_of: Callable[[Node], Any]) -> tuple[Tensor, Tensor]:
    """The gain and the offset, both [channels], of a BatchNorm with stored statistics."""
    given = arguments(norm)
    gamma, beta, mean, variance = map_arg([given[key] for key in _NORM_PARTS], value_of)
    gain = (variance.float() + given["eps"]).rsqrt() * (1 if gamma is None else gamma)
    return gain, (0 if beta is None else beta) - mean.float() * gain


def _fold_batch_norm(node: Node, layer: Any, root: nn.Module) -> set[str]:
    """Fold the BatchNorm after `node` into `layer`. Returns the path of what was folded."""
    if (norm := batch_norm_after(node, layer)) is None:
        return set()
    path = norm_path(norm)
    with torch.no_grad():
        _rescale(layer, *batch_norm_factors(norm, partial(stored_tensor, root)))
    _fold_into(node, norm)
    return {path}


def fold_affine(
    graph: Graph, root: nn.Module, marks: Sequence[Mark], only: Collection[str] | None
) -> list[str]:
    """Fold the constant arithmetic after each lifted convolution, or `only` those. Returns their paths."""
    marked, folded = {address for mark in marks for address in mark.addresses}, []
    for node in graph.find_nodes(op="call_module"):
        conv = root.get_submodule(path := str(node.target))
        if not isinstance(conv, CONVS) or (only is not None and path not in only):
            continue
        with torch.no_grad():
            affine = affine_after(node, conv, root)
            if affine is None or any(each.meta["address"] in marked for each in affine.constants):
                continue
            _rescale(conv, affine.gain, affine.offset)
        for step in affine.steps:
            _fold_into(node, step)
        for each in reversed(affine.constants):
            if not each.users:
                graph.erase_node(each)
        folded.append(path)
    return folded


def _rescale(layer: Any, gain: Tensor, offset: Tensor) -> None:
    """Make a layer give its outputs × gain + offset."""
    dtype, trains = layer.weight.dtype, not is_frozen(layer)
    weight = layer.weight * gain.view(-1, *[1] * (layer.weight.ndim - 1))
    bias = offset if layer.bias is None else layer.bias * gain + offset
    layer.weight, layer.bias = nn.Parameter(weight.to(dtype), trains), nn.Parameter(bias.to(dtype), trains)
