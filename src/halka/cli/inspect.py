"""halka inspect"""

from dataclasses import asdict, dataclass, field

from rich.console import Group
from rich.text import Text

from halka.calibration import Batch, to_batch
from halka.cli.screen import Answer
from halka.cli.subjects import open_subject, output_folder
from halka.errors import DataError, HalkaError
from halka.layers import LayerSummary, summarize
from halka.measure.layers import list_layers, summarize_groups
from halka.measure.results import GroupSummary, Totals
from halka.report import Report
from halka.report.listing import render_groups, render_layers
from halka.report.terminal import bullets, render_reasons, shapes_text, title
from halka.steps.example import example_for
from halka.tasks import Task

# Groups are found on a small input; but on more than one sample, or the batch axis could pass for another.
_TRACED_SAMPLES, _TRACED_TOKENS = 2, 16


@dataclass
class Findings:
    model: str
    task: str
    layers: list[LayerSummary]
    inputs: dict[str, list[int]] | None = None  # the shapes that FLOPs were counted on
    groups: list[GroupSummary] | None = None
    left_in_float: dict[str, str] = field(default_factory=dict)
    frozen: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def run(model: str, trust: bool) -> Answer:
    folder = output_folder(model)
    found = _of_report(Report.load(folder)) if folder else _of_model(open_subject(model, trust))
    groups = None if found.groups is None else [group.model_dump() for group in found.groups]
    totals = Totals.of(found.layers).model_dump() | {"bytes": sum(layer.bytes for layer in found.layers)}
    counted = found.inputs and f"FLOPs are for one sample of an input of {shapes_text(found.inputs)}."
    heading = "The original's groups" if folder else "Groups"
    listed = {group.writers[0] for group in found.groups or () if group.frozen}
    view = Group(
        title(found.model, found.task),
        "",
        render_layers(found.layers),
        *([Text(), Text(counted)] if counted else []),
        *([] if found.groups is None else render_groups(found.groups, heading)),
        *render_reasons(
            "Not pruned", {name: why for name, why in found.frozen.items() if name not in listed}
        ),
        *render_reasons("Left in float", found.left_in_float),
        *bullets("Notes", found.notes),
    )
    return Answer(asdict(found) | totals | {"groups": groups}, view)


def _of_report(report: Report) -> Findings:
    inputs = report.timing.inputs if Totals.of(report.layers).flops is not None else None
    notes = ["The report lists no prunable groups. To see them, inspect the original model."]
    return Findings(
        report.model,
        report.task,
        report.layers,
        inputs,
        report.groups,
        report.left_in_float,
        report.frozen,
        notes if report.groups is None else [],
    )


def _of_model(task: Task) -> Findings:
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
        return Findings(task.name, task.kind, summarize(model), notes=[note])
    groups, why_not = summarize_groups(model, traced)
    inputs = {name: list(tensor.shape) for name, tensor in counted.tensors.items()}
    return Findings(task.name, task.kind, layers, inputs, groups, notes=notes + why_not)


def _guess(task: Task) -> Batch:
    try:
        return example_for(task.model)
    except DataError as error:
        raise DataError(
            "Compress it with --data and a recipe that prunes, and inspect that folder."
        ) from error
