"""Size, latency and peak memory of exported files."""

import gzip
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import torch
from torch import Tensor, nn

from halka.backends.backend import Backend
from halka.backends.runner import InputShapes, LibraryRunner, Runner
from halka.calibration import Batch
from halka.calibration.calling import inferring, on_cpu, timed_call, torch_threads
from halka.errors import ExportError
from halka.measure.latency import ROUNDS, time_calls
from halka.measure.results import Latency, Measurement, Throughput, Timing
from halka.progress import track

_MOST_AT_ONCE = 2 * 10**9  # bytes of files
_BATCH_AXIS = re.compile(r"batch|.+_batch_0")
# Pieces are compressed apart, so that threads share the work. Joined, they are a valid gzip file.
_PIECE = 8 << 20


def measure(
    files: Sequence[tuple[LibraryRunner, Batch]], modules: Sequence[tuple[nn.Module, Batch]], threads: int
) -> tuple[list[Measurement], list[Latency]]:
    """Measure each file on its batch. The modules are timed in PyTorch, in the same rounds."""
    timed = [file for file in files if file[0].multiplications is None]
    latencies, rates = time_runners(timed, modules, threads) if timed or modules else ([], [])
    times = {runner: (latencies[at], rates[at]) for at, (runner, _) in enumerate(timed)}
    measurements = []
    for runner, batch in track(files, "Measuring size and memory"):
        _close(files)
        memory, (latency, rate) = runner.memory(batch), times.get(runner, (None, None))
        measurements.append(
            Measurement(
                bytes=runner.bytes,
                gzip_bytes=gzip_bytes(runner.files, threads),
                latency=latency,
                working_memory_bytes=memory.working if memory else None,
                peak_memory_bytes=memory.process if memory else None,
                tokens_per_second=rate,
                multiplications=runner.multiplications,
            )
        )
    return measurements, latencies[len(timed) :]


def _close(files: Sequence[tuple[LibraryRunner, Batch]]) -> None:
    for runner, _ in files:
        runner.close()


def working_memory(runner: Runner, batch: Batch) -> int:
    if (memory := runner.memory(batch)) is None:
        raise ExportError(
            "Working memory cannot be measured here, so max_memory cannot be kept to: a new process failed "
            "to run the file and tell its peak. That takes enough memory, and for the target torch "
            "a model whose class another process can import."
        )
    return memory.working


def timing_of(batch: Batch, threads: int, backend: Backend) -> Timing:
    shapes = {name: list(value.shape) for name, value in batch.tensors.items()}
    return Timing(inputs=shapes, threads=threads, runtime=backend.label)


def time_runners(
    files: Sequence[tuple[LibraryRunner, Batch]],
    modules: Sequence[tuple[nn.Module, Batch]],
    threads: int,
    rounds: int = ROUNDS,
) -> tuple[list[Latency], list[Throughput | None]]:
    """The latencies of the files and then of the modules, and the rates of files with a KV cache.

    Very large files are timed one after the other, so that they are not in memory together.
    """
    if len(files) > 1 and sum(runner.bytes for runner, _ in files) > _MOST_AT_ONCE:
        alone = []
        for file in files:
            _close(files)
            alone.append(time_runners([file], modules if file is files[-1] else [], threads, rounds))
        return [x for latencies, _ in alone for x in latencies], [x for _, rates in alone for x in rates]
    calls, steps = [], {}
    for index, (runner, batch) in enumerate(files):
        calls.append(runner.timed(batch))
        if step := runner.timed_step(batch):
            steps[index] = step
    with ExitStack() as stack:
        stack.enter_context(torch_threads(threads))
        for module, batch in modules:
            stack.enter_context(inferring(module := on_cpu(module)))
            calls.append(timed_call(module, batch, in_steps=all(runner.caches for runner, _ in files)))
        latencies = time_calls([*calls, *steps.values()], rounds)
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


def gzip_bytes(files: Sequence[Path], threads: int = 1) -> int:
    """The size of the files after gzip at its default level."""
    pieces = [(file, start) for file in files for start in range(0, file.stat().st_size, _PIECE)]
    with ThreadPoolExecutor(threads) as pool:
        return sum(pool.map(lambda piece: _gzip_piece(*piece), pieces))


def _gzip_piece(file: Path, start: int) -> int:
    with file.open("rb") as stream:
        stream.seek(start)
        return len(gzip.compress(stream.read(_PIECE), compresslevel=6))
