"""A decoder's sizes, attention and rotary embedding, in the terms that llama.cpp reads."""

import math
from typing import Any

import torch
from torch import Tensor

from halka.backends.gguf.families import Family, rope_of
from halka.decoders import Decoder
from halka.errors import ExportError

Settings = dict[str, int | float | str]  # by GGUF's key, after the architecture's name

_ELSEWHERE = "The target 'onnx' can hold this model."
_FIXED_IN_YARN = {"beta_fast": (None, 32), "beta_slow": (None, 1), "truncate": (None, True)}
_EPSILONS = "rms_norm_eps", "layer_norm_epsilon", "norm_epsilon"
_DEPTH_OF_27B = {"gemma2": 46, "gemma3": 62}  # by which llama.cpp knows the Gemma that scales otherwise
_UNCAPPED = 1e5


def settings_of(decoder: Decoder, family: Family, features: int, neurons: int) -> Settings:
    """For a file with these widths. Raises `ExportError` for a model that llama.cpp cannot compute."""
    _check(decoder, family)
    config = decoder.config
    epsilon = next(getattr(config, name) for name in _EPSILONS if hasattr(config, name))
    if not family.like_gemma:  # zeros lower a mean square
        epsilon *= decoder.width / features
    centred = f"{family.outer['output_norm']}.bias" in decoder.shapes
    found: Settings = {
        "vocab_size": decoder.vocabulary,
        "context_length": context_of(decoder, family),
        "embedding_length": features,
        "block_count": decoder.depth,
        "feed_forward_length": neurons,
        "attention.head_count": decoder.heads,
        "attention.head_count_kv": decoder.kv_heads,
        "attention.key_length": decoder.head_size,
        "attention.value_length": decoder.head_size,
        f"attention.layer_norm_{'' if centred else 'rms_'}epsilon": float(epsilon),
    }
    if "ffn_down_exps" in family.inner:
        found |= {
            "expert_count": len(decoder.layers[decoder.in_block(0, family.inner["ffn_down_exps"])]),
            "expert_used_count": config.num_experts_per_tok,
            "expert_feed_forward_length": neurons,
        }
    for key, name in family.stated.items():
        found[key] = _UNCAPPED if (value := getattr(config, name)) is None else float(value)
    return (
        found
        | _rope_settings(decoder)
        | (_gemma_settings(decoder, family, features) if family.like_gemma else {})
    )


def context_of(decoder: Decoder, family: Family) -> int:
    """Where llama.cpp has no sliding window, the file's context ends at it."""
    kinds = getattr(decoder.config, "layer_types", None) or ["sliding_attention"]
    ends = "sliding_attention" in kinds and not family.like_gemma
    return min(filter(None, (decoder.context, ends and getattr(decoder.config, "sliding_window", None))))


def rope_tensors(decoder: Decoder) -> dict[str, Tensor]:
    """What the rotary frequencies are divided by, where llama.cpp takes that as a tensor."""
    rope = _rope(decoder)
    if rope.get("rope_type") == "longrope":
        return {
            f"rope_factors_{x}.weight": torch.tensor(rope[f"{x}_factor"]).float() for x in ("long", "short")
        }
    if rope.get("rope_type") != "llama3":
        return {}
    plain = rope["rope_theta"] ** -(torch.arange(0, decoder.head_size, 2).double() / decoder.head_size)
    return {"rope_freqs.weight": (plain / decoder.rotary.inv_freq.cpu()).float()}


def _check(decoder: Decoder, family: Family) -> None:
    queries, keys = decoder.heads * decoder.head_size, decoder.kv_heads * decoder.head_size
    rows = {"attn_q": queries, "attn_k": keys, "attn_v": keys, "attn_qkv": queries + 2 * keys}
    for name in rows.keys() & family.inner.keys():
        for path in (decoder.in_block(index, family.inner[name]) for index in range(decoder.depth)):
            if (found := decoder.matrices[path][0]) != rows[name]:
                raise ExportError(
                    f"'{path}' has {found} outputs, and the configuration's heads need {rows[name]}. "
                    f"llama.cpp cannot load a model whose heads were pruned. {_ELSEWHERE}"
                )
    rope, rotates = _rope(decoder), getattr(decoder.config, "no_rope_layers", [])[: decoder.depth]
    problems = {
        f"needs the heads of {family.architecture} to add up to its width, {decoder.width}, and they make "
        f"{queries}": family.square and queries != decoder.width,
        f"needs the head of {family.architecture} to be tied to its embedding": family.head == "tied"
        and decoder.head != decoder.embedding,
        "leaves the rotary embedding out of every fourth block, and this model has other no_rope_layers": any(
            bool(each) != bool(number % 4) for number, each in enumerate(rotates, 1)
        ),
        **{
            f"computes YaRN with {name}={allowed[1]}, and this model has {name}={rope.get(name)}": True
            for name, allowed in _FIXED_IN_YARN.items()
            if rope.get("rope_type") == "yarn" and rope.get(name) not in allowed
        },
    }
    if problem := next((text for text, found in problems.items() if found), None):
        raise ExportError(f"llama.cpp {problem}. {_ELSEWHERE}")


def _rope_settings(decoder: Decoder) -> Settings:
    if not (rope := _rope(decoder)):
        return {}
    kind, original = rope["rope_type"], rope.get("original_max_position_embeddings", decoder.context)
    found: Settings = {
        "rope.dimension_count": int(decoder.head_size * rope.get("partial_rotary_factor", 1)),
        "rope.freq_base": float(rope["rope_theta"]),
    }
    factor = float(rope.get("factor") or decoder.context / original)
    if kind in ("linear", "yarn"):
        found |= {"rope.scaling.type": kind, "rope.scaling.factor": factor}
    if kind in ("yarn", "longrope"):
        # llama.cpp applies YaRN's own gain by itself, and this one on top.
        usual = 1 + 0.1 * math.log(max(factor, 1)) * (kind == "yarn")
        found["rope.scaling.original_context_length"] = original
        found["rope.scaling.attn_factor"] = decoder.rotary.attention_scaling / usual
    return found


def _gemma_settings(decoder: Decoder, family: Family, features: int) -> Settings:
    config, depth = decoder.config, decoder.depth
    slides = [kind == "sliding_attention" for kind in config.layer_types[:depth]]
    period = [*slides, False].index(False) + 1
    local = rope_of(config.to_dict(), "sliding_attention")
    scaled_alike = local["rope_type"] == (_rope(decoder)["rope_type"] if family.head == "tied" else "default")
    if slides != [number % period > 0 for number in range(1, depth + 1)] or not scaled_alike:
        raise ExportError(f"llama.cpp cannot slide windows as this model's layer_types do. {_ELSEWHERE}")
    # No key holds attention's scale, but the rotary embedding's gain multiplies both queries and keys.
    assumed = features // decoder.heads if depth == _DEPTH_OF_27B[family.architecture] else decoder.head_size
    return {
        "attention.sliding_window": config.sliding_window,
        "attention.sliding_window_pattern": period,
        "rope.freq_base_swa": float(local["rope_theta"]),
        "rope.scaling.attn_factor": (assumed / config.query_pre_attn_scalar) ** 0.25,
    }


def _rope(decoder: Decoder) -> dict[str, Any]:
    return rope_of(decoder.config.to_dict())
