"""Reading what a GGUF file says of itself, without its vocabulary or its weights."""

import struct
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from halka.errors import ExportError, brief, require


class Stored(NamedTuple):
    type: Any  # a `gguf.GGMLQuantizationType`
    shape: tuple[int, ...]
    offset: int
    nbytes: int


class Header(NamedTuple):
    fields: dict[str, Any]  # all but the arrays
    tensors: dict[str, Stored]  # of a split file, those of this part
    vocabulary: int

    @property
    def context(self) -> int:
        return self.fields[f"{self.fields['general.architecture']}.context_length"]

    @property
    def first_token(self) -> int | None:
        """The token that llama.cpp puts before every text."""
        adds = self.fields.get("tokenizer.ggml.add_bos_token", self.fields["tokenizer.ggml.model"] == "llama")
        return self.fields.get("tokenizer.ggml.bos_token_id") if adds else None


def read_header(file: Path) -> Header:
    gguf = require("gguf", "gguf")
    kinds = gguf.GGUFValueType

    class Reader(gguf.GGUFReader):  # type: ignore[name-defined]
        """Steps over arrays. The package makes objects of each token, at seconds and hundreds of MB."""

        def _get_field_parts(self, start: int, kind: int) -> Any:
            if kind != kinds.ARRAY:
                return super()._get_field_parts(start, kind)
            data, end = memoryview(self.data), int(start) + 12
            item, count = struct.unpack_from("<IQ", data, start)
            if item != kinds.STRING:
                end += count * np.dtype(self.gguf_scalar_to_np[item]).itemsize
            for _ in range(count if item == kinds.STRING else 0):
                end += 8 + struct.unpack_from("<Q", data, end)[0]
            return end - start, [np.array(count)], [], [kinds.ARRAY]

    try:
        reader = Reader(file)
        vocabulary = int(reader.fields["tokenizer.ggml.tokens"].parts[-1])
    except (OSError, ValueError, LookupError, struct.error) as error:
        raise ExportError(f"{file} is missing, truncated or no GGUF file ({brief(error)}).") from error
    return Header(
        {key: field.contents() for key, field in reader.fields.items() if field.types != [kinds.ARRAY]},
        {
            x.name: Stored(x.tensor_type, tuple(x.shape[::-1].tolist()), int(x.data_offset), int(x.n_bytes))
            for x in reader.tensors
        },
        vocabulary,
    )
