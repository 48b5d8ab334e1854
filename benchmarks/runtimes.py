"""Running and timing: each runtime as a function from a feed to the first output."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from feeds import Feed
from place import THREADS

from halka.measure.latency import ROUNDS, time_calls
from halka.measure.results import Latency
from halka.progress import track

Predict = Callable[[Feed], np.ndarray]


def onnx_runtime(path: Path) -> Predict:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda feed: session.run(None, feed)[0]


def openvino_runtime(path: Path, like: Feed | None) -> Predict:
    """With `like`, the model is compiled for that shape alone, which is OpenVINO's fastest way."""
    import openvino

    core = openvino.Core()
    model = core.read_model(path)
    if like is not None:
        model.reshape({name: list(value.shape) for name, value in like.items()})
    # Without the precision hint, a CPU that has bf16 would use it for the layers left in float.
    hints = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": THREADS,
        "INFERENCE_PRECISION_HINT": "f32",
    }
    request = core.compile_model(model, "CPU", hints).create_infer_request()
    return lambda feed: request.infer(feed, share_inputs=True)[0]


def pytorch(model: torch.nn.Module) -> Predict:
    @torch.inference_mode()
    def predict(feed: Feed) -> np.ndarray:
        output = model(**{name: torch.from_numpy(value) for name, value in feed.items()})
        return (output if isinstance(output, torch.Tensor) else output[0]).numpy()

    return predict


def predict_all(name: str, runner: Predict, feeds: list[Feed]) -> np.ndarray:
    return np.concatenate([runner(feed) for feed in track(feeds, f"Evaluating {name}")])


def latencies(calls: dict[str, Callable[[], object]], rounds: int = ROUNDS) -> dict[str, Latency]:
    """The calls take turns."""
    return dict(zip(calls, time_calls(list(calls.values()), rounds), strict=True))


def median_ms(calls: dict[str, Callable[[], object]], rounds: int = ROUNDS) -> dict[str, float]:
    return {name: latency.median_ms for name, latency in latencies(calls, rounds).items()}
