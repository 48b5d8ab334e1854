"""The schemes of compressed-tensors that vLLM has kernels for."""

from dataclasses import replace
from typing import Any

from halka.numerics import Format
from halka.spec import Target

_GROUPS = 32, 64, 128  # that the Marlin kernels take, beside whole rows
_BY_ROW: dict[str, Any] = {"group_size": None, "granularity": "channel", "scale_dtype": "bf16"}


def _best_weights(name: str, role: str, activations: str | None) -> Format:
    plain = Format(name)
    if not plain.scaled:
        return plain
    return Format(name, group_size=_GROUPS[0] if plain.bits < 8 else None, scale_dtype="bf16")


def _holds(weights: Format, inputs: Format | None) -> bool:
    """W4A16, W8A16, W8A8 and FP8, symmetric and with a scale for each token; and layers in float."""
    if not weights.scaled:
        return inputs is None and weights.bits == 16
    if weights.granularity == "tensor" or replace(weights, **_BY_ROW) != Format(weights.name, **_BY_ROW):
        return False
    if inputs is None:
        return weights.name in ("int4", "int8") and weights.group_size in (None, *_GROUPS)
    by_row = weights.name in ("int8", "fp8_e4m3") and weights.granularity == "channel"
    return by_row and inputs == Format(weights.name, granularity="token")


TARGET = Target(
    name="compressed-tensors",
    kernels="vLLM",
    file_name="model.safetensors",
    zeros_notice="vLLM stores and multiplies zeros like any other weight.",
    best_weights=_best_weights,
    schemes=_holds,
    advice="the recipe int4-weights (W4A16), int8-weights (W8A16), int8 (W8A8) or fp8",
    width_multiple=lambda width: 128 if width >= 1024 else 32,
    last_resorts=("int8",),
    uniform=True,
    static_linears=False,
    integer_io=False,
    block_types=False,
    blockwise=True,
    float_tables="vLLM keeps the embedding and the head in float",
    float_values="bfloat16",
)
