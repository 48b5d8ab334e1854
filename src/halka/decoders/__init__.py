"""Decoder-only language models as plain tensors, which are read and run one block at a time."""

from halka.decoders.decoder import Decoder, Weights
from halka.decoders.families import EMBEDDING, HEAD, Branch, check_family
from halka.decoders.forward import Forward
from halka.decoders.tape import Tape

__all__ = ["EMBEDDING", "HEAD", "Branch", "Decoder", "Forward", "Tape", "Weights", "check_family"]
