"""The types that llama-quantize gives each matrix under the names of its mixes, as of build 9222.

They set the size that a recipe of the same name must keep within. Where its choice depends on having an
importance matrix, or on a model having 70 billion weights, the smaller stands here.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from halka.backends.gguf.families import EMBEDDING, HEAD
from halka.backends.gguf.layout import Layout
from halka.numerics.blocks import BLOCK_TYPES


class _Place(NamedTuple):
    block: int
    depth: int
    grouped: bool  # whether four or more query heads share their values
    experts: int

    @property
    def early(self) -> bool:
        return self.block < self.depth // 8

    @property
    def outer(self) -> bool:
        return self.early or self.block >= 7 * self.depth // 8

    @property
    def favoured(self) -> bool:
        return self.outer or (self.block - self.depth // 8) % 3 == 2


_Rule = str | Callable[[_Place], str | bool]  # False leaves the mix's usual type


def _iq2(usual: str, better: str) -> dict[str, _Rule]:
    return {
        "": usual,
        HEAD: "q5_k",
        EMBEDDING: better,
        "attn_v": lambda at: "q4_k" if at.grouped or at.experts >= 4 else better,
        "attn_output": better if better == "iq3_s" else usual,
        "ffn_down": lambda at: at.early and better,
    }


def _favoured(at: _Place) -> str | bool:
    return at.favoured and "q6_k"


def _grouped(at: _Place) -> str | bool:
    return at.grouped and "q4_k"


def _inner(at: _Place) -> str | bool:
    return not at.outer and "iq3_xxs"


_MIXES: dict[str, Mapping[str, _Rule]] = {  # by role; "" has the usual type
    "q5_k_m": {"": "q5_k", "attn_v": _favoured, "ffn_down": _favoured},
    "q5_k_s": {"": "q5_k"},
    "q4_k_m": {"": "q4_k", "attn_v": _favoured, "ffn_down": _favoured},
    "q4_k_s": {
        "": "q4_k",
        "attn_v": lambda at: at.block < 4 and "q5_k",
        "ffn_down": lambda at: at.early and "q5_k",
    },
    "q3_k_l": {"": "q3_k", "attn_v": "q5_k", "attn_output": "q5_k", "ffn_down": "q5_k"},
    "q3_k_m": {
        "": "q3_k",
        "attn_v": lambda at: "q5_k" if at.block < 2 else "q4_k",
        "attn_output": "q4_k",
        "ffn_down": lambda at: "q5_k" if at.block < at.depth // 16 else "q4_k",
    },
    "q3_k_s": {"": "q3_k"},
    "q2_k": {
        "": "q2_k",
        "attn_v": lambda at: _grouped(at) or "q3_k",
        "attn_output": "q3_k",
        "ffn_down": "q3_k",
    },
    "q2_k_s": {"": "q2_k", "attn_v": _grouped, "ffn_down": lambda at: at.early and "q4_k"},
    "iq3_m": {
        "": "iq3_s",
        "attn_v": "q4_k",
        "attn_output": "q4_k",
        "ffn_down": lambda at: at.early and "q4_k",
    },
    "iq3_s": {"": "iq3_s", "attn_v": _grouped},
    "iq3_xs": {
        "": "iq3_s",
        "attn_q": "iq3_xxs",
        "attn_k": "iq3_xxs",
        "attn_v": _grouped,
        "ffn_gate": _inner,
        "ffn_up": _inner,
    },
    "iq3_xxs": {
        "": "iq3_xxs",
        HEAD: "q5_k",
        EMBEDDING: "iq3_s",
        "attn_q": "iq2_s",
        "attn_k": "iq2_s",
        "attn_v": _grouped,
        "attn_output": "iq3_s",
    },
    "iq2_m": _iq2("iq2_s", "iq3_s"),
    "iq2_s": _iq2("iq2_xs", "iq3_s"),
    "iq2_xs": _iq2("iq2_xs", "q2_k"),
    "iq2_xxs": _iq2("iq2_xxs", "q2_k"),
}
_NARROW = {"q6_k": "q8_0", "q5_k": "q5_1", "q4_k": "q5_0", "q3_k": "q4_0", "q2_k": "q4_0"}  # else iq4_nl


def mix_types(layout: Layout, name: str) -> dict[str, str]:
    """For each of the decoder's matrices whose rows allow a block type."""
    decoder, types = layout.decoder, dict[str, str]()
    experts = max(map(len, decoder.layers.values()))
    rules = {HEAD: "q6_k", **_MIXES[name]}
    if experts == 8:  # as Mixtral has, whose attention is a small part of it
        low = name.startswith("iq2")
        rules |= {"attn_k": "q4_k"} if low else {"attn_k": "q8_0", "attn_v": "q8_0"}
        rules["attn_output"] = rules[""] if name in ("q2_k_s", "q3_k_l") else "q5_k"
    if layout.architecture == "falcon":  # which it treats apart
        rules = {role: rule for role, rule in rules.items() if role not in ("attn_output", "ffn_down")}
    for entry in (entry for entry in layout.entries if entry.shape[-1] % 32 == 0):
        *block, role = entry.name.removeprefix("blk.").split(".")[:-1]
        role = "attn_v" if role == "attn_qkv" else role.removesuffix("_exps").removesuffix("_shexp")
        at = _Place(
            int(block[0]) if block else 0, decoder.depth, decoder.heads >= 4 * decoder.kv_heads, experts
        )
        for matrix in layout.matrices[entry.name]:
            is_head = matrix == decoder.head and (role == HEAD or f"{HEAD}.weight" not in layout.matrices)
            rule = rules.get(HEAD if is_head else role, rules[""])
            kind = str((rule(at) if callable(rule) else rule) or rules[""])
            if entry.shape[-1] % BLOCK_TYPES[kind].block:
                kind = "q8_0" if is_head else _NARROW.get(kind, "iq4_nl")
            if matrix in layout.exact_zeros and BLOCK_TYPES[kind].lattice:
                kind = "q3_k"
            types.setdefault(matrix, kind)
    return types
