"""Running a model and its reference over evaluation data."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from halka.calibration import Batch, Forward
from halka.errors import DataError, HalkaError, brief
from halka.graph import named_outputs, without_cache
from halka.pipeline.data import EvalData
from halka.progress import stage, track
from halka.targets.onnx import Runner
from halka.tasks import Task
from halka.tasks.metrics import Metric, Outputs, Predictor, Quality, Tally, class_ids, label_of, user_score


@contextmanager
def inferring(model: nn.Module) -> Iterator[None]:
    """Eval mode without gradients; each module's own mode comes back afterwards."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        model.eval()
        with torch.no_grad():
            yield
    finally:
        for module, training in modes:
            module.training = training


def as_exported(model: nn.Module, batch: Batch) -> Batch:
    """The call that a file stands for: the model's own, with no key-value cache."""
    return Batch(without_cache(model, batch.inputs), batch.label) if batch.inputs else batch


def run_module(model: nn.Module, batch: Batch) -> Any:
    try:
        with inferring(model):
            return as_exported(model, batch).run(model)
    except HalkaError:
        raise
    except Exception as error:
        shapes = ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in batch.tensors.items())
        raise DataError(f"The model fails on the input {shapes}: {brief(error)}") from error


def module_predictor(model: nn.Module) -> Predictor:
    return lambda batch: named_outputs(run_module(model, batch))


def file_predictor(runner: Runner) -> Predictor:
    return lambda batch: runner(batch.tensors)


def check_evaluation(task: Task, data: EvalData) -> None:
    """Read the evaluation data through, so that a fault in it shows before the model is compressed."""
    shapes = set()
    for batch in track(data.batches(), "Checking the evaluation data", data.length):
        shape = tuple((name, tensor.ndim, tensor.dtype) for name, tensor in batch.tensors.items())
        if shape not in shapes:
            shapes.add(shape)
            run_module(task.model, batch)
        label = label_of(batch)
        ids = None if label is None else class_ids(label, batch.size)
        if ids is not None and task.labels and 1 < len(task.labels) <= ids.max():
            raise DataError(
                f"The evaluation data has the label {int(ids.max())}, but the model's classes are numbered "
                f"0 to {len(task.labels) - 1}."
            )
    if not shapes:
        raise DataError("The evaluation data has no batches.")


class Evaluation:
    """Compares files with the original model. Making one checks the data, and scores the original."""

    def __init__(
        self, task: Task, data: EvalData, metric: Metric | None, example: Batch, forward: Forward | None
    ) -> None:
        self.task, self.data, self.metric, self.forward = task, data, metric, forward
        self.original = module_predictor(task.model)
        if metric is None:
            check_evaluation(task, data)
        else:
            self.like = run_module(task.model, example)
            self.original_score = self._score(metric, self.original, "Scoring the original")

    def measure(self, predictor: Predictor) -> tuple[Quality, list[str]]:
        """The quality of `predictor` beside the original's, and notes on it."""
        tally = Tally(self.task.kind, self.data.pair_scores if self.metric is None else None)

        def compare(batch: Batch) -> Outputs:
            outputs = predictor(batch)
            tally.add(batch, outputs, self.original(batch))
            return outputs

        if self.metric is None:
            for batch in track(self.data.batches(), "Evaluating", self.data.length):
                compare(batch)
            return tally.result(), sorted(tally.notes)
        # Only the metric knows how to read its data, so agreement is taken on what it asks to predict.
        score = self._score(self.metric, compare, "Evaluating")
        quality = tally.result()
        quality.scores["metric"], quality.reference_scores["metric"] = score, self.original_score
        return quality, sorted(tally.notes)

    def _score(self, metric: Metric, predictor: Predictor, description: str) -> float:
        with stage(description):
            return user_score(metric, self.data.source, predictor, self.task.model, self.like, self.forward)
