"""Which of a model's compressed layers XNNPACK runs in integers, and what a file cannot hold."""

from torch import nn

from halka.backends.executorch.target import TARGET
from halka.errors import ExportError
from halka.graph import StaticModel
from halka.layers import (
    BlockStore,
    CompressedConv,
    CompressedEmbedding,
    CompressedLayer,
    CompressedLinear,
    by_reason,
    manifest_of,
    name_some,
    stores_of,
)


def is_integer(layer: nn.Module) -> bool:
    """XNNPACK has no convolution in three dimensions."""
    return (
        isinstance(layer, CompressedLayer)
        and layer.input_quantizer is not None
        and len(layer.store.shape) < 5
    )


def is_packed_table(layer: nn.Module) -> bool:
    grid = layer.store.format if isinstance(layer, CompressedEmbedding) else None
    return grid is not None and grid.kind == "int" and grid.bits <= 8


def stored_bits(bits: int, role: str) -> int:
    """The width that integer codes have in the file."""
    widths = {"embedding": (2, 4, 8), "linear": (4, 8)}.get(role, (8,))
    return next(width for width in widths if width >= bits)


def check_model(model: nn.Module) -> None:
    """Refuse what the file could hold only by rounding it again, or only as a float model."""
    if isinstance(model, StaticModel) and model.io_dtype:
        raise ExportError("8-bit inputs and outputs (io) are for ONNX files. Quantize the model without io.")
    layers = {name: module for name, module in model.named_modules() if stores_of(module)}
    widened = []
    for name, layer in layers.items():
        store, quantizer = next(iter(stores_of(layer).values())), getattr(layer, "input_quantizer", None)
        why = quantizer and TARGET.refusal(quantizer.format, quantizer.mode, store.format)
        if quantizer and store.format.group_size and not isinstance(layer, CompressedLinear):
            why = "XNNPACK has groups of weights only in linear layers"
        if why or isinstance(store, BlockStore):
            raise _refusal(model, [name], why or "XNNPACK has none of GGUF's block types", store.format.bits)
        asked = store.format.bits < 32 and name not in manifest_of(model).left_in_float
        widened += [name] * (asked and isinstance(layer, CompressedLayer) and not quantizer)
    widened = [name for name in widened if not isinstance(layers[name], CompressedEmbedding)]
    if widened and not any(map(is_integer, layers.values())):
        why = (
            "XNNPACK keeps weights narrow only where it computes in integers, so the file would be no smaller"
        )
        raise _refusal(model, widened, why, stores_of(layers[widened[0]])["weight"].format.bits)


def _refusal(model: nn.Module, names: list[str], why: str, bits: int) -> ExportError:
    mode = "static" if any(isinstance(module, CompressedConv) for module in model.modules()) else "dynamic"
    return ExportError(
        f"Cannot export {name_some(names)}: {why}. This would work: halka.quantize(model, data, "
        f'weights="int{4 if bits <= 4 else 8}", activations="{mode}", target="executorch").'
    )


def compromises(model: nn.Module) -> list[str]:
    """Notes on the layers that will be larger or slower in the file than hoped, or round in another way."""
    found, first_users = [], dict[nn.Module, nn.Module]()
    for name, layer in model.named_modules():
        for store in stores_of(layer).values():
            found.append((name, _compromise(layer)))
            if is_packed_table(first_users.setdefault(store, layer)) != is_packed_table(layer):
                found.append((name, "its weight is tied, but XNNPACK needs a copy of its own"))
    return [f"{name_some(names)}: {why}." for why, names in by_reason(found).items()]


def _compromise(layer: nn.Module) -> str | None:
    grid = next(iter(stores_of(layer).values())).format
    if isinstance(layer, CompressedEmbedding) and not grid.scaled:
        return None
    if not (is_integer(layer) or is_packed_table(layer)):
        return None if grid.bits == 32 else "computes in float, so the file holds these weights in fp32"
    role = (
        "linear" if isinstance(layer, CompressedLinear) else "embedding" if is_packed_table(layer) else "conv"
    )
    if (width := stored_bits(grid.bits, role)) > grid.bits:
        return f"the file holds these {grid.bits}-bit weights in {width} bits"
    quantizer = layer.input_quantizer if isinstance(layer, CompressedLinear) else None
    if quantizer is not None and quantizer.mode == "static":
        return (
            "XNNPACK rounds a linear layer's input for each token, here after its static range, which is "
            'slower. With target="executorch", quantizing leaves that range out'
        )
    return None
