"""halka bench"""

import tempfile
from pathlib import Path

import torch
from rich.console import Group
from torch import Tensor

from halka.calibration import Batch, to_batch
from halka.cli import language
from halka.cli.screen import Answer
from halka.cli.subjects import ExportedModel, gguf_file, open_subject
from halka.errors import DataError, warn
from halka.progress import stage
from halka.report import Report
from halka.report.machine import this_machine
from halka.report.measure import measure, resize_inputs, timing_of
from halka.report.terminal import render_bench, render_throughput
from halka.targets.onnx.runtime import OnnxRunner
from halka.targets.runtimes import RUNTIMES
from halka.tasks import Task


def run(models: list[str], batch_size: int, seq_len: int | None, threads: int | None, trust: bool) -> Answer:
    threads = threads or torch.get_num_threads()
    if any(map(gguf_file, models)):
        if batch_size != 1:
            raise DataError("llama.cpp is timed on one text at a time. Leave out --batch-size.")
        return language.bench(models, seq_len, threads, trust)
    tasks = [open_subject(subject, trust, threads) for subject in models]
    examples = [_example(task, batch_size, seq_len) for task in tasks]
    runtimes = [task.model.runtime if isinstance(task.model, ExportedModel) else None for task in tasks]
    usual = next(filter(None, runtimes), RUNTIMES["onnx"])  # for the float models
    files, modules = [], {}
    with tempfile.TemporaryDirectory(prefix="halka-") as scratch:
        for index, task in enumerate(tasks):
            inputs = examples[index] or next(filter(None, examples), None)
            if inputs is None:
                raise DataError(
                    f"halka cannot tell what inputs {models[index]} takes. Compress it with --data, and "
                    "bench it beside that output folder."
                )
            if isinstance(task.model, ExportedModel):
                files.append((task.model.runner, Batch(inputs)))
                continue
            batch, file = to_batch(task.model, inputs), Path(scratch, f"{index}{usual.target.suffix}")
            with stage(f"Exporting {models[index]}"):
                for note in usual.export(task.model, file, batch, task.model).notes:
                    warn(note)
            files.append((usual.open(file, threads, task.model), batch))
            if not usual.eager:
                modules[index] = task.model, batch
        measurements, latencies = measure(files, list(modules.values()), threads)

    pytorch = dict(zip(modules, latencies, strict=True))
    timings = [
        timing_of(batch, threads, each or usual) for (_, batch), each in zip(files, runtimes, strict=True)
    ]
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
    """The task's standard input; for an ONNX file of plain arrays, the shapes it was first timed on."""
    file = task.model.runner if isinstance(task.model, ExportedModel) else None
    if task.modality != "array" or not isinstance(file, OnnxRunner):
        return task.example(batch_size, seq_len)
    runner, shapes = file.opened, Report.load(file.path.parent).timing.inputs
    generator = torch.Generator().manual_seed(0)
    inputs = {
        arg.name: torch.rand(shapes[arg.name], generator=generator)
        if "float" in arg.type
        else torch.full(shapes[arg.name], int("attention_mask" in arg.name))
        for arg in runner.session.get_inputs()
    }
    return resize_inputs(inputs, runner.shapes, batch_size)
