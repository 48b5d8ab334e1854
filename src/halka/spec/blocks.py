"""Which of GGUF's block types a name in a recipe stands for, and what takes its place in a narrow layer."""

from halka.errors import RecipeError
from halka.numerics import Format
from halka.numerics.blocks import BLOCK_TYPES, BlockType

_PLAIN_NAMES = {"int8": "q8_0", "int6": "q6_k", "int5": "q5_0", "int4": "q4_0", "int3": "q3_k", "fp16": None}
# For rows that are no multiple of 256: the nearest in size that is no coarser.
_NARROW = {"q6_k": "q8_0", "q5_k": "q5_0", "q4_k": "iq4_nl", "iq4_xs": "iq4_nl", "q3_k": "iq4_nl"}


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
    return fitting(BLOCK_TYPES.get(_NARROW.get(kind.name, "")), columns)
