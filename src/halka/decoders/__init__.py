"""Decoder-only language models of any family, whose own layers are read and run one block at a time."""

from halka.decoders.block import Block, Branch, Group
from halka.decoders.decoder import Decoder, Weights
from halka.decoders.streaming import Streamed

__all__ = ["Block", "Branch", "Decoder", "Group", "Streamed", "Weights"]
