"""Exporting a language model with a KV cache, to generate text with."""

from pathlib import Path

from torch import nn

from halka.backends.backend import ExportInfo
from halka.backends.onnx.decoder_graph import build_decoder
from halka.backends.onnx.export import exportable_copy, write
from halka.backends.onnx.support import slow_paths, widens_to_blocked
from halka.backends.onnx.verify import operators_after_optimization, verify_decoding
from halka.decoders import Decoder
from halka.files import staged_file
from halka.layers import ActivationQuantizer, CompressedLinear, name_some
from halka.numerics import Format


def export_with_cache(model: nn.Module, path: Path) -> ExportInfo:
    """Write a model that `Decoder` accepts. The file stands only if it decodes as the model does."""
    Decoder(model)  # refuses other architectures before anything is copied
    model = exportable_copy(model)
    decoder = Decoder(model)
    if (rotary := decoder.rotary) is not None:  # the model's own may have been rounded by `.half()`
        model.get_submodule("base_model").rotary_emb = rotary
    added = _round_inputs(model)
    with staged_file(path) as scratch:
        write(build_decoder(decoder), scratch)
        error = verify_decoding(scratch, decoder, added)
        operators = operators_after_optimization(scratch)
        files = [path.with_name(file.name) for file in sorted(scratch.parent.iterdir())]
    return ExportInfo(files, error, [*_expanded(model), *slow_paths(model)], operators)


def _round_inputs(model: nn.Module) -> list[ActivationQuantizer]:
    """Let MatMulNBits round its inputs to int8 in the weights' groups, as llama.cpp does.

    Without that it generates more slowly than float. Returns the quantizers that stand for the rounding.
    """
    added = []
    for layer in _weight_only(model).values():
        if widens_to_blocked(layer.store.format):
            layer.input_quantizer = ActivationQuantizer(
                Format("int8", group_size=layer.store.format.group_size)
            )
            added.append(layer.input_quantizer)
    return added


def _expanded(model: nn.Module) -> list[str]:
    names = list(_weight_only(model))
    why = (
        "packed in the file, but ONNX Runtime expands these weights to fp32 on opening, so they are no "
        "faster than float. Integers in groups, such as int4 or q4_0, stay packed."
    )
    return [f"{name_some(names)}: {why}"] if names else []


def _weight_only(model: nn.Module) -> dict[str, CompressedLinear]:
    layers = {name: x for name, x in model.named_modules() if isinstance(x, CompressedLinear)}
    return {name: layer for name, layer in layers.items() if layer.input_quantizer is None}
