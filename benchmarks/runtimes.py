"""Running and timing: each runtime as a function from a feed to the first output, and halka's command."""

import datetime
import os
import subprocess
import sys
import time
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from feeds import Feed

from halka.measure.latency import ROUNDS, time_calls
from halka.measure.machine import this_machine
from halka.measure.results import Latency
from halka.progress import track

THREADS = int(os.environ.get("OMP_NUM_THREADS", 2))
Predict = Callable[[Feed], np.ndarray]
# A process's peak memory starts at its parent's, so a small one stands between.
_GO_BETWEEN = """import resource, subprocess, sys
status = subprocess.call(sys.argv[1:], stdout=sys.stderr)
print(status, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""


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


def halka_command(*arguments: str | Path, environment: dict[str, str] | None = None) -> dict:
    """Runs it in a process of its own, so that its time and peak memory are its own."""
    started = time.monotonic()
    command = [sys.executable, "-c", _GO_BETWEEN, sys.executable, "-m", "halka", *arguments]
    status, peak = subprocess.check_output(command, env=environment).split()
    return {"seconds": time.monotonic() - started, "peak_bytes": 1024 * int(peak), "status": int(status)}


def circumstances(*peers: str) -> dict:
    """Where and when something was measured, with the versions of the `peers`' packages."""
    machine = this_machine().model_dump()
    machine["versions"] |= {name: version(name) for name in peers}
    return {"machine": machine, "threads": THREADS, "date": datetime.date.today().isoformat()}
