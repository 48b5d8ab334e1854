"""The compressed modules, the activation quantizer, and the edits that put them into a model."""

from halka.layers.compressed import (
    CompressedConv,
    CompressedEmbedding,
    CompressedLayer,
    CompressedLinear,
    bias_step,
    compress_layer,
)
from halka.layers.edits import Bypassed, Edit, apply_edit, renamed
from halka.layers.kinds import CONVS, TRANSPOSED_CONVS, role_of, weight_matrix, weight_names, write_matrix
from halka.layers.ledger import Ledger, TrainingSummary, attach_ledger, ledger_of, name_some
from halka.layers.plain import hiding, make_plain
from halka.layers.quantizer import ActivationQuantizer
from halka.layers.sparse import float_store, pack_sparse, unpack_sparse
from halka.layers.store import BlockStore, WeightStore
from halka.layers.stored import StoredWeights
from halka.layers.summary import LayerSummary, stores_of, summarize
from halka.layers.surgery import detach_from, replace_modules, working_copy

__all__ = [
    "CONVS",
    "TRANSPOSED_CONVS",
    "ActivationQuantizer",
    "BlockStore",
    "Bypassed",
    "CompressedConv",
    "CompressedEmbedding",
    "CompressedLayer",
    "CompressedLinear",
    "Edit",
    "LayerSummary",
    "Ledger",
    "StoredWeights",
    "TrainingSummary",
    "WeightStore",
    "apply_edit",
    "attach_ledger",
    "bias_step",
    "compress_layer",
    "detach_from",
    "float_store",
    "hiding",
    "ledger_of",
    "make_plain",
    "name_some",
    "pack_sparse",
    "renamed",
    "replace_modules",
    "role_of",
    "stores_of",
    "summarize",
    "unpack_sparse",
    "weight_matrix",
    "weight_names",
    "working_copy",
    "write_matrix",
]
