"""halka inspect"""

from dataclasses import asdict

from rich.console import Group

from halka.cli.screen import Answer
from halka.cli.subjects import open_subject, output_folder
from halka.layers import summarize
from halka.report import Report
from halka.report.terminal import render_layers, render_left_in_float, title


def run(model: str, trust: bool) -> Answer:
    if folder := output_folder(model):
        report = Report.load(folder)
        name, kind, layers, left_in_float = report.model, report.task, report.layers, report.left_in_float
    else:
        task = open_subject(model, trust)
        name, kind, layers, left_in_float = task.name, task.kind, summarize(task.model), {}
    result = {
        "model": name,
        "task": kind,
        "parameters": sum(layer.parameters for layer in layers),
        "bytes": sum(layer.bytes for layer in layers),
        "layers": [asdict(layer) for layer in layers],
        "left_in_float": left_in_float,
    }
    return Answer(
        result, Group(title(name, kind), "", render_layers(layers), *render_left_in_float(left_in_float))
    )
