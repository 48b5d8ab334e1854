"""Naming nodes after the layers that they compute, as `encoder.0.query#17`, for profilers and viewers."""

import ast

import onnx_ir as ir
from torch import nn

from halka.graph.capture import PREFIX
from halka.layers import stores_of, weight_names

MARK = "#"
SCOPES = "pkg.torch.onnx.name_scopes"


def name_nodes(graph: ir.Graph, model: nn.Module) -> None:
    """Nodes outside layers keep their names, as do those that the runtime folds when it opens the file."""
    layers = {path: module for path, module in model.named_modules() if _is_layer(module)}
    constants = set(graph.initializers.values())
    for number, node in enumerate(graph.all_nodes()):
        if all(value is None or value in constants for value in node.inputs):
            constants.update(node.outputs)
        elif (path := _layer_of(node, layers)) is not None:
            node.name = f"{path}{MARK}{number}"


def _is_layer(module: nn.Module) -> bool:
    is_leaf = not module._modules and next(module.parameters(), None) is not None
    return is_leaf or bool(weight_names(module) or stores_of(module))


def _layer_of(node: ir.Node, layers: dict[str, nn.Module]) -> str | None:
    scopes = ast.literal_eval(node.metadata_props.get(SCOPES, "[]"))[:-1]
    paths = [f"{scope}.".removeprefix(PREFIX).rstrip(".") for scope in reversed(scopes) if scope]
    path = next((path for path in paths if path in layers), None)
    # A layer with a BatchNorm folded in has the norm's scope, and one whose parent reads its weight has none.
    if path is None or isinstance(layers[path], nn.modules.batchnorm._BatchNorm):
        weight = node.inputs[1] if node.op_type in ("Conv", "ConvTranspose", "Gemm") else None
        owner = str(weight and weight.name).removeprefix(PREFIX).removesuffix(".weight")
        return owner if owner in layers else path
    return path
