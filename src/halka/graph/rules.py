"""What each ATen operator can do with integer tensors. One without a rule computes in float."""

from enum import Enum, auto
from operator import attrgetter
from typing import Any

from torch import nn
from torch.fx import Node


class Rule(Enum):
    MOVES = auto()  # only moves or picks values, so its output is on its input's grid
    CLAMPS = auto()  # folds into the grid of the integer operator before it
    COMPUTES = auto()  # has an integer kernel, given integer inputs and a grid for its output


_NAMES = {
    Rule.MOVES: (
        "max_pool1d max_pool2d max_pool3d view reshape flatten unflatten permute transpose squeeze unsqueeze "
        "contiguous clone slice upsample_nearest1d upsample_nearest2d upsample_nearest3d"
    ),
    Rule.CLAMPS: "relu relu6 hardtanh",
    Rule.COMPUTES: "add mul cat concat avg_pool1d avg_pool2d sigmoid leaky_relu",
}
_HOMOGENEOUS = {
    *("relu", "leaky_relu", "contiguous", "clone"),
    *(f"{name}{rank}d" for name in ("max_pool", "avg_pool", "upsample_nearest") for rank in (1, 2, 3)),
}
_RULES = {name: rule for rule, names in _NAMES.items() for name in names.split()}


def operator_name(node: Node) -> str:
    """ "add" for aten.add.Tensor and aten.add_.Tensor alike; "" for what is no ATen operator."""
    packet = getattr(node.target, "overloadpacket", None)
    return packet.__name__.rstrip("_") if packet is not None else ""


def arguments(node: Node) -> dict[str, Any]:
    """An ATen operator's arguments by name, defaults included."""
    schema = node.target._schema.arguments  # type: ignore[union-attr]
    defaults = {argument.name: argument.default_value for argument in schema}
    return defaults | dict(zip(defaults, node.args, strict=False)) | dict(node.kwargs)


def operands(node: Node) -> list[Node]:
    """The tensors that an operator reads."""
    return [source for source in node.all_input_nodes if source.meta.get("tensor")]


def stored_tensor(root: nn.Module, node: Node) -> Any:
    """The parameter or buffer that a `get_attr` node reads."""
    return attrgetter(str(node.target))(root)


def rule_of(node: Node) -> Rule | None:
    name = operator_name(node)
    if name in ("add", "mul"):
        two_tensors = all(isinstance(arg, Node) and arg.meta.get("tensor") for arg in node.args[:2])
        if not two_tensors or node.kwargs.get("alpha", 1) != 1:
            return None
    return _RULES.get(name)


def commutes_with_gain(node: Node) -> bool:
    """Whether scaling a channel of the operator's inputs, by a positive gain, scales its output alike."""
    name = operator_name(node)
    return name in _HOMOGENEOUS or (name == "add" and rule_of(node) is not None)
