"""What halka's own kernels support. A checkpoint holds any grid."""

from halka.checkpoint import CHECKPOINT
from halka.numerics import Format
from halka.spec import Target
from halka.spec.target import usual_weights


def _weights(name: str, role: str, activations: str | None) -> Format:
    """The integer kernels take one scale for each row."""
    plain = Format(name)
    narrow = plain.kind == "int" and plain.bits < 8
    return plain if activations and narrow else usual_weights(name, role, activations)


TARGET = Target(
    name="torch",
    kernels="PyTorch",
    file_name=CHECKPOINT,
    best_weights=_weights,
    float_roles={
        ("conv", "dynamic"): "convolutions compute in integers only with static activations",
        **{("depthwise", mode): "depthwise convolutions have no kernel" for mode in ("static", "dynamic")},
    },
    zeros_notice=(
        "On halka's kernels, zeros save time as well as bytes: in layers that compute in float, once about "
        "half of the weights are zero; in int8 linear layers, if they come in '1x4' blocks. Grouped "
        "convolutions and recurrent layers get slower."
    ),
    skips_zeros=True,
)
