"""`inspect`: a model's layers and their costs, and its prunable groups."""

from pathlib import Path
from typing import Any

from torch import nn

from halka.api.subjects import Model, Subject
from halka.calibration import Batch, to_batch
from halka.errors import DataError, HalkaError
from halka.layers import LayerSummary, summarize
from halka.lifting import Ports, ports_of, read_onnx
from halka.lifting.files import sign_of_quantization, stored_weights
from halka.measure.layers import list_layers, summarize_groups
from halka.measure.results import Totals
from halka.pipeline.destination import Result
from halka.report import Report
from halka.report.findings import Inspection
from halka.scratch import long_work
from halka.steps.example import example_for
from halka.tasks import Task
from halka.tasks.loading import lifted

# Groups are found on a small input; but on more than one sample, or the batch axis could pass for another.
_TRACED_SAMPLES, _TRACED_TOKENS = 2, 16


@long_work()
def inspect(model: Model, *, trust: bool = False) -> Inspection:
    """List the layers of a module, a name, a `Result` or a folder, and the groups that can be pruned."""
    if isinstance(model, Result):
        return _of_report(model.report)
    subject = Subject.of(model)
    if subject.folder:
        return _of_report(Report.load(subject.folder))
    task = subject.open(trust, open_onnx=_open_onnx)
    if isinstance(file := task.model, _QuantizedFile):
        note = f"The file is already quantized: it has {file.sign}. FLOPs and prunable groups are not listed."
        return _inspection(task.name, task.kind, file.layers, notes=[note])
    return _of_model(task, subject.name if subject.owner else task.name)


class _QuantizedFile(nn.Module):
    """An ONNX file whose weights are listed as they are stored, so that it need not be lifted."""

    def __init__(self, sign: str, layers: list[LayerSummary]) -> None:
        super().__init__()
        self.sign, self.layers = sign, layers


def _open_onnx(path: Path) -> tuple[nn.Module, Ports]:
    if sign := sign_of_quantization(file := read_onnx(path)):
        return _QuantizedFile(sign, stored_weights(file)), ports_of(file.graph)
    del file  # or its weights would be in memory twice
    return lifted(path)


def _inspection(model: str, task: str, layers: list[LayerSummary], **more: Any) -> Inspection:
    totals: dict[str, Any] = dict(Totals.of(layers), bytes=sum(layer.bytes for layer in layers))
    return Inspection(model=model, task=task, layers=layers, **totals, **more)


def _of_report(report: Report) -> Inspection:
    notes = ["The report lists no prunable groups. To see them, inspect the original model."]
    found = _inspection(
        report.model,
        report.task,
        report.layers,
        inputs=None if report.totals.flops is None else report.timing.inputs,
        groups=report.groups,
        left_in_float=report.left_in_float,
        frozen=report.frozen,
        notes=notes if report.groups is None else [],
    )
    found._of_output = True
    return found


def _of_model(task: Task, name: str) -> Inspection:
    model, notes = task.model, []
    try:
        if (standard := task.example()) is not None:
            counted, traced = (
                to_batch(model, each) for each in (standard, task.example(_TRACED_SAMPLES, _TRACED_TOKENS))
            )
        else:
            counted = traced = _guess(task)
            notes.append("The input's shape is a guess, from the model's first layer.")
        layers = list_layers(model, counted)
    except HalkaError as error:
        note = (
            f"FLOPs and prunable groups are not known, for want of an input that the model runs on. {error}"
        )
        return _inspection(name, task.kind, summarize(model), notes=[note])
    groups, why_not = summarize_groups(model, traced)
    inputs = {name: list(tensor.shape) for name, tensor in counted.tensors.items()}
    return _inspection(name, task.kind, layers, inputs=inputs, groups=groups, notes=notes + why_not)


def _guess(task: Task) -> Batch:
    try:
        return example_for(task.model)
    except DataError as error:
        raise DataError(
            "Compress it with --data and a recipe that prunes, and inspect that folder."
        ) from error
