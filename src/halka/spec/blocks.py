"""Which of GGUF's block types a name in a recipe stands for, and what takes its place in a narrow layer."""

from halka.errors import RecipeError
from halka.numerics import Format
from halka.numerics.blocks import BLOCK_TYPES, BlockType

_PLAIN_NAMES = {"int8": "q8_0", "int6": "q6_k", "int5": "q5_0", "int4": "q4_0", "int3": "q3_k", "fp16": None}
# For rows that are no multiple of 256: the nearest in size that is no coarser.
_NARROW = {"q6_k": "q8_0", "q5_k": "q5_0", "q4_k": "iq4_nl", "iq4_xs": "iq4_nl", "q3_k": "iq4_nl"}
# llama-quantize's names for a file of several types. Those that begin with "iq" may have lattices.
MIXES = (
    *("q5_k_m", "q5_k_s", "q4_k_m", "q4_k_s", "q3_k_l", "q3_k_m", "q3_k_s", "q2_k", "q2_k_s"),
    *("iq3_m", "iq3_s", "iq3_xs", "iq3_xxs", "iq2_m", "iq2_s", "iq2_xs", "iq2_xxs"),
)


def block_type(weights: str | Format) -> BlockType | None:
    """None for fp16."""
    if isinstance(weights, str) and weights in BLOCK_TYPES:
        return BLOCK_TYPES[weights]
    if isinstance(weights, str) and (name := Format(weights).name) in _PLAIN_NAMES:
        return BLOCK_TYPES.get(_PLAIN_NAMES[name] or "")
    raise RecipeError(f"GGUF has no '{weights}' weights. Choose from {', '.join(BLOCK_TYPES)} and fp16.")


def fitting(kind: BlockType | None, columns: int) -> BlockType | None:
    """`kind`, or its stand-in for rows of this length."""
    if kind is None or columns % kind.block == 0:
        return kind
    return None if kind.multiples is None else fitting(BLOCK_TYPES[_NARROW.get(kind.name, "iq4_nl")], columns)


def wants_padding(kind: BlockType | None) -> bool:
    """Whether its stand-in is so much larger that a padded row may be smaller."""
    return kind is not None and kind.multiples is not None and kind.name not in _NARROW
