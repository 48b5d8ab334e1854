"""Writing a GGUF file one tensor at a time, and knowing its size beforehand."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from halka.backends.gguf.settings import add_settings, check_decoder, mlp_width, mlp_widths, rope_divisors
from halka.backends.gguf.tensors import Entry, aligned, block_stores, contents, entries
from halka.backends.gguf.vocabulary import Vocabulary
from halka.decoders import Decoder
from halka.errors import require
from halka.files import staged_file
from halka.progress import track
from halka.scratch import scratch_folder

_DIVISORS = "rope_freqs.weight"
_FILE_TYPES = {"f32": "ALL_F32"} | {f"q{bits}_k": f"MOSTLY_Q{bits}_K_M" for bits in (3, 4, 5)}


def write_gguf(path: Path, decoder: Decoder, vocabulary: Vocabulary, name: str) -> list[str]:
    """Write the model under the title `name`. The file appears whole or not at all. Returns notes."""
    stores = block_stores(decoder)
    listed = _listed(decoder, {layer: store.kind.name for layer, store in stores.items()})
    with staged_file(path) as scratch, _started(scratch, decoder, vocabulary, name, listed) as writer:
        for entry in track(listed, "Writing the GGUF file"):
            if entry.name == _DIVISORS:
                writer.write_tensor_data(np.asarray(rope_divisors(decoder)))
            else:
                store = stores.get(entry.name.removesuffix(".weight"))
                writer.write_tensor_data(contents(decoder, entry, store).numpy())
    widths = mlp_widths(decoder)
    if len(set(widths)) == 1:
        return []
    return [
        f"llama.cpp needs one MLP width for all blocks, so widths of {min(widths)} to {max(widths)} were "
        f"padded with zeros to {mlp_width(decoder)}. Blocks that are pruned alike give a smaller file."
    ]


def file_bytes(decoder: Decoder, vocabulary: Vocabulary, name: str, types: Mapping[str, str]) -> int:
    """The size of `write_gguf`'s file if the layers had these block types, and the other matrices float.

    It is a constant plus `tensor_bytes` for each of `decoder.matrices`.
    """
    listed = _listed(decoder, types)
    with scratch_folder() as scratch:
        header = scratch / "header"
        with _started(header, decoder, vocabulary, name, listed):
            return aligned(header.stat().st_size) + sum(aligned(entry.nbytes) for entry in listed)


def _listed(decoder: Decoder, types: Mapping[str, str]) -> list[Entry]:
    check_decoder(decoder)
    divisors = rope_divisors(decoder)
    return entries(decoder, types) + ([] if divisors is None else [Entry(_DIVISORS, (len(divisors),), "f32")])


@contextmanager
def _started(
    path: Path, decoder: Decoder, vocabulary: Vocabulary, name: str, listed: list[Entry]
) -> Iterator[Any]:
    """A writer that has written all but the tensors' data."""
    gguf = require("gguf", "gguf")
    with closing(gguf.GGUFWriter(path, decoder.family.architecture)) as writer:
        writer.add_type("model")
        writer.add_name(name)
        writer.add_file_type(gguf.LlamaFileType[_file_type(listed)])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        add_settings(writer, decoder)
        vocabulary.add_to(writer)
        for entry in listed:
            kind = gguf.GGMLQuantizationType[entry.type.upper()]
            writer.add_tensor_info(entry.name, entry.shape, np.dtype("float32"), entry.nbytes, raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        yield writer


def _file_type(listed: list[Entry]) -> str:
    """A label for people. It goes by the blocks, since a small model's embedding can outweigh them."""
    weights: Counter[str] = Counter()
    for entry in listed:
        if entry.name.startswith("blk."):
            weights[entry.type] += math.prod(entry.shape)
    [(commonest, _)] = weights.most_common(1)
    return _FILE_TYPES.get(commonest, f"MOSTLY_{commonest.upper()}")
