"""What ExecuTorch's XNNPACK delegate supports."""

from halka.numerics import Format
from halka.spec import Option, Target
from halka.spec.target import GROUP, usual_weights

_FP32 = Option("fp32")


def _weights(name: str, role: str, activations: str | None) -> Format:
    plain = Format(name)
    if plain.kind == "int" and plain.bits <= 4 and role == "linear":
        return Format(name, group_size=GROUP, scale_dtype="bf16")
    return usual_weights(name, role, None) if role == "embedding" else plain


def _activations(name: str, activations: str, weights: Format) -> Format:
    granularity = "tensor" if activations == "static" else "token"
    return Format(name, symmetric=Format(name).kind != "int", granularity=granularity)


def _refusal(grid: Format, activations: str, weights: Format) -> str | None:
    problems = {
        "XNNPACK multiplies only symmetric integer weights of up to 8 bits": weights.kind != "int"
        or weights.bits > 8
        or not weights.symmetric,
        f"XNNPACK's groups of weights have up to 4 bits, bf16 scales, and a multiple of {GROUP} "
        "columns": weights.group_size
        and (weights.bits > 4 or weights.scale_dtype != "bf16" or weights.group_size % GROUP),
        "XNNPACK rounds activations only to the nearest int8": (grid.name, grid.rounding, grid.limit)
        != ("int8", "nearest", None),
        "XNNPACK's dynamic activations have a scale for each token": activations == "dynamic"
        and grid.granularity != "token",
    }
    return next((why for why, found in problems.items() if found), None)


TARGET = Target(
    name="executorch",
    kernels="XNNPACK",
    file_name="model.pte",
    best_weights=_weights,
    best_activations=_activations,
    refusal=_refusal,
    advice="'activation_format: int8' and 'weights: int8' or 'int4'",
    float_roles={
        (role, "dynamic"): "convolutions compute in integers only with static activations"
        for role in ("conv", "depthwise")
    },
    options={
        "linear": [
            Option("int8", "dynamic"),
            Option("int4", "dynamic"),
            Option("int4", "dynamic", by_row=True),
            _FP32,
        ],
        "conv": [Option("int8", "static"), _FP32],
        "depthwise": [Option("int8", "static"), _FP32],
        "embedding": [Option(name) for name in ("int8", "int4", "int2", "fp16")],
        "other": [Option("int8"), _FP32],
    },
    last_resorts=("fp32",),
    float_overhead=1.3,  # the timing tables leave out the conversions around a float convolution
    export_warning="The result will not export to ExecuTorch.",
    zeros_notice=(
        "XNNPACK stores and multiplies zeros like any other weight, so they make the file no smaller and no "
        "faster. For that, prune the structure 'channels', 'neurons', 'heads' or 'layers'."
    ),
    static_linears=False,
    narrow_floats=False,
    integer_io=False,
    integer_volumes=False,
    block_types=False,
)
