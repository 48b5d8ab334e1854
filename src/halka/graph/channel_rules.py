"""What each ATen operator does to a channel axis. An operator that is not in `RULES` freezes its inputs."""

from collections.abc import Callable
from typing import Any

from halka.graph.channel_layers import LAYERS
from halka.graph.channel_moves import MOVES
from halka.graph.channel_step import RuleTable, Step
from halka.graph.labels import Layout, shape_of
from halka.graph.rules import operands


def _pointwise(s: Step) -> Layout:
    return s.meet([(source, s.layout(source)) for source in operands(s.node)], range(s.rank))


def _unchanged(s: Step) -> Layout:
    return s.layout(s.x)


def _filled(s: Step) -> Layout:
    return dict.fromkeys(range(s.rank))


def _expand(s: Step) -> Layout:
    return s.spells_out(s.meet([(s.x, s.layout(s.x))], range(s.rank)))


def _spatial(count: int) -> Callable[[Step], Layout]:
    return lambda s: s.without(s.x, range(s.rank - count, s.rank))


def _pad(s: Step) -> Layout:
    return s.without(s.x, {s.rank - 1 - index // 2 for index, size in enumerate(s["pad"]) if size != 0})


def _along(name: str) -> Callable[[Step], Layout]:
    return lambda s: s.without(s.x, s.dims(name))


def _slice(s: Step) -> Layout:
    whole = not s["start"] and s["step"] == 1 and (s["end"] is None or s["end"] == 2**63 - 1)
    return s.without(s.x, [] if whole else [s.dim()])


def _closed_up(layout: Layout, gone: list[int]) -> Layout:
    return {dim - sum(other < dim for other in gone): x for dim, x in layout.items() if dim not in gone}


def _select(s: Step) -> Layout:
    return _closed_up(s.without(s.x, [s.dim()]), [s.dim()])


def _reduce(s: Step) -> Layout:
    layout, dims = s.layout(s.x), s.dims("dim")
    for dim in dims:
        s.mark("mixed", layout.get(dim))
    return (
        {dim: x for dim, x in layout.items() if dim not in dims} if s["keepdim"] else _closed_up(layout, dims)
    )


def _extreme(s: Step) -> Any:
    """max and min: of two tensors, of all values, or along a dimension with the indices beside it."""
    if s["other"] is not None:
        return _pointwise(s)
    layout = _reduce(s)
    return layout if s["dim"] is None else [layout] * 2


def _item(s: Step) -> Layout:
    layouts = s.layouts[s.node.args[0]]  # type: ignore[index]
    return layouts[s.node.args[1]] if isinstance(layouts, list) else {}  # type: ignore[index]


_OTHERS: RuleTable = {
    _pointwise: (
        "add sub rsub mul div pow neg abs exp log log1p sqrt rsqrt square reciprocal erf sin cos sign clamp "
        "clamp_min clamp_max clip maximum minimum where masked_fill addcmul lerp nan_to_num eq ne gt ge "
        "lt le relu relu6 leaky_relu elu selu celu gelu silu mish softplus sigmoid tanh hardtanh hardsigmoid "
        "hardswish threshold log_sigmoid softshrink hardshrink isinf isnan logical_not bitwise_not"
    ),
    _unchanged: "clone contiguous detach alias to _to_copy type_as lift_fresh_copy",
    _filled: "zeros ones full new_zeros new_ones new_full zeros_like ones_like full_like",
    _expand: "expand expand_as",
    **{
        _spatial(count): " ".join(
            f"{name}{count}d"
            for name in (
                *("max_pool", "avg_pool", "adaptive_avg_pool", "upsample_nearest", "_upsample_nearest_exact"),
                *("upsample_linear", "upsample_bilinear", "upsample_bicubic", "upsample_trilinear"),
            )
        )
        for count in (1, 2, 3)
    },
    lambda s: [s.without(s.x, range(2, len(shape_of(s.x))))] * 2: (
        "adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d"
    ),
    _pad: "pad constant_pad_nd",
    _along("dim"): "softmax log_softmax cumsum narrow",
    _along("dims"): "roll flip",
    _slice: "slice",
    _select: "select",
    lambda s: [_select(s)] * len(s.node.meta["shapes"]): "unbind",
    _reduce: "mean sum var std amax amin linalg_vector_norm",
    _extreme: "max min",
    _item: "getitem",
}
RULES = {name: rule for rule, names in (LAYERS | MOVES | _OTHERS).items() for name in names.split()}
