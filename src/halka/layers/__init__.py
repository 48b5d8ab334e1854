"""The compressed modules, the activation quantizer, and the edits that put them into a model."""

from halka.layers.compressed import (
    CompressedConv,
    CompressedEmbedding,
    CompressedLayer,
    CompressedLinear,
    bias_step,
    compress_layer,
    convolve_in_float,
    rounds_windows,
)
from halka.layers.edits import Edit, apply_edit, renamed
from halka.layers.functions import hooked, uncompiled
from halka.layers.kinds import (
    CONVS,
    TRANSPOSED_CONVS,
    is_table,
    role_of,
    weight_matrix,
    weight_names,
    windows_of,
    write_matrix,
)
from halka.layers.manifest import (
    Manifest,
    TrainingSummary,
    attach_manifest,
    by_reason,
    manifest_of,
    name_some,
)
from halka.layers.plain import hiding, make_plain
from halka.layers.quantizer import ActivationQuantizer
from halka.layers.sparse import pack_sparse, store_floats, unpack_sparse
from halka.layers.store import BlockStore, WeightStore
from halka.layers.summary import LayerSummary, stores_of, summarize
from halka.layers.surgery import check_finite, detach_from, replace_modules, working_copy

__all__ = [
    "CONVS",
    "TRANSPOSED_CONVS",
    "ActivationQuantizer",
    "BlockStore",
    "CompressedConv",
    "CompressedEmbedding",
    "CompressedLayer",
    "CompressedLinear",
    "Edit",
    "LayerSummary",
    "Manifest",
    "TrainingSummary",
    "WeightStore",
    "apply_edit",
    "attach_manifest",
    "bias_step",
    "by_reason",
    "check_finite",
    "compress_layer",
    "convolve_in_float",
    "detach_from",
    "hiding",
    "hooked",
    "is_table",
    "make_plain",
    "manifest_of",
    "name_some",
    "pack_sparse",
    "renamed",
    "replace_modules",
    "role_of",
    "rounds_windows",
    "store_floats",
    "stores_of",
    "summarize",
    "uncompiled",
    "unpack_sparse",
    "weight_matrix",
    "weight_names",
    "windows_of",
    "working_copy",
    "write_matrix",
]
