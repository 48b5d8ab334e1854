"""halka's budget search beside the fastest quantizer. docs/benchmarks.md has the method."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from cases import Case
from feeds import Feed, calibration_feeds, evaluation_feeds, timed_feed
from pages.search import fastest_peer
from peers import Job, run_peer
from place import Place, result_in
from runtimes import Predict, median_ms, onnx_runtime, openvino_runtime, predict_all
from scores import score
from search_cases import MAX_DROP, SEARCHES, SearchCase, split

import halka
from halka.backends.table import get_backend
from halka.report import Report
from halka.tasks import load_task

_ROUNDS = 15


def _target(case: SearchCase) -> str:
    """OpenVINO's int8 linear layers need VNNI, and it takes about 30 MB whatever the weights."""
    slow = case.source.transformer and not torch.cpu._is_vnni_supported()
    return "onnx" if slow or case.memory else "openvino"


def _flags(case: SearchCase, source: Case, target: str, is_text: bool) -> list[str]:
    flags = {"data": source.calibration, "eval": source.evaluation, "target": target}
    flags |= {"max-drop": MAX_DROP, "time-limit": f"{case.minutes}m"} | ({"seq-len": 128} if is_text else {})
    limits = {"max-size": case.size, "max-memory": case.memory}
    flags |= {name: f"{most}MB" for name, most in limits.items() if most}
    return [f"--{name}={value}" for name, value in flags.items()]


def _opened(folder: Path, target: str, like: Feed | None = None) -> Predict:
    """In OpenVINO it is compiled as the peer's file is: for one shape, where that is what is timed."""
    file = get_backend(target).path_in(folder)
    return openvino_runtime(file, like) if target == "openvino" else onnx_runtime(file)


def _as_onnx(folder: Path, file: Path, example: Feed) -> Predict:
    """The model that the search chose, exported again."""
    halka.export(halka.load(folder), file, {name: torch.from_numpy(value) for name, value in example.items()})
    return onnx_runtime(file)


def _on_unseen(job: Job, data: Path, runners: dict[str, Predict]) -> dict[str, dict]:
    """Without labels there is only agreement."""
    feeds, targets = evaluation_feeds(job.task, replace(job.case, evaluation=str(data)), Path())
    exact, found = predict_all("fp32", job.open("fp32"), feeds), {}
    kept = ["samples", "agreement", "quality", "fp32_quality"] if len(targets) else ["samples", "agreement"]
    for name, runner in runners.items():
        scores = score(predict_all(name, runner, feeds), exact, targets if len(targets) else exact.argmax(1))
        found[name] = {key: scores[key] for key in kept}
    return found


def _summary(report: Report) -> dict:
    details = {"rungs": {"__all__": {"quality", "latency", "original_latency"}}, "statements": True}
    summary = report.search.model_dump(mode="json", exclude=details)
    for each, candidate in zip(summary["rungs"], report.search.rungs, strict=True):
        each["speedup"] = candidate.speedup
    return summary


def row(name: str, place: Place) -> dict:
    case, out = SEARCHES[name], place.work / "halka"
    seen, chooses, unseen = split(case.source, place.data, place.work)
    source = replace(case.source, calibration=str(seen), evaluation=str(chooses))
    task, target = load_task(source.model), _target(case)
    run = place.compress(source.model, out, *_flags(case, source, target, task.modality == "text"))
    folder, example = result_in(out), timed_feed(task)
    report = Report.load(folder)

    job = Job(source, task, calibration_feeds(task, source, place.data), place.work)
    (feeds, targets), outputs = evaluation_feeds(task, source, place.data), {}
    methods = {"halka": {"bytes": report.compressed.bytes, "memory": report.compressed.working_memory_bytes}}
    runners = {"halka": _opened(folder, target, example)}
    if target != "onnx":
        methods["halka_onnx"], runners["halka_onnx"] = (
            {},
            _as_onnx(folder, place.work / "again.onnx", example),
        )
    for peer in ["fp32", "onnxruntime", "nncf"] + (["onnxruntime_fused"] if source.transformer else []):
        methods[peer], outputs[peer], runners[peer] = run_peer(peer, job, feeds, example)
        found = score(outputs[peer], outputs["fp32"], targets)
        methods[peer]["drop"] = found["fp32_quality"] - found["quality"]
    for method, ms in median_ms(
        {x: partial(runner, example) for x, runner in runners.items()}, _ROUNDS
    ).items():
        methods[method]["ms"] = ms

    peer = fastest_peer(methods)
    for method, found in _on_unseen(
        job, unseen, {"halka": _opened(folder, target), peer: job.open(peer)}
    ).items():
        methods[method]["unseen"] = found
    facts = {"limit": 60 * case.minutes, "target": target, "samples": report.quality.samples}
    return run | facts | {"methods": methods, "search": _summary(report)}
