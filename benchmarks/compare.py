"""One model through every method: build, predict, and time."""

import shutil
import time
import traceback
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import records
import torch
from cases import Case
from compress_once import compress
from feeds import Feed, calibration_feeds, evaluation_feeds, shape_of, timed_feed
from peers import PEERS, Job
from runtimes import THREADS, Predict, circumstances, latencies, onnx_runtime, predict_all, pytorch
from scores import halka_lead, score

from halka.backends.onnx.backend import OnnxRunner
from halka.errors import brief
from halka.files import staged_file
from halka.tasks import load_task

_ROUNDS = 15
_MEMORY_SAMPLES = (128, 1280)


def compare(case: Case, data: Path, work: Path) -> dict:
    """halka is built anew. A peer's file and outputs are taken from `work` if they are there."""
    torch.set_num_threads(THREADS)
    work = work / f"{case.calibration_samples}-samples"
    paths = data / case.calibration, data / case.evaluation
    built = compress(case.model, *paths, case.calibration_samples, THREADS, work / "halka")
    file = work / "halka" / "model.onnx"

    task = load_task(case.model)
    job = Job(case, task, calibration_feeds(task, case, data), work)
    feeds, targets = evaluation_feeds(task, case, data)
    example = timed_feed(task)
    methods = {"halka": built | {"bytes": OnnxRunner(file, None).bytes}}
    runners = {"halka": onnx_runtime(file), "pytorch": pytorch(task.model)}
    outputs = {"halka": predict_all("halka", runners["halka"], feeds)}

    skipped = {*case.skip, *(() if case.transformer else ["onnxruntime_fused"])}
    for name in (name for name in PEERS if name not in skipped):
        try:
            share = feeds if name == "fp32" else feeds[: case.peer_samples]
            methods[name], outputs[name], runners[name] = run_peer(name, job, share, example)
        except Exception as error:  # a peer that cannot take a model is a result too
            if name == "fp32":
                raise
            traceback.print_exc()
            methods[name] = {"failed": brief(error)}

    for name, values in outputs.items():
        methods[name] |= score(values, outputs["fp32"], targets)
        methods[name] |= halka_lead(values, outputs["fp32"], outputs["halka"], targets)
    calls = {name: partial(runner, example) for name, runner in runners.items()}
    for name, latency in latencies(calls, _ROUNDS).items():
        methods.setdefault(name, {})["latency"] = latency.model_dump()
    return {
        "model": case.model,
        "calibration": case.calibration,
        "evaluation": case.evaluation,
        "timed_shape": shape_of(example),
        "methods": methods,
    } | circumstances("openvino", "nncf")


def memory(case: Case, data: Path, work: Path) -> dict:
    """halka's peak memory at a small and a large number of calibration samples."""
    calibration = data / case.calibration
    if calibration.is_dir():
        calibration = _repeat_files(calibration, work / "repeated", max(_MEMORY_SAMPLES))
    runs = [
        compress(case.model, calibration, data / case.evaluation, samples, THREADS, work / "memory")
        for samples in _MEMORY_SAMPLES
    ]
    return {"model": case.model, "runs": runs} | circumstances("openvino", "nncf")


def run_peer(name: str, job: Job, feeds: list[Feed], example: Feed) -> tuple[dict, np.ndarray, Predict]:
    """Its size and time to build, its outputs, and a runner to time."""
    peer, folder = PEERS[name], job.work / name
    file, facts, outputs = job.file(name), folder / "built.json", folder / f"outputs-{len(feeds)}.npy"

    if not facts.exists():
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        started = time.perf_counter()
        peer.build(job, file)
        built = {
            "seconds": time.perf_counter() - started,
            "bytes": sum(x.stat().st_size for x in folder.iterdir()),
        }
        records.write(facts, built)
    if not outputs.exists():
        fixed_shape = example if job.task.modality == "image" else None
        predicted = predict_all(name, peer.load(job, file, fixed_shape), feeds)
        with staged_file(outputs) as scratch, scratch.open("wb") as stream:
            np.save(stream, predicted)
    return records.read(facts), np.load(outputs), peer.load(job, file, example)


def _repeat_files(source: Path, folder: Path, count: int) -> Path:
    """A folder of `count` files, going round those of `source` as often as it takes."""
    folder.mkdir(parents=True, exist_ok=True)
    files = sorted(path for path in source.rglob("*") if path.is_file())
    for index, path in enumerate(islice(cycle(files), count)):
        shutil.copyfile(path, folder / f"{index}{path.suffix}")
    return folder
