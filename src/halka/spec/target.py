"""What each runtime supports: its best grid for a format's name, and the grids that it cannot hold."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace

from halka.errors import RecipeError
from halka.numerics import Format
from halka.spec.recipe import PruneStep

# Without VNNI, x86 adds pairs of uint8 × int8 products in 16 bits: 2 × 255 × 64 is the most that fits.
SAFE_INT8_LIMIT = 64
_GROUP = 32


@dataclass(frozen=True)
class Target:
    """A runtime. `role` is what a layer does: linear, conv, depthwise, embedding or other."""

    name: str
    file_name: str  # in an output folder
    default_recipe: str
    # (name, role, activations) -> the best weight grid of that name
    best_weights: Callable[[str, str, str | None], Format]
    # (name, activations, weights) -> the best activation grid of that name
    best_activations: Callable[[str, str, Format], Format]
    # (activation grid, activations, weights) -> why the target cannot hold it, or None
    refusal: Callable[[Format, str, Format], str | None]
    # (role, activations) -> why such a layer computes in float
    float_roles: Mapping[tuple[str, str], str]
    # a layer's width -> the multiple to round it to when it is pruned, which is also its least width
    width_multiple: Callable[[int], int]
    zeros_notice: str
    uniform: bool = False  # whether all blocks of a model must be whole, and of one shape
    skips_zeros: bool = False  # whether zeros save it time, so that a search may choose them
    # Whether it has only XNNPACK's kernels: a linear layer that returns floats rounds its input dynamically,
    # and a layer that computes in float has its weights in fp32.
    xnnpack: bool = False

    def activations_for(self, role: str, asked: str | None) -> str | None:
        return "dynamic" if self.xnnpack and role == "linear" and asked else asked

    def notices(self, cuts: Iterable[PruneStep | None]) -> list[str]:
        """What to say of these steps. Where zeros pay, one that names each layer's share needs no advice."""
        told = any(cut and cut.patterns and not (cut.zeros and self.skips_zeros) for cut in cuts)
        return [self.zeros_notice] * told

    def weight_format(self, given: str | Format, role: str, activations: str | None) -> Format:
        return self.best_weights(given, role, activations) if isinstance(given, str) else given

    def activation_format(self, given: str | Format, activations: str, weights: Format) -> Format:
        if isinstance(given, str):
            return self.best_activations(given, activations, weights)
        if given.granularity == "channel":  # a Format's default, so not a choice
            return replace(given, granularity="tensor" if activations == "static" else "token")
        if activations == "static" and given.granularity != "tensor":
            raise RecipeError(
                f"Static activations have one range for each tensor. For a scale for each "
                f"{given.granularity}, use activations='dynamic'."
            )
        return given


def fits_blocked_kernel(weights: Format) -> bool:
    """Whether ONNX Runtime's MatMulNBits runs these weights."""
    return weights.name == "int4" and weights.group_size in (16, 32, 64, 128, 256)


def gathers_packed(weights: Format, columns: int) -> bool:
    """Whether its GatherBlockQuantized looks up rows of this table. The zero points must fill whole bytes."""
    return fits_blocked_kernel(weights) and columns % (2 * (weights.group_size or 1)) == 0


def _onnx_weights(name: str, role: str, activations: str | None) -> Format:
    plain = Format(name)
    if plain.kind == "float" or plain.bits > 8:
        return plain
    if plain.kind == "codebook":
        return Format(name, group_size=2 * _GROUP, scale_dtype="fp16")
    if plain.bits == 8:
        # Depthwise kernels multiply one channel at a time, so they never add pairs.
        return Format(name, limit=SAFE_INT8_LIMIT) if activations and role != "depthwise" else plain
    if activations == "static" or (activations and plain.bits > 4):
        return plain
    if role in ("conv", "depthwise"):
        return Format(name, symmetric=False)
    return Format(name, symmetric=False, group_size=_GROUP, scale_dtype="fp16")


def _onnx_activations(name: str, activations: str, weights: Format) -> Format:
    plain = Format(name)
    if activations == "static":
        return Format(name, symmetric=plain.kind != "int", granularity="tensor")
    if plain.name == "int8" and fits_blocked_kernel(weights):
        return Format(name, group_size=weights.group_size)
    return Format(name, granularity="token")


def _onnx_refusal(grid: Format, activations: str, weights: Format) -> str | None:
    if grid.rounding != "nearest":
        return f"ONNX rounds activations to nearest, not by '{grid.rounding}'"
    if grid.name in ("fp16", "bf16", "fp32"):
        return None
    if grid.kind != "int":
        return f"ONNX Runtime has no {grid.name} activations"
    if grid.granularity == "group" and grid != _onnx_activations("int8", activations, weights):
        return "ONNX Runtime groups activations only as int8, in the groups of int4 weights"
    if activations == "dynamic" and grid.scale_dtype != "fp32":
        return "ONNX Runtime computes dynamic scales in fp32"
    return None


_ONNX = Target(
    name="onnx",
    file_name="model.onnx",
    default_recipe="int8",
    best_weights=_onnx_weights,
    best_activations=_onnx_activations,
    refusal=_onnx_refusal,
    float_roles={
        (role, "dynamic"): "dynamic convolutions are slower than float ones; static activations are faster"
        for role in ("conv", "depthwise")
    },
    # Its kernels work on 16 or 8 channels at a time. A narrow layer would be left no choice by those.
    width_multiple=lambda width: 16 if width >= 128 else 8 if width >= 32 else 4 if width >= 8 else 1,
    zeros_notice=(
        "Zeros make an ONNX file smaller, but no faster: ONNX Runtime multiplies them like any other weight. "
        "For speed there, prune the structure 'channels', 'neurons', 'heads' or 'layers'. In PyTorch (the "
        "target 'torch'), zeros do save time."
    ),
)

# Its weights are solved on block types (`spec.blocks`), so it has no use for the rules about formats.
_GGUF = replace(
    _ONNX,
    name="gguf",
    file_name="model.gguf",
    default_recipe="q8_0",
    # K-quants need multiples of 256, which is too coarse a step for a narrow layer.
    width_multiple=lambda width: 256 if width >= 2048 and width % 256 == 0 else 32,
    zeros_notice="llama.cpp stores and multiplies zeros like any other weight.",
    uniform=True,
)


def _torch_weights(name: str, role: str, activations: str | None) -> Format:
    """The integer kernels take one scale for each row."""
    plain = Format(name)
    narrow = plain.kind == "int" and plain.bits < 8
    return plain if activations and narrow else _onnx_weights(name, role, activations)


def _torch_activations(name: str, activations: str, weights: Format) -> Format:
    if activations == "static":
        return _onnx_activations(name, activations, weights)
    return Format(name, granularity="token")


_TORCH = replace(
    _ONNX,
    name="torch",
    # transformers would open a model.safetensors, and fill in at random what it cannot match.
    file_name="halka.safetensors",
    # Convolutions compute in integers only with static ranges, with a float fallback where those hurt.
    default_recipe="int8",
    best_weights=_torch_weights,
    best_activations=_torch_activations,
    refusal=lambda grid, activations, weights: None,  # a checkpoint holds any grid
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


def _xnnpack_weights(name: str, role: str, activations: str | None) -> Format:
    plain = Format(name)
    if plain.kind == "int" and plain.bits <= 4 and role == "linear":
        return Format(name, group_size=_GROUP, scale_dtype="bf16")
    return _onnx_weights(name, role, None) if role == "embedding" else plain


def _xnnpack_activations(name: str, activations: str, weights: Format) -> Format:
    granularity = "tensor" if activations == "static" else "token"
    return Format(name, symmetric=Format(name).kind != "int", granularity=granularity)


def _xnnpack_refusal(grid: Format, activations: str, weights: Format) -> str | None:
    problems = {
        "XNNPACK multiplies only symmetric integer weights of up to 8 bits": weights.kind != "int"
        or weights.bits > 8
        or not weights.symmetric,
        f"XNNPACK's groups of weights have up to 4 bits, bf16 scales, and a multiple of {_GROUP} "
        "columns": weights.group_size
        and (weights.bits > 4 or weights.scale_dtype != "bf16" or weights.group_size % _GROUP),
        "XNNPACK rounds activations only to the nearest int8": (grid.name, grid.rounding, grid.limit)
        != ("int8", "nearest", None),
        "XNNPACK's dynamic activations have a scale for each token": activations == "dynamic"
        and grid.granularity != "token",
    }
    return next((why for why, found in problems.items() if found), None)


_EXECUTORCH = replace(
    _ONNX,
    name="executorch",
    file_name="model.pte",
    best_weights=_xnnpack_weights,
    best_activations=_xnnpack_activations,
    refusal=_xnnpack_refusal,
    float_roles={
        (role, "dynamic"): "convolutions compute in integers only with static activations"
        for role in ("conv", "depthwise")
    },
    zeros_notice=(
        "XNNPACK stores and multiplies zeros like any other weight, so they make the file no smaller and no "
        "faster. For that, prune the structure 'channels', 'neurons', 'heads' or 'layers'."
    ),
    xnnpack=True,
)

TARGETS = {target.name: target for target in (_ONNX, _GGUF, _TORCH, _EXECUTORCH)}


def get_target(name: str) -> Target:
    if name not in TARGETS:
        raise RecipeError(f"Unknown target '{name}'. The targets are: {', '.join(TARGETS)}.")
    return TARGETS[name]
