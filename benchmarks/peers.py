"""The float baseline and the other quantizers, each at the best settings known for it."""

import copy
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import torch
from cases import Case
from feeds import Feed
from onnxruntime import quantization
from onnxruntime.transformers.optimizer import optimize_model
from runtimes import Predict, onnx_runtime, openvino_runtime, predict_all, pytorch

from halka.tasks import Task

# reduce_range keeps the sums of x86 CPUs without VNNI from saturating.
WEIGHTS = {"per_channel": True, "reduce_range": True, "weight_type": quantization.QuantType.QInt8}
# Not Conv, whose dynamic kernel is slower than float.
DYNAMIC_OPERATORS = ["MatMul", "Gather", "Attention", "EmbedLayerNormalization"]


@dataclass(frozen=True)
class Job:
    """One model, its calibration samples, and the folder that holds a folder for each method."""

    case: Case
    task: Task
    calibration: list[Feed]
    work: Path

    @property
    def float_file(self) -> Path:
        return self.file("fp32")

    def file(self, peer: str) -> Path:
        return self.work / peer / PEERS[peer].file

    def build(self, peer: str) -> dict:
        """Returns its size, and the time that it took."""
        (folder := self.work / peer).mkdir()
        started = time.perf_counter()
        PEERS[peer].build(self, self.file(peer))
        seconds = time.perf_counter() - started
        return {"seconds": seconds, "bytes": sum(file.stat().st_size for file in folder.iterdir())}

    def open(self, peer: str, like: Feed | None = None) -> Predict:
        return PEERS[peer].load(self, self.file(peer), like)


@dataclass(frozen=True)
class Peer:
    """`build` writes `file`. `load` opens it, and may be told the one shape that it will see."""

    file: str
    build: Callable[[Job, Path], None]
    load: Callable[[Job, Path, Feed | None], Predict] = lambda job, path, like: onnx_runtime(path)


def export_float(job: Job, path: Path) -> None:
    example = job.task.example(2, 16)
    torch.onnx.export(
        job.task.model,
        f=path,
        kwargs=example,
        input_names=list(example),
        dynamic_shapes=dict.fromkeys(example, _free_axes(job)),
        external_data=False,
        verbose=False,
    )


def _free_axes(job: Job) -> dict[int, str]:
    return {0: "batch", 1: "sequence"} if job.task.modality == "text" else {0: "batch"}


class FeedReader(quantization.CalibrationDataReader):
    def __init__(self, feeds: list[Feed]) -> None:
        self.feeds = iter(feeds)

    def get_next(self) -> Feed | None:
        return next(self.feeds, None)


def quantize_with_onnx_runtime(job: Job, path: Path) -> None:
    """Dynamic for transformers and static for CNNs, after `quant_pre_process`."""
    with tempfile.TemporaryDirectory() as scratch:
        prepared = Path(scratch, "prepared.onnx")
        # Its symbolic shape inference fails on torch.export's attention masks. Dynamic does not need it.
        quantization.quant_pre_process(job.float_file, prepared, skip_symbolic_shape=job.case.transformer)
        if job.case.transformer:
            quantization.quantize_dynamic(prepared, path, DYNAMIC_OPERATORS, **WEIGHTS)
        else:
            reader, activations = FeedReader(job.calibration), quantization.QuantType.QUInt8
            quantization.quantize_static(prepared, path, reader, activation_type=activations, **WEIGHTS)


def fuse_and_quantize_with_onnx_runtime(job: Job, path: Path) -> None:
    """Its transformer optimizer first, whose attention patterns match only a traced, eager export."""
    model, example = copy.deepcopy(job.task.model), job.task.example(2, 16)
    encoder = next(module for module in model.modules() if hasattr(module, "set_attn_implementation"))
    encoder.set_attn_implementation("eager")
    with tempfile.TemporaryDirectory() as scratch:
        traced, fused = (str(Path(scratch, name)) for name in ("traced.onnx", "fused.onnx"))
        axes = dict.fromkeys(example, _free_axes(job))
        torch.onnx.export(
            model,
            (),
            traced,
            kwargs=example,
            input_names=list(example),
            dynamic_axes=axes,
            opset_version=17,
            dynamo=False,
        )
        family = "bert" if job.task.modality == "text" else "vit"
        sizes = encoder.config.num_attention_heads, encoder.config.hidden_size
        optimize_model(traced, family, *sizes, opt_level=0).save_model_to_file(fused)
        untyped = {"DefaultTensorType": onnx.TensorProto.FLOAT}  # ONNX cannot infer a fused node's type
        quantization.quantize_dynamic(fused, path, DYNAMIC_OPERATORS, extra_options=untyped, **WEIGHTS)


def quantize_with_nncf(job: Job, path: Path) -> None:
    import nncf
    import openvino

    quantized = nncf.quantize(
        openvino.Core().read_model(job.float_file),
        nncf.Dataset(job.calibration),
        subset_size=len(job.calibration),
        model_type=nncf.ModelType.TRANSFORMER if job.case.transformer else None,
    )
    openvino.save_model(quantized, path, compress_to_fp16=False)


def quantize_with_torch(job: Job) -> torch.nn.Module:
    return torch.ao.quantization.quantize_dynamic(job.task.model, {torch.nn.Linear}, torch.qint8)


PEERS = {
    "fp32": Peer("model.onnx", export_float),
    "onnxruntime": Peer("model.onnx", quantize_with_onnx_runtime),
    "onnxruntime_fused": Peer("model.onnx", fuse_and_quantize_with_onnx_runtime),
    "nncf": Peer("model.xml", quantize_with_nncf, lambda job, path, like: openvino_runtime(path, like)),
    # Its file is a pickle, written only to be weighed: quantizing again takes a second.
    "quantize_dynamic": Peer(
        "model.pt",
        lambda job, path: torch.save(quantize_with_torch(job).state_dict(), path),
        lambda job, path, like: pytorch(quantize_with_torch(job)),
    ),
}


def run_peer(name: str, job: Job, feeds: list[Feed], example: Feed) -> tuple[dict, np.ndarray, Predict]:
    """Its size and time to build, its outputs, and a runner to time."""
    facts, fixed_shape = job.build(name), example if job.task.modality == "image" else None
    return facts, predict_all(name, job.open(name, fixed_shape), feeds), job.open(name, example)
