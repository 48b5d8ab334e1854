"""Where each family of decoders keeps its layers, which go by their names in GGUF."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from halka.errors import ModelError

EMBEDDING, HEAD = "token_embd", "output"


class Branch(NamedTuple):
    """Half of a block. `readers` take the normalized stream, and `writer`'s output is added to the stream."""

    norm: str
    readers: tuple[str, ...]
    writer: str

    @property
    def attends(self) -> bool:
        return self.writer == "attn_output"

    @property
    def groups(self) -> tuple[tuple[str, ...], tuple[str]]:
        """The layers that share an input, in running order."""
        return self.readers, (self.writer,)


@dataclass(frozen=True)
class Family:
    architecture: str  # GGUF's name for it
    blocks: str  # the path of the list of blocks
    outer: Mapping[str, str]  # layer -> its path in the model
    inner: Mapping[str, str]  # layer -> its path in a block
    branches: tuple[Branch, Branch]
    allowed: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)  # setting -> what llama.cpp computes


_OUTER = {EMBEDDING: "model.embed_tokens", "output_norm": "model.norm", HEAD: "lm_head"}
_INNER = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
_GATED = (
    Branch("attn_norm", ("attn_q", "attn_k", "attn_v"), "attn_output"),
    Branch("ffn_norm", ("ffn_gate", "ffn_up"), "ffn_down"),
)
_SILU = {"hidden_act": ("silu", "swish")}
_LLAMA = Family("llama", "model.layers", _OUTER, _INNER, _GATED, _SILU)

FAMILIES = {
    "LlamaForCausalLM": _LLAMA,
    "MistralForCausalLM": _LLAMA,
    "Qwen2ForCausalLM": Family("qwen2", "model.layers", _OUTER, _INNER, _GATED, _SILU),
    "Qwen3ForCausalLM": Family(
        "qwen3",
        "model.layers",
        _OUTER,
        _INNER | {"attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm"},
        _GATED,
        _SILU | {"attention_bias": (False,)},
    ),
    "GPT2LMHeadModel": Family(
        "gpt2",
        "transformer.h",
        {
            EMBEDDING: "transformer.wte",
            "position_embd": "transformer.wpe",
            "output_norm": "transformer.ln_f",
            HEAD: "lm_head",
        },
        {
            "attn_norm": "ln_1",
            "attn_qkv": "attn.c_attn",
            "attn_output": "attn.c_proj",
            "ffn_norm": "ln_2",
            "ffn_up": "mlp.c_fc",
            "ffn_down": "mlp.c_proj",
        },
        (Branch("attn_norm", ("attn_qkv",), "attn_output"), Branch("ffn_norm", ("ffn_up",), "ffn_down")),
        {
            "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
            "scale_attn_weights": (True,),
            "scale_attn_by_inverse_layer_idx": (False,),
            "add_cross_attention": (False,),
        },
    ),
}
_ROPES = ("default", "linear", "llama3", "yarn")
_ELSEWHERE = "The target 'onnx' takes any model that PyTorch can export, with a recipe such as int4-weights."


def check_family(name: str, settings: Mapping[str, Any]) -> Family:
    """The family of the transformers class `name`, whose configuration has these `settings`."""
    if name not in FAMILIES:
        raise ModelError(
            f"This is a {name}. GGUF's types are for Llama (with SmolLM and Mistral), "
            f"Qwen2, Qwen3 and GPT-2 language models. {_ELSEWHERE}"
        )
    family = FAMILIES[name]
    rope = settings.get("rope_parameters") or settings.get("rope_scaling") or {}  # as older files name it
    rope = {"rope_type": rope.get("type", "default")} | rope
    checks = {**family.allowed, "rope_type": _ROPES, "partial_rotary_factor": (1,)}
    for setting, allowed in checks.items():
        if (value := rope.get(setting, settings.get(setting))) not in (None, *allowed):
            raise ModelError(
                f"This {name} has {setting}={value!r}, and llama.cpp would compute it as "
                f"{' or '.join(map(repr, allowed))}. {_ELSEWHERE}"
            )
    return family
