"""Writing a GGUF file one tensor at a time, and knowing its size beforehand."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from halka.backends.gguf.layout import Entry, Layout, aligned, block_types
from halka.backends.gguf.vocabulary import Vocabulary
from halka.errors import require
from halka.files import staged_file
from halka.progress import track
from halka.scratch import scratch_folder

_FILE_TYPES = {"f32": "ALL_F32"} | {f"q{bits}_k": f"MOSTLY_Q{bits}_K_M" for bits in (3, 4, 5)}


def write_gguf(path: Path, layout: Layout, vocabulary: Vocabulary | None, title: str) -> None:
    """The file appears whole or not at all. Without `vocabulary`, the layout has one, and a title."""
    types = layout.types(block_types(layout.decoder))
    with staged_file(path) as scratch, _started(scratch, layout, types, vocabulary, title) as writer:
        for entry in track(layout.entries, "Writing the GGUF file"):
            writer.write_tensor_data(layout.contents(entry, types[entry.name]).numpy())


def header_bytes(layout: Layout, vocabulary: Vocabulary | None, title: str) -> int:
    """What the file has beside its tensors, whatever their types and padding."""
    types = dict.fromkeys((entry.name for entry in layout.entries), "f32")
    with scratch_folder() as scratch, _started(scratch / "header", layout, types, vocabulary, title):
        return aligned((scratch / "header").stat().st_size)


@contextmanager
def _started(
    path: Path, layout: Layout, types: Mapping[str, str], vocabulary: Vocabulary | None, title: str
) -> Iterator[Any]:
    with closing(require("gguf", "gguf").GGUFWriter(path, layout.architecture)) as writer:
        for key, value in layout.metadata.items():
            writer.add_key_value(key, *value)
        if vocabulary:
            writer.add_type("model")
            writer.add_name(vocabulary.named(title))
            vocabulary.add_to(writer)
        write_header(writer, layout.entries, types)
        yield writer


def write_header(writer: Any, entries: Sequence[Entry], types: Mapping[str, str]) -> None:
    """All but the tensors' data."""
    gguf = require("gguf", "gguf")
    writer.add_file_type(gguf.LlamaFileType[_file_type(entries, types)])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    for entry in entries:
        kind, size = gguf.GGMLQuantizationType[types[entry.name].upper()], entry.nbytes(types[entry.name])
        writer.add_tensor_info(entry.name, entry.shape, np.dtype("float32"), size, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()


def _file_type(entries: Sequence[Entry], types: Mapping[str, str]) -> str:
    """A label for people. It goes by the blocks, since a small model's embedding can outweigh them."""
    weights: Counter[str] = Counter()
    for entry in entries:
        if entry.name.startswith("blk."):
            weights[types[entry.name]] += math.prod(entry.shape)
    [(commonest, _)] = weights.most_common(1)
    return _FILE_TYPES.get(commonest, f"MOSTLY_{commonest.upper()}")
