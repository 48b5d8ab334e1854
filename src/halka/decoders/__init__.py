"""Decoder-only language models, whose own layers are read and run one block at a time."""

from halka.decoders.block import Block
from halka.decoders.decoder import Decoder, Weights
from halka.decoders.families import EMBEDDING, HEAD, Branch, check_family
from halka.decoders.streaming import Streamed

__all__ = ["EMBEDDING", "HEAD", "Block", "Branch", "Decoder", "Streamed", "Weights", "check_family"]
