"""The compressed modules, the activation quantizer, and the edits that put them into a model."""

from halka.layers.compressed import (
    CompressedConv,
    CompressedEmbedding,
    CompressedLayer,
    CompressedLinear,
    compress_layer,
)
from halka.layers.kinds import CONVS, role_of, weight_matrix, weight_names
from halka.layers.ledger import Ledger, attach_ledger, ledger_of, name_some
from halka.layers.plain import hiding, make_plain
from halka.layers.quantizer import ActivationQuantizer
from halka.layers.store import WeightStore
from halka.layers.stored import StoredWeights
from halka.layers.summary import LayerSummary, stores_of, summarize
from halka.layers.surgery import detach_from, replace_modules, working_copy

__all__ = [
    "CONVS",
    "ActivationQuantizer",
    "CompressedConv",
    "CompressedEmbedding",
    "CompressedLayer",
    "CompressedLinear",
    "LayerSummary",
    "Ledger",
    "StoredWeights",
    "WeightStore",
    "attach_ledger",
    "compress_layer",
    "detach_from",
    "hiding",
    "ledger_of",
    "make_plain",
    "name_some",
    "replace_modules",
    "role_of",
    "stores_of",
    "summarize",
    "weight_matrix",
    "weight_names",
    "working_copy",
]
