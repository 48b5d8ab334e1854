"""halka predict"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.text import Text

from halka.api.programs import program_for
from halka.api.subjects import Subject, served
from halka.calibration.calling import torch_threads
from halka.cli.screen import Answer
from halka.tasks.causal_lm import NEW_TOKENS, CausalLM, continued
from halka.tasks.display import Prediction


def run(model: str, inputs: list[str], threads: int | None, trust: bool) -> Answer:
    results: list[dict[str, Any]] = []
    view: list[RenderableType] = []
    kind, predict = _predictor(model, threads, trust)
    with torch_threads(threads):
        for given in inputs:
            for fields, lines in predict(given):
                results.append({"input": given, **fields})
                view += [Text(given, "bold"), Padding.indent(Text("\n".join(lines)), 2)]
    return Answer({"model": model, "task": kind, "predictions": results}, Group(*view))


def _predictor(
    model: str, threads: int | None, trust: bool
) -> tuple[str, Callable[[str], Iterable[Prediction]]]:
    if runner := program_for(subject := Subject.of(model), threads):
        return CausalLM.kind, lambda given: [continued(runner.complete(given, NEW_TOKENS))]
    task = subject.open(trust, threads)
    return task.kind, partial(task.predict, served(task))
