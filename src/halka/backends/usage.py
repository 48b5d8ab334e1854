"""The lines of Python that run an exported file: what all backends' have in common."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from halka.calibration import Batch

OWN_INPUTS = "# Put your own inputs here, preprocessed as for the original model."


class Preparation(NamedTuple):
    """Python that makes a model's inputs, as NumPy arrays."""

    imports: list[str]
    lines: list[str]
    inputs: dict[str, str]  # an expression for each
    tokens: bool = False  # whether all are int64


def torch_inputs(batch: Batch, prepared: Preparation | None) -> Preparation:
    """As tensors: the `prepared` inputs if the model takes them, or else some like `batch`."""
    if prepared is not None and batch.tensors.keys() <= prepared.inputs.keys():
        return prepared._replace(inputs={key: f"torch.as_tensor({x})" for key, x in prepared.inputs.items()})
    ones = {name: f"torch.ones({tuple(x.shape)}, dtype={x.dtype})" for name, x in batch.tensors.items()}
    return Preparation([], [OWN_INPUTS], ones)


def numpy_inputs(
    feed: Mapping[str, np.ndarray], prepared: Preparation | None, as_floats: Collection[str] = ()
) -> Preparation:
    """The `prepared` inputs if a file that takes `feed` takes them, or else some like `feed`."""
    other_types = prepared and prepared.tokens and any(x.dtype != np.int64 for x in feed.values())
    if prepared and feed.keys() <= prepared.inputs.keys() and not other_types:
        return prepared
    dtypes = {name: "float32" if name in as_floats else x.dtype for name, x in feed.items()}
    return Preparation(
        [], [OWN_INPUTS], {name: f"np.ones({x.shape}, '{dtypes[name]}')" for name, x in feed.items()}
    )


def script(imports: list[str], body: list[str]) -> str:
    numpy = ["import numpy as np"] * any("np." in line for line in body)
    return "\n".join([*numpy, *imports, "", *body]) + "\n"
