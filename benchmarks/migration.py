"""The calls of PyTorch's tutorials beside halka's. docs/benchmarks.md has the method."""

import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from cases import CASES
from feeds import calibration_batches, evaluation_batches, shape_of, timed_feed
from migration_calls import CALLS, Call
from pages.migration import BASELINE
from place import Place
from runtimes import median_ms, predict_all, pytorch
from scores import score
from torch import nn

import halka
from halka.tasks import load_task

_CALIBRATION_SAMPLES, _SAMPLES, _ROUNDS = 48, 256, 7


def _reopened(file: Path, call: Call, original: nn.Module) -> nn.Module:
    """As a user of each tool loads a model."""
    if call.peer:
        return halka.load(file, original)
    model = call.make(original)
    model.load_state_dict(torch.load(file, weights_only=False))  # packed fp16 weights are objects
    return model


def row(name: str, place: Place) -> dict:
    case = replace(CASES[name], samples=_SAMPLES, calibration_samples=_CALIBRATION_SAMPLES)
    task, rows, outputs, timed = load_task(case.model), {}, {}, {}
    (feeds, classes), example = evaluation_batches(task, case, place.data, batch_size=1), timed_feed(task)
    for label, call in CALLS[name].items():
        torch.manual_seed(0)
        batches = [calibration_batches(task, case, place.data)] if call.calibrates else []
        started = time.perf_counter()
        model = call.make(task.model, *batches)
        seconds = time.perf_counter() - started
        if call.peer:
            halka.save(model, file := place.work / f"{label}.safetensors")
        else:
            torch.save(model.state_dict(), file := place.work / f"{label}.pt")
        outputs[label] = predict_all(label, pytorch(model), feeds)
        rows[label] = {"call": call.text, "peer": call.peer, "seconds": seconds, "bytes": file.stat().st_size}
        rows[label] |= score(outputs[label], outputs[BASELINE], classes)
        timed[label] = partial(pytorch(_reopened(file, call, task.model)), example)
    for label, ms in median_ms(timed, _ROUNDS).items():
        rows[label]["ms"] = ms
    return {"timed_shape": shape_of(example), "rows": rows}
