"""Size, latency and peak memory of exported files."""

import re
from collections.abc import Sequence
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from halka.calibration import Batch
from halka.errors import ExportError
from halka.progress import track
from halka.report.latency import time_calls
from halka.report.schema import Latency, Measurement, Throughput, Timing
from halka.report.sizes import disk_bytes, gzip_bytes
from halka.targets.pytorch.eager import inferring, on_cpu, timed_call, torch_threads
from halka.targets.runtime import InputShapes, Runner, Runtime

_BATCH_AXIS = re.compile(r"batch|.+_batch_0")


def measure(
    files: Sequence[tuple[Runner, Batch]], modules: Sequence[tuple[nn.Module, Batch]], threads: int
) -> tuple[list[Measurement], list[Latency]]:
    """Measure each file on its batch. The modules are timed in PyTorch, in the same rounds."""
    latencies, rates = time_runners(files, modules, threads)
    measurements = []
    for index, (runner, batch) in enumerate(track(files, "Measuring size and memory")):
        parts, memory = runner.files, runner.memory(batch)
        measurements.append(
            Measurement(
                bytes=disk_bytes(parts),
                gzip_bytes=gzip_bytes(parts, threads),
                latency=latencies[index],
                working_memory_bytes=memory.working if memory else None,
                peak_memory_bytes=memory.process if memory else None,
                tokens_per_second=rates[index],
            )
        )
    return measurements, latencies[len(files) :]


def working_memory(runner: Runner, batch: Batch) -> int:
    if (memory := runner.memory(batch)) is None:
        raise ExportError(
            "Working memory cannot be measured here, so max_memory cannot be kept to: a new process failed "
            "to run the file and tell its peak. That takes Linux or macOS, enough memory, and for the target "
            "torch a model whose class another process can import."
        )
    return memory.working


def timing_of(batch: Batch, threads: int, runtime: Runtime) -> Timing:
    shapes = {name: list(value.shape) for name, value in batch.tensors.items()}
    return Timing(inputs=shapes, threads=threads, runtime=runtime.label)


def time_runners(
    files: Sequence[tuple[Runner, Batch]], modules: Sequence[tuple[nn.Module, Batch]], threads: int
) -> tuple[list[Latency], list[Throughput | None]]:
    """The latencies of the files and then of the modules, and the rates of files with a key-value cache."""
    calls, steps = [], {}
    for index, (runner, batch) in enumerate(files):
        runner(batch)  # explains a shape that the file does not take
        calls.append(runner.timed(batch))
        if step := runner.timed_step(batch):
            steps[index] = step
    with ExitStack() as stack:
        stack.enter_context(torch_threads(threads))
        for module, batch in modules:
            stack.enter_context(inferring(module := on_cpu(module)))
            calls.append(timed_call(module, batch))
        latencies = time_calls([*calls, *steps.values()])
    rates: list[Throughput | None] = [None] * len(files)
    for index, last in zip(steps, latencies[len(calls) :], strict=True):
        rows, tokens = files[index][1].tensors["input_ids"].shape
        prompt = 1000 * rows * tokens / latencies[index].median_ms
        rates[index] = Throughput(prompt=prompt, generation=1000 * rows / last.median_ms)
    return latencies[: len(calls)], rates


def resize_inputs(inputs: dict[str, Tensor], shapes: InputShapes, batch_size: int) -> dict[str, Tensor]:
    """Cut or repeat `inputs` to `batch_size` along the axes that a file with `shapes` calls "batch"."""
    resized = dict(inputs)
    for name, shape in shapes.items():
        for axis, size in enumerate(shape):
            if name in inputs and _BATCH_AXIS.fullmatch(str(size)):
                rows = torch.arange(batch_size) % inputs[name].shape[axis]
                resized[name] = inputs[name].cpu().index_select(axis, rows)
    return resized
