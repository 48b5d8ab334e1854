"""The layout of any decoder, from its unquantized GGUF file.

Tensors are matched by their values and not by their names, so whatever a converter did to the rows is found:
permuting, splitting, joining or stacking them.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from halka.backends.gguf.layout import Entry, Layout
from halka.decoders import Decoder
from halka.errors import ModelError, brief, require
from halka.layers import name_some
from halka.progress import track

_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_PART = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)")
_WRITTEN_ANEW = "architecture", "alignment", "file_type", "quantization_version"
_NOT_COPIED = "GGUF.", "split.", *(f"general.{key}" for key in _WRITTEN_ANEW)
_ROUNDING = 2**-7  # as a share: a converter may add to a vector in bfloat16
# What converters do to a vector, beside reordering it: a norm's 1, and the decay of a state-space layer.
_CHANGES: tuple[Callable[[Tensor], Tensor], ...] = (lambda x: x, lambda x: x + 1, lambda x: -x.exp())


class Template:
    """Making one reads the file, or all parts of a split one, and refuses it if it is quantized."""

    def __init__(self, path: Path) -> None:
        self.parts = _parts(path)
        readers = list(map(_read, self.parts))
        self.tensors = [tensor for reader in readers for tensor in reader.tensors]
        fields = readers[0].fields
        if "general.architecture" not in fields or (
            len(readers) == 1 and "split.count" in fields and fields["split.count"].contents() > 1
        ):
            raise ModelError(
                f"The template {path} is not a whole model. A split one's parts must keep their names."
            )
        if packed := next((x for x in self.tensors if x.tensor_type.name not in _DTYPES), None):
            raise ModelError(
                f"The template {path} has {packed.name} in {packed.tensor_type.name}. Give the "
                "unquantized file: F16, BF16 or F32."
            )
        self.architecture = fields["general.architecture"].contents()
        copied = (field for key, field in fields.items() if not key.startswith(_NOT_COPIED) and field.data)
        self.metadata = {field.name: (field.contents(), *field.types) for field in copied}

    def layout(self, decoder: Decoder) -> Layout:
        """Raises `ModelError`, which names them, if tensors of either have no match in the other."""
        scopes, entries, pinned, strangers = defaultdict(list), dict[str, Entry](), set[str](), list[str]()
        for tensor in self.tensors:
            block = re.match(r"blk\.(\d+)\.", tensor.name)
            scopes[decoder.in_block(int(block[1])) if block else ""].append(tensor)
        for prefix, tensors in track(scopes.items(), "Matching the template"):
            matcher = _Matcher(decoder, prefix)
            for tensor in sorted(tensors, key=lambda each: each.name.endswith(".bias")):
                weight = entries.get(tensor.name.removesuffix(".bias") + ".weight")
                if entry := matcher.entry(tensor.name, _values(tensor), weight):
                    entries[tensor.name] = entry
                else:
                    strangers.append(tensor.name)
            pinned |= matcher.pinned
        if strangers:
            raise ModelError(
                f"The model has nothing with the values of the template's {name_some(strangers)}. A template "
                "must have been converted from these very weights."
            )
        used = pinned.union(*(entry.sources for entry in entries.values()))
        left = [name for name in decoder.shapes if name not in used]
        if absent := [name for name in left if decoder.read(name).any()]:
            raise ModelError(
                f"The template has no tensor with the values of the model's {name_some(absent)}."
            )
        ordered = [entries[tensor.name] for tensor in self.tensors]
        return Layout(
            decoder, self.architecture, ordered, self.metadata, pinned=frozenset(pinned.union(left))
        )


class _Matcher:
    """For the tensors of one block, or for those outside all blocks."""

    def __init__(self, decoder: Decoder, prefix: str) -> None:
        def is_own(name: str) -> bool:
            return name.startswith(prefix) if prefix else not name.startswith(f"{decoder.blocks}.")

        self._decoder, names = decoder, list(filter(is_own, decoder.shapes))
        self._matrices = [name for name in names if name.removesuffix(".weight") in decoder.matrix_of]
        self._others = {name: decoder.read(name).cpu() for name in names if name not in self._matrices}
        self._buffers = [x.cpu().float() for name, x in decoder.outline.named_buffers() if is_own(name)]
        self._places: dict[torch.dtype, dict[int, list[tuple[str, int]]]] = {}
        self._taken: set[tuple[str, int]] = set()
        self.pinned: set[str] = set()

    def entry(self, name: str, values: Tensor, weight: Entry | None) -> Entry | None:
        """`weight` is the entry of the same layer's, if this is a bias."""
        shape = tuple(values.shape)
        if weight and weight.sources and (bias := self._bias(name, values, weight)):
            return bias
        if values.ndim > 1 and (found := self._rows(values)):
            return Entry(name, shape, *found)
        values = values.float()
        equal = [
            (x, offset)
            for x, own in self._others.items()
            for offset in (0, 1)
            if _alike(own + offset, values)
        ]
        if len(equal) == 1:
            return Entry(name, shape, (equal[0][0],), offset=equal[0][1])
        # Where it cannot be told which of the model's it is, or how it was made from one, it is copied.
        origins = {x for x, own in self._others.items() if _may_come_from(values, own)}
        self.pinned |= origins
        derived = name.startswith("rope_") or any(_may_come_from(values, each) for each in self._buffers)
        return Entry(name, shape, constant=values) if origins or derived else None

    def _bias(self, name: str, values: Tensor, weight: Entry) -> Entry | None:
        sources = tuple(each.removesuffix("weight") + "bias" for each in weight.sources)
        if not self._others.keys() >= set(sources):
            return None
        entry = Entry(name, tuple(values.shape), sources, weight.rows)
        return (
            entry
            if _alike(entry.arranged([self._others[each] for each in sources]), values.float())
            else None
        )

    def _rows(self, values: Tensor) -> tuple[tuple[str, ...], Tensor | None] | None:
        """Among equal rows, the first that is still free is taken, from the matrix that gives the most."""
        places, keys = self._index(values.dtype), list(_keys(values.flatten(0, -2)))
        [zeros] = _keys(values.new_zeros(1, values.shape[-1]))
        if not all(key in places or key == zeros for key in keys):
            return None
        free = {
            key: [x for x in places[key] if x not in self._taken] or places[key]
            for key in {*keys} & places.keys()
        }
        votes = Counter(
            name for key, each in free.items() if key != zeros for name in {name for name, _ in each}
        )
        queues = {key: iter(sorted(each, key=lambda x: -votes[x[0]])) for key, each in free.items()}
        chosen = [next(queues[key], free[key][0]) if key in free else None for key in keys]
        self._taken.update(filter(None, chosen))
        starts, total = {}, 0
        for name in dict.fromkeys(name for name, _ in filter(None, chosen)):
            starts[name], total = total, total + self._decoder.shapes[name][0]
        rows = torch.tensor([starts[each[0]] + each[1] if each else -1 for each in chosen])
        return (tuple(starts), None if torch.equal(rows, torch.arange(total)) else rows) if starts else None

    def _index(self, dtype: torch.dtype) -> dict[int, list[tuple[str, int]]]:
        """Where the rows are, by their keys in that type."""
        if dtype not in self._places:
            self._places[dtype] = {}
            for name in self._matrices:
                for row, key in enumerate(_keys(self._decoder.read(name).cpu().to(dtype))):
                    self._places[dtype].setdefault(key, []).append((name, row))
        return self._places[dtype]


def _keys(matrix: Tensor) -> Iterator[int]:
    return (hash(row.tobytes()) for row in matrix.view(torch.uint8).numpy())


def _alike(ours: Tensor, theirs: Tensor) -> bool:
    return ours.numel() == theirs.numel() and torch.allclose(
        ours.flatten(), theirs.flatten(), _ROUNDING, 1e-6
    )


def _may_come_from(values: Tensor, own: Tensor) -> bool:
    return own.numel() == values.numel() and any(
        _alike(change(own).flatten().sort().values, values.flatten().sort().values) for change in _CHANGES
    )


def _values(tensor: Any) -> Tensor:
    data = torch.frombuffer(bytearray(tensor.data.data), dtype=_DTYPES[tensor.tensor_type.name])
    return data.view(tensor.shape[::-1].tolist())


def _parts(path: Path) -> list[Path]:
    if not (found := _PART.search(path.name)):
        return [path]
    names = (_PART.sub(f"-{number:05d}-of-{found[1]}", path.name) for number in range(1, int(found[1]) + 1))
    return list(map(path.with_name, names)) or [path]


def _read(path: Path) -> Any:
    try:
        return require("gguf", "gguf").GGUFReader(path)
    except (OSError, ValueError, LookupError) as error:
        raise ModelError(
            f"The template {path} is missing, truncated or no GGUF file ({brief(error)})."
        ) from error
