"""A decoder's sizes and rotary embedding, in the terms that llama.cpp reads."""

import math
from typing import Any

import torch
from torch import Tensor

from halka.decoders import EMBEDDING, Decoder
from halka.errors import ExportError
from halka.numerics.blocks import BLOCK_TYPES

_ELSEWHERE = "The target 'onnx' can hold this model."
_FIXED_IN_YARN = {"beta_fast": (None, 32), "beta_slow": (None, 1), "truncate": (None, True)}


def check_decoder(decoder: Decoder) -> None:
    """Raise `ExportError` if llama.cpp cannot compute this model, whatever its weights are."""
    architecture, width = decoder.family.architecture, decoder.shapes[f"{EMBEDDING}.weight"][1]
    queries, keys = decoder.heads * decoder.head_size, decoder.kv_heads * decoder.head_size
    rows = {"attn_q": queries, "attn_k": keys, "attn_v": keys, "attn_qkv": 3 * queries}
    for layer, shape in decoder.matrices.items():
        if shape[0] != (expected := rows.get(layer.rpartition(".")[2], shape[0])):
            raise ExportError(
                f"'{decoder.paths[layer]}' has {shape[0]} outputs, and the configuration's heads need "
                f"{expected}. llama.cpp cannot load a model whose heads were pruned. {_ELSEWHERE}"
            )
    if architecture == "qwen2" and queries != width:
        raise ExportError(
            f"llama.cpp needs Qwen2's heads to add up to its width, {width}, and they make {queries}. "
            f"{_ELSEWHERE}"
        )
    rope = _rope(decoder)
    if rope.get("rope_type") == "llama3" and architecture != "llama":
        raise ExportError(f"llama.cpp has rope_type='llama3' only for Llama and Mistral. {_ELSEWHERE}")
    for setting, allowed in _FIXED_IN_YARN.items():
        if rope.get("rope_type") == "yarn" and rope.get(setting) not in allowed:
            raise ExportError(
                f"This model's YaRN has {setting}={rope[setting]}, and llama.cpp would compute it with "
                f"{allowed[1]}. {_ELSEWHERE}"
            )


def mlp_widths(decoder: Decoder) -> list[int]:
    return [decoder.shapes[f"blk.{index}.ffn_up.weight"][0] for index in range(decoder.depth)]


def mlp_width(decoder: Decoder) -> int:
    """llama.cpp expects the first block's width in every block, so all are padded to this one.

    It suits every type that any block's own width allows, so no tensor's size depends on another's type.
    """
    widths, blocks = set(mlp_widths(decoder)), {kind.block for kind in BLOCK_TYPES.values()}
    step = max((block for block in blocks if any(width % block == 0 for width in widths)), default=1)
    return math.ceil(max(widths) / step) * step


def add_settings(writer: Any, decoder: Decoder) -> None:
    rows, width = decoder.shapes[f"{EMBEDDING}.weight"]
    writer.add_vocab_size(rows)
    writer.add_context_length(decoder.context)
    writer.add_embedding_length(width)
    writer.add_block_count(decoder.depth)
    writer.add_feed_forward_length(mlp_width(decoder))
    writer.add_head_count(decoder.heads)
    writer.add_head_count_kv(decoder.kv_heads)
    writer.add_key_length(decoder.head_size)
    writer.add_value_length(decoder.head_size)
    if "output_norm.bias" in decoder.shapes:
        writer.add_layer_norm_eps(decoder.epsilon)
    else:
        writer.add_layer_norm_rms_eps(decoder.epsilon)
    if rope := _rope(decoder):
        _add_rope(writer, decoder, rope)


def rope_divisors(decoder: Decoder) -> Tensor | None:
    """What Llama 3 divides each rotary frequency by. llama.cpp takes them as a tensor."""
    rope = _rope(decoder)
    if rope.get("rope_type") != "llama3":
        return None
    plain = rope["rope_theta"] ** -(torch.arange(0, decoder.head_size, 2).double() / decoder.head_size)
    return (plain / decoder.rotary.inv_freq.cpu()).float()


def _add_rope(writer: Any, decoder: Decoder, rope: dict[str, Any]) -> None:
    writer.add_rope_dimension_count(decoder.head_size)
    writer.add_rope_freq_base(rope["rope_theta"])
    if (kind := rope.get("rope_type")) not in ("linear", "yarn"):
        return
    original = rope.get("original_max_position_embeddings")
    factor = rope.get("factor") or decoder.config.max_position_embeddings / original
    writer.add_string(f"{writer.arch}.rope.scaling.type", kind)
    writer.add_rope_scaling_factor(factor)
    if kind == "yarn":
        writer.add_rope_scaling_orig_ctx_len(original)
        # llama.cpp applies the paper's gain by itself, and this one on top.
        usual = 1 + 0.1 * math.log(max(factor, 1))
        writer.add_rope_scaling_attn_factors(decoder.rotary.attention_scaling / usual)


def _rope(decoder: Decoder) -> dict[str, Any]:
    return getattr(decoder.config, "rope_parameters", None) or {}
