"""A solved model as the tensors and the settings of compressed-tensors."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from halka.backends.compressed_tensors.target import TARGET
from halka.decoders import Decoder
from halka.errors import ExportError, require
from halka.layers import BlockStore, manifest_of, stores_of
from halka.layers.experts import Experts
from halka.models import hf
from halka.numerics import Format

EXTRA = "compressed-tensors"
# The layers that vLLM runs as one, so that they need one scheme.
_FUSED = re.compile(r"\b(?:(q|k|v)_proj|(gate|up)_proj)$")


def scheme_of(layer: nn.Module) -> tuple[Format, Format | None] | None:
    """The formats of its weights and inputs; None if it is in float."""
    if (store := stores_of(layer).get("weight")) is None:
        return None
    weights = replace(store.format, scale_dtype="bf16")
    if isinstance(store, BlockStore):
        weights = replace(weights, symmetric=True)
    quantizer = getattr(layer, "input_quantizer", None)
    return weights, quantizer and quantizer.format


def tensors_of(decoder: Decoder, keys: dict[str, str], dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    """`keys` has transformers' key for a path, where that is another."""
    for name in decoder.shapes:
        path, key = name.removesuffix(".weight"), keys.get(name, name)
        if path in decoder.matrix_of and (scheme := scheme_of(layer := decoder.layer(path))):
            parts = _packed(layer, *scheme, dtype)
            yield from ((key.removesuffix("weight") + part, x) for part, x in parts.items())
        else:
            yield key, decoder.read(name).to("cpu", dtype)
    saved = decoder.outline.state_dict(keep_vars=True)
    yield from (
        (keys.get(name, name), x.cpu()) for name, x in decoder.outline.named_buffers() if name in saved
    )


def settings_of(decoder: Decoder, dtype: torch.dtype) -> dict[str, Any]:
    """The model's config.json."""
    library, groups = require("compressed_tensors.quantization", EXTRA), defaultdict(list)
    for name, [layer, *_] in decoder.layers.items():
        if scheme := scheme_of(decoder.layer(layer)):
            groups[scheme].append(name)
    if not groups:
        raise ExportError(f"No layer of this model is quantized. Use {TARGET.advice}.")
    usual = max(groups, key=lambda scheme: len(groups[scheme]))
    schemes = [_scheme(*usual, ["Linear"])]
    schemes += [
        _scheme(*scheme, list(map(_pattern, names))) for scheme, names in groups.items() if scheme != usual
    ]
    formats = {each.format for each in schemes}
    config = library.QuantizationConfig(
        config_groups={f"group_{number}": scheme for number, scheme in enumerate(schemes)},
        format=formats.pop() if len(formats) == 1 else "mixed-precision",
        quantization_status="compressed",
        ignore=_in_float(decoder),
    )
    settings = hf.plain_config(decoder.config)
    if manifest_of(decoder.model).edits and len(decoder.matrix_of) == len(
        decoder.matrices
    ):  # a dense MLP may have been pruned
        *_, last = (shape for name, shape in decoder.matrices.items() if name.startswith(decoder.in_block(0)))
        settings["intermediate_size"] = last[1]
    return settings | {
        "architectures": [type(decoder.model).__name__],
        "dtype": str(dtype).removeprefix("torch."),
        "use_cache": True,
        "tie_word_embeddings": decoder.head == decoder.embedding,
        "quantization_config": config.model_dump(mode="json"),
    }


def fused_with(matrix: str) -> str:
    """A name that the matrices share which must have one scheme. All of a block's experts must."""
    if ".*." in matrix:
        return matrix.partition(".*.")[0]
    return _FUSED.sub(lambda found: "qkv_proj" if found[1] else "gate_up_proj", matrix)


def _packed(
    layer: nn.Module, weights: Format, inputs: Format | None, dtype: torch.dtype
) -> dict[str, Tensor]:
    """The solver's own codes and scales."""
    matrix = stores_of(layer)["weight"].matrix
    assert matrix.grid.scale is not None
    scale = matrix.grid.scale.to("cpu", dtype)
    if weights.kind == "float":
        return {
            "weight": matrix.codes().to("cpu", torch.uint8).view(torch.float8_e4m3fn),
            "weight_scale": scale,
        }
    zero = 0 if matrix.grid.zero_point is None else 1 << weights.bits - 1
    codes = (matrix.codes() - zero).to("cpu", torch.int8)
    if inputs is not None:
        return {"weight": codes, "weight_scale": scale}
    packed = require("compressed_tensors.compressors", EXTRA).pack_to_int32(codes, weights.bits)
    return {
        "weight_packed": packed,
        "weight_scale": scale,
        "weight_shape": torch.tensor(codes.shape, device="cpu"),
    }


def _scheme(weights: Format, inputs: Format | None, targets: list[str]) -> Any:
    library = require("compressed_tensors.quantization", EXTRA)
    numbers = {"num_bits": weights.bits, "type": weights.kind, "symmetric": True}
    return library.QuantizationScheme(
        targets=targets,
        weights=library.QuantizationArgs(
            strategy=weights.granularity, group_size=weights.group_size, **numbers
        ),
        input_activations=inputs and library.QuantizationArgs(strategy="token", dynamic=True, **numbers),
        format=f"{weights.kind}-quantized" if inputs else "pack-quantized",
    )


def _in_float(decoder: Decoder) -> list[str]:
    """Linear layers, and routers, which vLLM makes linear layers of."""
    modules = dict(decoder.model.named_modules(remove_duplicate=False))
    mixtures = {path.rpartition(".")[0] for path, module in modules.items() if isinstance(module, Experts)}
    routers = [
        path
        for path, x in modules.items()
        if path.rpartition(".")[0] in mixtures and "weight" in x._parameters
    ]
    floats = [name for name, [layer, *_] in decoder.layers.items() if not scheme_of(decoder.layer(layer))]
    return list(
        map(_pattern, dict.fromkeys(x for x in (*floats, *routers, decoder.output) if x != decoder.embedding))
    )


def _pattern(matrix: str) -> str:
    """For experts it passes over the name of their parent, which transformers and vLLM spell differently."""
    if "*" not in matrix:
        return matrix
    block, _, experts = matrix.partition(".*.")[0].rsplit(".", 2)
    return rf"re:{re.escape(block)}\.\w+\.{experts}.*"
