"""`bench`: size, latency and memory, side by side."""

import os
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from halka.api import programs
from halka.api.models import check_counts
from halka.api.subjects import ExportedModel, Model, Subject, share_length
from halka.backends.backend import Backend, ExportOptions, Extent
from halka.backends.runner import LibraryRunner
from halka.backends.table import DEFAULT_BACKEND, get_backend
from halka.calibration import Batch, to_batch
from halka.errors import DataError, HalkaError, warn
from halka.files import staged_file
from halka.lifting import Ports
from halka.lifting.examples import made_up
from halka.measure.costs import measure, resize_inputs, timing_of
from halka.measure.machine import this_machine
from halka.measure.profile import Profile
from halka.pipeline.destination import Result
from halka.progress import showing_in_notebooks, stage
from halka.report import Report
from halka.report.findings import Benched, Benchmark
from halka.scratch import long_work, scratch_folder
from halka.search.profiling import make_profile
from halka.tasks import Task


@long_work()
@showing_in_notebooks()
def bench(
    *models: Model,
    batch_size: int = 1,
    seq_len: int | None = None,
    threads: int | None = None,
    target: str | None = None,
    save_profile: str | os.PathLike[str] | None = None,
    trust: bool = False,
) -> Benchmark:
    """Measure the exported files of results and output folders. Any other model is exported first.

    Args:
        batch_size, seq_len: The batch, and the tokens, to time.
        threads: The runtime's. By default, as many as PyTorch uses.
        target: The runtime for those other models. By default the first result's or folder's, or "onnx".
        save_profile: A file for this machine's timing tables, which `compress` takes as `profile`.
        trust: Allow remote code, and files that can unpickle.
    """
    check_counts(batch_size=batch_size, seq_len=seq_len, threads=threads)
    if not models and save_profile is None:
        raise HalkaError("Name a model or a folder to measure, or give --save-profile FILE.")
    subjects, threads = list(map(Subject.of, models)), threads or torch.get_num_threads()
    target = target or next((each.report.target for each in models if isinstance(each, Result)), None)
    program = next((each.program[0] for each in subjects if each.program), None)
    if (asked := program or (get_backend(target) if target else DEFAULT_BACKEND)).program:
        kernels = asked.target.kernels
        if save_profile or program is None:
            raise HalkaError(
                f"{kernels} has no profile, and times a float model only beside one of its files."
            )
        if batch_size != 1:
            raise DataError(f"{kernels} is timed on one text at a time. Leave out --batch-size.")
        return programs.bench(asked, subjects, seq_len, threads, trust)
    if save_profile is not None:
        _check_profile_path(save_profile := Path(save_profile))
    tasks = [subject.open(trust, threads) for subject in subjects]
    files = (task.model.backend for task in tasks if isinstance(task.model, ExportedModel))
    backend = asked if target else next(files, asked)
    if save_profile is not None and not backend.predicts_time:
        raise HalkaError(f"{backend.target.kernels} has no profile: its files are not timed.")
    threads = backend.start(threads)
    share_length(tasks, seq_len)
    names = [subject.name for subject in subjects]
    calls = list(zip(tasks, _batches(names, tasks, batch_size, seq_len), strict=True))
    found = Benchmark(
        models=_side_by_side(names, calls, backend, threads) if calls else [], machine=this_machine()
    )
    if save_profile is not None:
        floats = [(task.model, batch) for task, batch in calls if not isinstance(task.model, ExportedModel)]
        make_profile(backend, threads, floats).save(save_profile)
        found.profile = str(save_profile)
    return found


def _check_profile_path(path: Path) -> None:
    """Before the timing, which takes a while."""
    if path.is_file() and path.stat().st_size:
        try:
            Profile.load(path)
        except HalkaError:
            raise HalkaError(
                f"{path} is not a halka profile, so it is not replaced. Use another name."
            ) from None
    with staged_file(path):
        pass


def _batches(models: list[str], tasks: list[Task], batch_size: int, seq_len: int | None) -> Iterator[Batch]:
    examples = [_example(task, batch_size, seq_len) for task in tasks]
    # An ONNX file is timed as the result that was made from it was.
    known = [
        (task.ports, each) for task, each in zip(tasks, examples, strict=True) if task.ports and task.shapes
    ]
    examples = [
        next((x for ports, x in known if ports == task.ports), own)
        for task, own in zip(tasks, examples, strict=True)
    ]
    for subject, task, own in zip(models, tasks, examples, strict=True):
        if (inputs := own or next(filter(None, examples), None)) is None:
            raise DataError(
                f"halka cannot tell what inputs {subject} takes. Compress it with --data, and "
                "bench it beside that output folder."
            )
        yield Batch(inputs) if isinstance(task.model, ExportedModel) else to_batch(task.model, inputs)


def _side_by_side(
    models: list[str], subjects: list[tuple[Task, Batch]], usual: Backend, threads: int
) -> list[Benched]:
    """`usual` runs the float models."""
    backends = [
        task.model.backend if isinstance(task.model, ExportedModel) else usual for task, _ in subjects
    ]
    files, modules = [], {}
    with scratch_folder() as scratch:
        for index, (task, batch) in enumerate(subjects):
            if isinstance(task.model, ExportedModel):
                files.append((task.model.runner, batch))
                continue
            folder, tokens = scratch / str(index), batch.tensors.get("input_ids")
            options = ExportOptions.of(
                task, threads, Extent(batch.size, None if tokens is None else tokens.shape[-1])
            )
            with stage(f"Exporting {models[index]}"):
                for note in usual.export(task, task.model, folder, batch, options).notes:
                    warn(note)
            runner = usual.open(folder, threads, task.model)
            assert isinstance(runner, LibraryRunner)
            files.append((runner, batch))
            if not usual.eager and runner.multiplications is None:
                modules[index] = task.model, batch
        measurements, latencies = measure(files, list(modules.values()), threads)

    pytorch = dict(zip(modules, latencies, strict=True))
    timings = [timing_of(batch, threads, each) for (_, batch), each in zip(files, backends, strict=True)]
    return [
        Benched(model=name, pytorch_latency=pytorch.get(at), timing=timings[at], **dict(measurements[at]))
        for at, name in enumerate(models)
    ]


def _like(ports: Ports, shapes: dict[str, list[int]], rows: int) -> dict[str, Tensor]:
    sized = {name: port.sized(shapes[name]) for name, port in ports.items()}
    return made_up(sized, rows, next(iter(shapes.values()))[-1])


def _example(task: Task, batch_size: int, seq_len: int | None) -> dict[str, Tensor] | None:
    """The task's standard input; for a file of plain arrays, the shapes it was first timed on."""
    file = task.model.runner if isinstance(task.model, ExportedModel) else None
    if file is None or not file.dtypes:
        return task.example(batch_size, seq_len)
    if task.modality != "array" and (standard := task.example(batch_size, seq_len)):
        return standard
    if task.ports:
        timed = Report.load(file.path.parent).timing.inputs if task.shapes else None
        return (
            task.example(batch_size, seq_len)
            if timed is None or seq_len
            else _like(task.ports, timed, batch_size)
        )
    shapes, generator = Report.load(file.path.parent).timing.inputs, torch.Generator().manual_seed(0)
    inputs = {
        name: torch.rand(shapes[name], generator=generator)
        if dtype.is_floating_point
        else torch.full(shapes[name], int("attention_mask" in name))
        for name, dtype in file.dtypes.items()
    }
    return resize_inputs(inputs, file.shapes(Batch(inputs)), batch_size)
