"""Whole models: each built and scored once, and then timed in turns."""

import copy
from dataclasses import replace
from functools import partial

import torch
from cases import CASES
from feeds import calibration_batches, evaluation_feeds, timed_feed
from peers import Job
from pruning_cases import PRUNING_CASES
from runtimes import median_ms, predict_all, pytorch
from scores import score
from torch.fx.experimental.optimization import fuse

import halka
from halka.tasks import load_task


def _dense_int8(model, data):
    return halka.quantize(model, data, activations="dynamic", target="torch")


def _block_sparse_int8(model, data):
    return _dense_int8(
        halka.prune(model, data, structure="1x4", amount=0.8, layers="*.transformer", target="torch"), data
    )


def _sparse(model, data):
    return halka.prune(model, data, structure="weights", amount=0.7, target="torch")


# halka's models, the peers, and the samples to calibrate on
MODELS = {
    "distilbert": (
        {"dense int8": _dense_int8, "1x4 int8 80%": _block_sparse_int8},
        ("quantize_dynamic", "onnxruntime", "onnxruntime_fused"),
        384,
    ),
    "resnet18": ({"fp32 70%": _sparse}, (), 256),
}


def build(name, data, work):
    """Returns the scores."""
    (ours, peers, samples), case = MODELS[name], CASES[name]
    task = load_task(case.model)
    job = Job(case, task, [], work)  # these peers do not calibrate
    batches = calibration_batches(
        task, replace(PRUNING_CASES[name].source, calibration_samples=samples), data
    )
    for label, compress in ours.items():
        halka.save(compress(task.model, batches), work / f"{label}.safetensors")
    for peer in ("fp32", *peers) if peers else ():
        job.build(peer)
    feeds, classes = evaluation_feeds(task, case, data)
    predictors = _predictors(name, job, None)
    outputs = {label: predict_all(label, predict, feeds) for label, predict in predictors.items()}
    return {label: score(each, outputs["pytorch"], classes) for label, each in outputs.items()}


def _predictors(name, job, like):
    ours, peers, _ = MODELS[name]
    found = {label: pytorch(halka.load(job.work / f"{label}.safetensors")) for label in ours}
    found |= {peer: job.open(peer, like) for peer in peers}
    return found | {"pytorch": pytorch(job.task.model)}


def time(name, work):
    task = load_task(CASES[name].model)
    feed = timed_feed(task)
    calls = {
        label: partial(predict, feed)
        for label, predict in _predictors(name, Job(CASES[name], task, [], work), feed).items()
    }
    if task.modality == "image":
        last = {
            key: torch.from_numpy(x).contiguous(memory_format=torch.channels_last).numpy()
            for key, x in feed.items()
        }
        calls |= {f"{label}, channels last": partial(calls[label].func, last) for label in MODELS[name][0]}
        folded = fuse(task.model)
        calls["pytorch folded"] = partial(pytorch(folded), feed)
        calls["pytorch folded, channels last"] = partial(
            pytorch(copy.deepcopy(folded).to(memory_format=torch.channels_last)), last
        )
    return median_ms(calls, 15)
