"""Size, latency and peak memory of exported files."""

import copy
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from halka.calibration import Batch
from halka.graph import call
from halka.progress import track
from halka.report.latency import time_calls
from halka.report.quality import as_exported, inferring
from halka.report.schema import Latency, Measurement, Throughput, Timing
from halka.report.sizes import disk_bytes, gzip_bytes, model_files
from halka.targets.onnx import Runner

Feed = dict[str, np.ndarray]

_BATCH_AXIS = re.compile(r"batch|.+_batch_0")


def measure(
    files: Sequence[tuple[Path, dict[str, Tensor]]], modules: Sequence[tuple[nn.Module, Batch]], threads: int
) -> tuple[list[Measurement], list[Latency]]:
    """Measure each file on its inputs. The modules are timed in PyTorch, in the same rounds."""
    feeds, latencies, rates = _time(files, modules, threads)
    measurements = []
    for index, (path, _) in enumerate(track(files, "Measuring size and memory")):
        parts = model_files(path)
        measurements.append(
            Measurement(
                bytes=disk_bytes(parts),
                gzip_bytes=gzip_bytes(parts, threads),
                latency=latencies[index],
                peak_memory_bytes=peak_memory(path, feeds[index], threads),
                tokens_per_second=rates[index],
            )
        )
    return measurements, latencies[len(files) :]


@contextmanager
def torch_threads(threads: int | None) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(threads or before)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def timing_of(inputs: dict[str, Tensor], threads: int) -> Timing:
    shapes = {name: list(value.shape) for name, value in inputs.items()}
    return Timing(inputs=shapes, threads=threads)


def peak_memory(path: Path, feed: Feed, threads: int) -> int | None:
    """Peak resident bytes of a new process that runs the file; None where the system doesn't tell.

    `feed` is in the order of the file's inputs.
    """
    with tempfile.TemporaryDirectory(prefix="halka-") as scratch:
        arrays = Path(scratch, "feed.npz")
        np.savez(arrays, *feed.values())
        probe = Path(__file__).with_name("probe.py")
        command = [sys.executable, "-P", str(probe), str(path), str(arrays), str(threads)]
        child = subprocess.run(command, capture_output=True, text=True, check=False)
    return int(child.stdout.split()[-1]) if child.returncode == 0 else None


def _time(
    files: Sequence[tuple[Path, dict[str, Tensor]]], modules: Sequence[tuple[nn.Module, Batch]], threads: int
) -> tuple[list[Feed], list[Latency], list[Throughput | None]]:
    feeds, calls, steps = [], [], {}
    for index, (path, inputs) in enumerate(files):
        runner = Runner(path, threads)
        runner(inputs)  # explains a shape that the file does not take
        feeds.append(runner.feed(inputs))
        calls.append(partial(runner.session.run, None, feeds[-1]))
        if runner.caches:
            steps[index] = _last_step(runner, feeds[-1])
    with ExitStack() as stack:
        stack.enter_context(torch_threads(threads))
        for module, batch in modules:
            if any(parameter.device.type != "cpu" for parameter in module.parameters()):
                module = copy.deepcopy(module).cpu()
            stack.enter_context(inferring(module))
            calls.append(partial(call, module, as_exported(module, batch.map(_on_cpu)).inputs))
        latencies = time_calls([*calls, *steps.values()])
    rates: list[Throughput | None] = [None] * len(files)
    for index, step in zip(steps, latencies[len(calls) :], strict=True):
        rows, tokens = feeds[index]["input_ids"].shape
        prompt = 1000 * rows * tokens / latencies[index].median_ms
        rates[index] = Throughput(prompt=prompt, generation=1000 * rows / step.median_ms)
    return feeds, latencies[: len(calls)], rates


def _last_step(runner: Runner, feed: Feed) -> Callable[[], object]:
    """A call that runs the feed's last token alone, on the cache of those before it."""
    _, *present = runner.session.run(None, feed)
    pasts = [name for name in feed if name.startswith("past_key_values")]
    step = {name: feed[name][:, -1:] for name in ("input_ids", "position_ids")}
    step |= {name: cache[:, :, :-1].copy() for name, cache in zip(pasts, present, strict=True)}
    return partial(runner.session.run, None, feed | step)


def _on_cpu(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", copy=True)  # a copy, since some models write to their inputs


def resize_inputs(
    inputs: dict[str, Tensor], shapes: dict[str, list[int | str]], batch_size: int
) -> dict[str, Tensor]:
    """Cut or repeat `inputs` to `batch_size` along the axes that a file with `shapes` calls "batch"."""
    resized = dict(inputs)
    for name, shape in shapes.items():
        for axis, size in enumerate(shape):
            if name in inputs and _BATCH_AXIS.fullmatch(str(size)):
                rows = torch.arange(batch_size) % inputs[name].shape[axis]
                resized[name] = inputs[name].cpu().index_select(axis, rows)
    return resized
