"""ExecuTorch's own XNNPACK quantizer, used as its documentation says, with a scale for each channel."""

from pathlib import Path

import numpy as np
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
from executorch.backends.xnnpack.utils.configs import get_transform_passes, get_xnnpack_edge_compile_config
from executorch.exir import to_edge_transform_and_lower
from executorch.extension.pybindings.portable_lib import _unsafe_reset_threadpool
from executorch.runtime import Runtime
from feeds import Feed
from place import THREADS
from runtimes import Predict
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

_unsafe_reset_threadpool(THREADS)


class _Logits(nn.Module):
    def __init__(self, model: nn.Module, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        output = self.model(**dict(zip(self.names, inputs, strict=True)))
        return output if isinstance(output, torch.Tensor) else output[0]


def _tensors(feed: Feed) -> tuple[torch.Tensor, ...]:
    """With plain strides, also where a size is 1."""
    return tuple(torch.tensor(value.ravel()).view(value.shape) for value in feed.values())


@torch.no_grad()
def write(model: nn.Module, example: Feed, calibration: list[Feed] | None, path: Path) -> None:
    """For the example's shape alone, its fastest way. Without calibration, activations are dynamic."""
    inputs = _tensors(example)
    config = xnnpack.get_symmetric_quantization_config(is_per_channel=True, is_dynamic=calibration is None)
    graph = torch.export.export(_Logits(model, list(example)).eval(), inputs).module()
    quantizer = xnnpack.XNNPACKQuantizer().set_global(config)
    if calibration is None:  # this step is for static additions, and turns a mask's indices into floats
        quantizer.transform_for_annotation = lambda model: model
    observed = prepare_pt2e(graph, quantizer)
    for feed in calibration or [example]:
        observed(*_tensors(feed))
    edge = to_edge_transform_and_lower(
        torch.export.export(convert_pt2e(observed), inputs),
        transform_passes=get_transform_passes(),
        partitioner=[XnnpackPartitioner()],
        compile_config=get_xnnpack_edge_compile_config(),
    )
    path.write_bytes(edge.to_executorch().buffer)


def executorch(path: Path, like: Feed | None = None) -> Predict:
    """With `like`, shorter texts are padded to its length."""
    forward = Runtime.get().load_program(path).load_method("forward")

    def predict(feed: Feed) -> np.ndarray:
        if like is not None:
            feed = {
                k: np.pad(x, [(0, a - b) for a, b in zip(like[k].shape, x.shape, strict=True)])
                for k, x in feed.items()
            }
        return forward.execute(_tensors(feed))[0].numpy()

    return predict
