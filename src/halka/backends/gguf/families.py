"""The families of decoders that halka writes without a template, each as llama.cpp reads it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from halka.errors import ModelError

EMBEDDING, HEAD = "token_embd", "output"
ELSEWHERE = "The target 'onnx' takes any model that PyTorch can export, with a recipe such as int4-weights."

_OUTER = {EMBEDDING: "model.embed_tokens", "output_norm": "model.norm", HEAD: "lm_head"}
_ATTENTION = {f"attn_{name}": f"self_attn.{name}_proj" for name in "qkv"} | {
    "attn_output": "self_attn.o_proj"
}
_NORMS = {"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"}
_HEAD_NORMS = {"attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm"}
_POST_NORMS = {
    "post_attention_norm": "post_attention_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_GATED = {f"ffn_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")}
_EXPERTS = {f"ffn_{name}_exps": f"mlp.experts.*.{name}_proj" for name in ("gate", "up", "down")}
_EXPERTS["ffn_gate_inp"] = "mlp.gate"
_SILU, _GELU = {"hidden_act": ("silu", "swish")}, ("gelu_new", "gelu_pytorch_tanh", "gelu_fast")
_UNBIASED = {"attention_bias": (False,)}


@dataclass(frozen=True)
class Family:
    """Attributes:
    architecture: GGUF's name for it.
    inner, outer: GGUF's name for each layer -> its path, in a block or in the model.
    allowed: a setting -> the values that llama.cpp computes.
    stated: a key of GGUF's, after the architecture -> the setting that gives its number.
    ropes: the kinds of rotary embedding that it has.
    head: whether llama.cpp wants the head as a tensor of its "own", always "tied", or either way.
    interleaves: whether llama.cpp rotates a feature with its neighbour, and not one half a head away.
    square: whether the heads must add up to the model's width.
    widens: whether that width can be padded.
    like_gemma: norms add 1 to their weights, the embedding grows with the width's root, and windows slide.
    """

    architecture: str
    inner: Mapping[str, str]
    allowed: Mapping[str, tuple[Any, ...]]
    outer: Mapping[str, str] = field(default_factory=lambda: _OUTER)
    stated: Mapping[str, str] = field(default_factory=dict)
    ropes: tuple[str, ...] = ("default", "linear", "yarn")
    head: Literal["either", "own", "tied"] = "either"
    interleaves: bool = False
    square: bool = False
    widens: bool = False
    like_gemma: bool = False


_LLAMA = Family(
    "llama",
    _NORMS | _ATTENTION | _GATED,
    _SILU,
    ropes=("default", "linear", "yarn", "llama3"),
    interleaves=True,
    widens=True,
)
_QWEN3 = Family("qwen3", _NORMS | _ATTENTION | _HEAD_NORMS | _GATED, _SILU | _UNBIASED, widens=True)
_GEMMA2 = Family(
    "gemma2",
    _NORMS | {"ffn_norm": "pre_feedforward_layernorm"} | _POST_NORMS | _ATTENTION | _GATED,
    {"hidden_activation": _GELU, "use_bidirectional_attention": (False,)} | _UNBIASED,
    stated={name: name for name in ("attn_logit_softcapping", "final_logit_softcapping")},
    ropes=("default", "linear"),
    head="tied",
    widens=True,
    like_gemma=True,
)
FAMILIES = {
    "LlamaForCausalLM": _LLAMA,
    "MistralForCausalLM": _LLAMA,
    "MixtralForCausalLM": replace(_LLAMA, inner=_NORMS | _ATTENTION | _EXPERTS),
    "GraniteForCausalLM": replace(
        _LLAMA,
        architecture="granite",
        stated={
            "embedding_scale": "embedding_multiplier",
            "residual_scale": "residual_multiplier",
            "attention.scale": "attention_multiplier",
            "logit_scale": "logits_scaling",
        },
    ),
    "SmolLM3ForCausalLM": replace(
        _LLAMA, architecture="smollm3", allowed=_SILU | _UNBIASED | {"mlp_bias": (False,)}, ropes=_QWEN3.ropes
    ),
    "Qwen2ForCausalLM": Family("qwen2", _LLAMA.inner, _SILU, square=True),
    "Qwen3ForCausalLM": _QWEN3,
    "Qwen3MoeForCausalLM": replace(
        _QWEN3,
        architecture="qwen3moe",
        inner=_NORMS | _ATTENTION | _HEAD_NORMS | _EXPERTS,
        allowed=_SILU | _UNBIASED | {"norm_topk_prob": (True,)},
    ),
    "Gemma2ForCausalLM": _GEMMA2,
    "Gemma3ForCausalLM": replace(
        _GEMMA2,
        architecture="gemma3",
        inner={**_GEMMA2.inner, **_HEAD_NORMS},
        allowed={**_GEMMA2.allowed, "attn_logit_softcapping": ()},
        stated={"final_logit_softcapping": "final_logit_softcapping"},
        head="either",
    ),
    "Phi3ForCausalLM": Family(
        "phi3",
        _NORMS
        | {"attn_qkv": "self_attn.qkv_proj", "attn_output": "self_attn.o_proj"}
        | {"ffn_up": "mlp.gate_up_proj", "ffn_down": "mlp.down_proj"},
        _SILU,
        ropes=("default", "longrope", "su"),
        square=True,
    ),
    "Olmo2ForCausalLM": Family(
        "olmo2", _ATTENTION | _HEAD_NORMS | _POST_NORMS | _GATED, _SILU | _UNBIASED, head="own", square=True
    ),
    "Starcoder2ForCausalLM": Family(
        "starcoder2",
        _NORMS | _ATTENTION | {"ffn_up": "mlp.c_fc", "ffn_down": "mlp.c_proj"},
        {"hidden_act": _GELU, "use_bias": (True,)},
        square=True,
    ),
    "GPT2LMHeadModel": Family(
        "gpt2",
        {"attn_norm": "ln_1", "attn_qkv": "attn.c_attn", "attn_output": "attn.c_proj"}
        | {"ffn_norm": "ln_2", "ffn_up": "mlp.c_fc", "ffn_down": "mlp.c_proj"},
        {
            "activation_function": _GELU,
            "scale_attn_weights": (True,),
            "scale_attn_by_inverse_layer_idx": (False,),
            "add_cross_attention": (False,),
        },
        outer={EMBEDDING: "transformer.wte", "position_embd": "transformer.wpe"}
        | {"output_norm": "transformer.ln_f", HEAD: "lm_head"},
        square=True,
    ),
}


def check_family(name: str, settings: Mapping[str, Any]) -> Family:
    """The family of the transformers class `name`, whose configuration has these `settings`."""
    if name not in FAMILIES:
        raise ModelError(
            f"This is a {name}, and halka knows the GGUF files of Llama, Mistral, Mixtral, Qwen2, Qwen3, "
            "Qwen3-MoE, Gemma 2 and 3, Phi-3, Granite, SmolLM3, OLMo 2, StarCoder2 and GPT-2. For another "
            f"language model that llama.cpp runs, name its unquantized GGUF file with --template. {ELSEWHERE}"
        )
    family = FAMILIES[name]
    rope = rope_of(settings)
    checks = {**family.allowed, "rope_type": family.ropes}
    if family.architecture != "phi3":
        checks["partial_rotary_factor"] = (1,)
    for setting, allowed in checks.items():
        if (value := rope.get(setting, settings.get(setting))) not in (None, *allowed):
            raise ModelError(
                f"This {name} has {setting}={value!r}, and llama.cpp would compute it as "
                f"{' or '.join(map(repr, allowed or [None]))}. {ELSEWHERE}"
            )
    return family


def rope_of(settings: Mapping[str, Any], layers: str = "full_attention") -> dict[str, Any]:
    """The rotary embedding's parameters, for that kind of layer if the kinds differ. Empty if it has none."""
    rope = settings.get("rope_parameters") or settings.get("rope_scaling") or {}  # as older files name it
    rope = rope.get(layers, rope)
    return {"rope_type": rope.get("type", "default")} | rope if rope else {}
