"""halka bench"""

from collections.abc import Iterator
from pathlib import Path

import torch
from rich.console import Group
from rich.text import Text
from torch import Tensor

from halka.backends.backend import Backend, ExportOptions, Extent
from halka.backends.runner import LibraryRunner
from halka.backends.table import DEFAULT_BACKEND, get_backend
from halka.calibration import Batch, to_batch
from halka.cli import programs
from halka.cli.screen import Answer
from halka.cli.subjects import ExportedModel, open_subject, program_file, share_length
from halka.errors import DataError, HalkaError, warn
from halka.files import staged_file
from halka.measure.costs import measure, resize_inputs, timing_of
from halka.measure.machine import this_machine
from halka.measure.profile import Profile
from halka.progress import stage
from halka.report import Report
from halka.report.terminal import machine_text, render_bench, render_throughput
from halka.scratch import scratch_folder
from halka.search.profiling import make_profile
from halka.tasks import Task


def run(
    models: list[str] | None,
    batch_size: int,
    seq_len: int | None,
    threads: int | None,
    target: str | None,
    save_profile: Path | None,
    trust: bool,
) -> Answer:
    models, threads = models or [], threads or torch.get_num_threads()
    if not models and save_profile is None:
        raise HalkaError("Name a model or a folder to measure, or give --save-profile FILE.")
    program = next((found[0] for found in map(program_file, models) if found), None)
    if (asked := program or (get_backend(target) if target else DEFAULT_BACKEND)).program:
        kernels = asked.target.kernels
        if save_profile or program is None:
            raise HalkaError(
                f"{kernels} has no profile, and times a float model only beside one of its files."
            )
        if batch_size != 1:
            raise DataError(f"{kernels} is timed on one text at a time. Leave out --batch-size.")
        return programs.bench(asked, models, seq_len, threads, trust)
    if save_profile is not None:
        _check_profile_path(save_profile)
    tasks = [open_subject(subject, trust, threads) for subject in models]
    files = (task.model.backend for task in tasks if isinstance(task.model, ExportedModel))
    backend = asked if target else next(files, asked)
    threads = backend.start(threads)
    share_length(tasks, seq_len)
    subjects = list(zip(tasks, _batches(models, tasks, batch_size, seq_len), strict=True))
    answer = _side_by_side(models, subjects, backend, threads) if models else None
    if save_profile is None:
        assert answer is not None
        return answer
    floats = [(task.model, batch) for task, batch in subjects if not isinstance(task.model, ExportedModel)]
    profile = make_profile(backend, threads, floats)
    profile.save(save_profile)
    device = profile.device
    where = machine_text(device.machine, threads, device.runtime)
    told = Text.assemble(
        "Wrote ", (str(save_profile), "bold"), f": {len(profile.entries)} timings of {where}."
    )
    data = answer.data if answer else {"models": [], "machine": device.machine.model_dump()}
    return Answer(data | {"profile": str(save_profile)}, Group(answer.view, "", told) if answer else told)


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
    for subject, task, own in zip(models, tasks, examples, strict=True):
        if (inputs := own or next(filter(None, examples), None)) is None:
            raise DataError(
                f"halka cannot tell what inputs {subject} takes. Compress it with --data, and "
                "bench it beside that output folder."
            )
        yield Batch(inputs) if isinstance(task.model, ExportedModel) else to_batch(task.model, inputs)


def _side_by_side(
    models: list[str], subjects: list[tuple[Task, Batch]], usual: Backend, threads: int
) -> Answer:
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
            runner = usual.open(task, folder, threads, task.model)
            assert isinstance(runner, LibraryRunner)
            files.append((runner, batch))
            if not usual.eager:
                modules[index] = task.model, batch
        measurements, latencies = measure(files, list(modules.values()), threads)

    pytorch = dict(zip(modules, latencies, strict=True))
    timings = [timing_of(batch, threads, each) for (_, batch), each in zip(files, backends, strict=True)]
    machine = this_machine()
    rows = [
        {
            "model": subject,
            **measurements[index].model_dump(),
            "pytorch_latency": pytorch[index].model_dump() if index in pytorch else None,
            "timing": timings[index].model_dump(),
        }
        for index, subject in enumerate(models)
    ]
    view = render_bench(models, measurements, pytorch, timings, machine)
    if any(each.tokens_per_second for each in measurements):
        view = Group(view, "", render_throughput(models, measurements))
    return Answer({"models": rows, "machine": machine.model_dump()}, view)


def _example(task: Task, batch_size: int, seq_len: int | None) -> dict[str, Tensor] | None:
    """The task's standard input; for a file of plain arrays, the shapes it was first timed on."""
    file = task.model.runner if isinstance(task.model, ExportedModel) else None
    if task.modality != "array" or file is None or not file.dtypes:
        return task.example(batch_size, seq_len)
    shapes, generator = Report.load(file.path.parent).timing.inputs, torch.Generator().manual_seed(0)
    inputs = {
        name: torch.rand(shapes[name], generator=generator)
        if dtype.is_floating_point
        else torch.full(shapes[name], int("attention_mask" in name))
        for name, dtype in file.dtypes.items()
    }
    return resize_inputs(inputs, file.shapes(Batch(inputs)), batch_size)
