"""Raw samples that a program holds, as a table: texts, records, a DataFrame or a `datasets.Dataset`."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from halka.data.tables import Row, Table, class_names_of, table_of_records


def as_table(data: Any, name: str) -> Any:
    """Anything else, such as batches or a path, comes back as it is. Rows count from 0, as in Python."""
    if _is_a(data, "pandas", "Series"):
        data = data.to_frame()
    if _is_a(data, "pandas", "DataFrame"):
        return _of_frame(data, Path(name))
    if _is_a(data, "datasets", "Dataset") and data.format["type"] is None:  # or it gives tensors
        return _of_dataset(data, Path(name))
    if _is_a(data, "datasets.arrow_dataset", "Column") or (
        isinstance(data, np.ndarray) and data.dtype.kind in "UO"
    ):
        data = list(data)
    if isinstance(data, list | tuple) and data and _is_raw(next((x for x in data if x is not None), None)):
        return table_of_records(Path(name), lambda: enumerate(map(_as_record, data)), "row")
    return data


def _is_a(value: Any, module: str, name: str) -> bool:
    """Without importing the library: a program that has such a value has done that."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _is_raw(sample: Any) -> bool:
    """A text, a pair of them, or a record with a text or words and no tensor."""
    if not isinstance(sample, dict):
        parts = sample if isinstance(sample, list | tuple) else [sample]
        return len(parts) in (1, 2) and all(isinstance(part, str) for part in parts)
    cells = [cell[0] if isinstance(cell, list) and cell else cell for cell in sample.values()]
    return any(isinstance(x, str) for x in cells) and not any(
        isinstance(x, Tensor | np.ndarray) for x in cells
    )


def _as_record(sample: Any) -> Any:
    if isinstance(sample, list | tuple):
        return dict(zip(("text", "text_pair"), sample, strict=False))
    return sample if isinstance(sample, dict) else {"text": sample}


def _of_frame(frame: Any, path: Path) -> Table:
    pandas = sys.modules["pandas"]

    def plain(cell: Any) -> Any:
        if isinstance(cell, dict):
            return {name: plain(value) for name, value in cell.items()}
        if isinstance(cell, np.ndarray):
            return cell.tolist()
        return None if pandas.isna(cell) is True else cell

    def rows() -> Iterator[Row]:
        return enumerate(list(map(plain, cells)) for cells in frame.itertuples(index=False, name=None))

    return Table(path, list(map(str, frame.columns)), rows, unit="row")


def _of_dataset(dataset: Any, path: Path) -> Table:
    """Through Arrow, which leaves images as the bytes that they are stored in."""

    def rows() -> Iterator[Row]:
        batches = dataset.with_format("arrow").iter(batch_size=256)
        return enumerate(list(record.values()) for batch in batches for record in batch.to_pylist())

    names = class_names_of(dataset.features.to_dict())
    return Table(path, dataset.column_names, rows, unit="row", class_names=names)
