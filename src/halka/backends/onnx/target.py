"""What ONNX Runtime supports."""

from halka.numerics import Format
from halka.spec import Option, Target
from halka.spec.target import usual_activations, usual_options


def fits_blocked_kernel(weights: Format) -> bool:
    """Whether ONNX Runtime's MatMulNBits runs these weights."""
    return weights.name == "int4" and weights.group_size in (16, 32, 64, 128, 256)


def gathers_packed(weights: Format, columns: int) -> bool:
    """Whether its GatherBlockQuantized looks up rows of this table. The zero points must fill whole bytes."""
    return fits_blocked_kernel(weights) and columns % (2 * (weights.group_size or 1)) == 0


def _activations(name: str, activations: str, weights: Format) -> Format:
    if activations == "dynamic" and Format(name).name == "int8" and fits_blocked_kernel(weights):
        return Format(name, group_size=weights.group_size)
    return usual_activations(name, activations, weights)


def _refusal(grid: Format, activations: str, weights: Format) -> str | None:
    if grid.rounding != "nearest":
        return f"ONNX rounds activations to nearest, not by '{grid.rounding}'"
    if grid.name in ("fp16", "bf16", "fp32"):
        return None
    if grid.kind != "int":
        return f"ONNX Runtime has no {grid.name} activations"
    if grid.granularity == "group" and grid != _activations("int8", activations, weights):
        return "ONNX Runtime groups activations only as int8, in the groups of int4 weights"
    if activations == "dynamic" and grid.scale_dtype != "fp32":
        return "ONNX Runtime computes dynamic scales in fp32"
    return None


def _options() -> dict[str, list[Option]]:
    options = usual_options()
    options["conv"].insert(options["conv"].index(Option("int8")), Option("int8", "dynamic"))
    return options


TARGET = Target(
    name="onnx",
    kernels="ONNX Runtime",
    file_name="model.onnx",
    best_activations=_activations,
    refusal=_refusal,
    float_roles={
        (role, "dynamic"): "dynamic convolutions are slower than float ones; static activations are faster"
        for role in ("conv", "depthwise")
    },
    zeros_notice=(
        "Zeros make an ONNX file smaller, but no faster: ONNX Runtime multiplies them like any other weight. "
        "For speed there, prune the structure 'channels', 'neurons', 'heads' or 'layers'. In PyTorch (the "
        "target 'torch'), zeros do save time."
    ),
    options=_options(),
    dynamic_windows=True,
    block_offsets=False,
)
