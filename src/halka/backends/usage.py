"""The lines of Python that run an exported file: what all backends' have in common."""

from typing import NamedTuple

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


def script(imports: list[str], body: list[str]) -> str:
    numpy = ["import numpy as np"] * any("np." in line for line in body)
    return "\n".join([*numpy, *imports, "", *body]) + "\n"
