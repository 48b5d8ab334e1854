"""Which of ONNX Runtime's kernels a compressed layer can use."""

from torch import nn

from halka.backends.onnx.target import fits_blocked_kernel
from halka.errors import ExportError
from halka.layers import (
    ActivationQuantizer,
    CompressedConv,
    CompressedLayer,
    CompressedLinear,
    by_reason,
    name_some,
    rounds_windows,
    stores_of,
)
from halka.numerics import Format
from halka.spec.target import SAFE_INT8_LIMIT, Target


def _fits_a_byte(grid: Format) -> bool:
    return grid.kind == "int" and grid.bits <= 8 and grid.group_size is None


def _has_integer_operands(layer: CompressedLayer) -> bool:
    quantizer = layer.input_quantizer
    return quantizer is not None and _fits_a_byte(quantizer.format) and _fits_a_byte(layer.store.format)


def is_integer_conv(layer: CompressedConv) -> bool:
    """In QDQ form."""
    return _has_integer_operands(layer) and layer.store.format.symmetric and not rounds_windows(layer)


def widens_to_blocked(grid: Format) -> bool:
    """Whether MatMulNBits runs these weights exactly, once their codes are 4 or 8 bits wide."""
    return (
        grid.kind == "int"
        and grid.bits <= 8
        and fits_blocked_kernel(Format("int4", group_size=grid.group_size))
    )


def linear_kernel(layer: CompressedLayer) -> str:
    """ "integer", "blocked" (weights in groups, kept packed), or "float"."""
    quantizer = layer.input_quantizer
    if quantizer is not None and _has_integer_operands(layer):
        # The kernel takes one zero point for all rows.
        return (
            "float"
            if quantizer.format.granularity == "token" and not quantizer.format.symmetric
            else "integer"
        )
    # At 8 bits the kernel is 40 times slower than float, unless it may round its input.
    if quantizer is not None and quantizer.format.group_size and widens_to_blocked(layer.store.format):
        return "blocked"
    return "blocked" if fits_blocked_kernel(layer.store.format) else "float"


def may_saturate(layer: CompressedLayer) -> bool:
    """Whether the fast uint8 × int8 kernel could overflow on these weights, on x86 without VNNI."""
    depthwise = (
        isinstance(layer, CompressedConv) and 1 != layer.groups == layer.in_channels == layer.out_channels
    )
    return not depthwise and int(layer.store.matrix.codes().abs().max()) > SAFE_INT8_LIMIT


def check_model(model: nn.Module, target: Target) -> None:
    """Refuse the activation grids that the runtime cannot hold."""
    for name, module in model.named_modules():
        for child in module.children():
            if isinstance(child, ActivationQuantizer):
                weights = module.store.format if isinstance(module, CompressedLayer) else Format()
                if why := target.refusal(child.format, child.mode, weights):
                    raise ExportError(
                        f"Cannot export '{name}': {why}. This would work: "
                        f"halka.quantize(model, data, activations='{child.mode}', activation_format='int8')."
                    )


def slow_paths(model: nn.Module) -> list[str]:
    """Notes on the layers that the file stores as asked, but that will not be as small or fast as hoped."""
    found = by_reason((name, _slow_path(layer)) for name, layer in model.named_modules() if stores_of(layer))
    return [f"{name_some(names)}: {why}." for why, names in found.items()]


def round_inputs(model: nn.Module) -> list[str]:
    """Let MatMulNBits round its inputs to int8 in the weights' groups, as llama.cpp does.

    Without that it generates more slowly than float. Returns a note on the layers that have no such kernel.
    """
    expanded = []
    for name, layer in list(model.named_modules()):
        if isinstance(layer, CompressedLinear) and layer.input_quantizer is None:
            if widens_to_blocked(grid := layer.store.format):
                layer.input_quantizer = ActivationQuantizer(Format("int8", group_size=grid.group_size))
            else:
                expanded.append(name)
    why = (
        "packed in the file, but ONNX Runtime expands these weights to fp32 on opening, so they are no "
        "faster than float. Integers in groups, such as int4 or q4_0, stay packed."
    )
    return [f"{name_some(expanded)}: {why}"] if expanded else []


def _slow_path(layer: nn.Module) -> str | None:
    grid = next(iter(stores_of(layer).values())).format
    if grid.kind == "float" and grid.bits > 8 and grid.name not in ("fp16", "bf16", "fp32"):
        return f"ONNX has no {grid.name}, so the file holds these values in the next wider type"
    if not isinstance(layer, CompressedLinear | CompressedConv) or layer.input_quantizer is None:
        return None
    kernel = linear_kernel(layer) if isinstance(layer, CompressedLinear) or rounds_windows(layer) else None
    if kernel == "blocked" and layer.input_quantizer.format.group_size:
        return None
    if not (kernel == "integer" or (isinstance(layer, CompressedConv) and is_integer_conv(layer))):
        return "ONNX Runtime has no integer kernel for this pair of formats, so it is slower than float"
    if not grid.symmetric or may_saturate(layer):
        return (
            f"weights beyond ±{SAFE_INT8_LIMIT} need ONNX Runtime's slower unsigned kernel; "
            "weights='int8' gets the fast one"
        )
    return None
