"""What OpenVINO supports."""

import math

from halka.layers import CompressedLayer
from halka.numerics import Format
from halka.spec import Option, Target
from halka.spec.target import GROUP, usual_activations


def packs(weights: Format, columns: int) -> bool:
    """Whether it has a type for these codes, and kernels that read them as they lie."""
    return weights.kind == "int" and weights.bits <= 8 and columns % (weights.group_size or 1) == 0


def looks_up_packed(weights: Format, columns: int) -> bool:
    """Whether an embedding's codes take no more bits than they have."""
    in_a_byte = 8 // math.gcd(weights.bits, 8)
    return packs(weights, columns) and weights.bits < 8 and columns % in_a_byte == 0


def rounds_in_kernel(layer: CompressedLayer) -> bool:
    """Whether its input is left to the runtime's own dynamic quantization, which is in groups."""
    return layer.input_quantizer is not None and layer.input_quantizer.format.group_size is not None


def _activations(name: str, activations: str, weights: Format) -> Format:
    if activations == "dynamic" and Format(name).name == "int8" and weights.group_size == GROUP:
        return Format(name, group_size=GROUP)
    return usual_activations(name, activations, weights)


def _refusal(grid: Format, activations: str, weights: Format) -> str | None:
    if grid != _activations("int8", activations, weights):
        return "OpenVINO takes activations only on the grid that the name 'int8' gives them"
    if weights.kind != "int" or weights.bits > 8:
        return "OpenVINO multiplies integer activations only by integer weights of up to 8 bits"
    return None


_STATIC = [Option("int8", "static"), Option("int4", "static")]
_STORED = [Option("int8"), Option("int4"), Option("fp16")]

TARGET = Target(
    name="openvino",
    kernels="OpenVINO",
    file_name="openvino_model.xml",
    best_activations=_activations,
    refusal=_refusal,
    advice="'activation_format: int8' and 'weights: int8' or 'int4'",
    float_roles={
        (role, "dynamic"): "convolutions compute in integers only with static activations"
        for role in ("conv", "depthwise")
    },
    options={
        "linear": [*_STATIC, Option("int8", "dynamic"), Option("int8"), Option("fp16")],
        "conv": [*_STATIC, Option("int8"), Option("fp16")],
        "depthwise": [_STATIC[0], Option("int8"), Option("fp16")],
        "embedding": [*_STORED, Option("int6"), Option("int3"), Option("int2")],
        "other": _STORED,
    },
    zeros_notice=(
        "OpenVINO stores and multiplies zeros like any other weight, so they make the file no smaller and no "
        "faster. For that, prune the structure 'channels', 'neurons', 'heads' or 'layers'."
    ),
    integer_io=False,
    block_types=False,
)
