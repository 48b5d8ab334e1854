"""The stages of the search benchmark. Each leaves its files for the next, so they can be run apart."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import records
import torch
from compare import run_peer
from feeds import Feed, calibration_feeds, evaluation_feeds, timed_feed
from peers import Job
from runtimes import (
    THREADS,
    Predict,
    circumstances,
    halka_command,
    median_ms,
    onnx_runtime,
    openvino_runtime,
    predict_all,
)
from scores import score
from search_cases import MAX_DROP, SearchCase, split

import halka
from halka.backends.table import get_backend
from halka.report import Report
from halka.tasks import load_task

_ROUNDS = 15


@dataclass
class Run:
    name: str
    case: SearchCase
    data: Path
    root: Path
    minutes: float | None
    target: str

    def __post_init__(self) -> None:
        self.work = self.root / "search" / self.case.source.model.replace("/", "-")
        self.out = self.work / f"{self.name}-{self.target}"
        self.facts = self.out.with_suffix(".json")
        self.paths = split(self.case.source, self.data, self.work)
        seen, chooses = (str(path.resolve()) for path in self.paths[:2])
        self.source = replace(self.case.source, calibration=seen, evaluation=chooses, samples=None)
        self.peers = ["fp32", "onnxruntime", "nncf", *["onnxruntime_fused"] * self.source.transformer]

    @cached_property
    def job(self) -> Job:
        task = load_task(self.source.model)
        return Job(self.source, task, calibration_feeds(task, self.source, self.data), self.work)

    @cached_property
    def evaluation(self) -> tuple[list, np.ndarray]:
        return evaluation_feeds(self.job.task, self.source, self.data)

    def peer(self, name: str) -> tuple:
        feeds = self.evaluation[0][: self.case.peer_samples]
        return run_peer(name, self.job, feeds, timed_feed(self.job.task))


def peers(run: Run) -> None:
    for name in run.peers:
        run.peer(name)


def search(run: Run) -> None:
    task, minutes = load_task(run.source.model), run.minutes or run.case.minutes
    flags = {"data": run.paths[0], "eval": run.paths[1], "max-drop": MAX_DROP}
    flags |= {"target": run.target, "time-limit": f"{minutes}m", "out": run.out}
    flags |= {"seq-len": 128} if task.modality == "text" else {}
    limits = {"max-size": run.case.size, "max-memory": run.case.memory}
    flags |= {name: f"{most}MB" for name, most in limits.items() if most}
    del task
    facts = halka_command(
        "compress",
        run.source.model,
        *(f"--{name}={value}" for name, value in flags.items()),
    )
    records.write(run.facts, facts | {"limit": 60 * minutes, "threads": THREADS})


def _folder(run: Run) -> Path:
    return run.out / "nearest" if (run.out / "nearest").exists() else run.out


def _ours(run: Run, like: Feed | None = None) -> Predict:
    """In OpenVINO it is compiled as the peer's file is: for one shape, where that is what is timed."""
    file = get_backend(run.target).path_in(_folder(run))
    return openvino_runtime(file, like) if run.target == "openvino" else onnx_runtime(file)


def _as_onnx(run: Run) -> Predict:
    """The model that the search chose, exported again."""
    example = {name: torch.from_numpy(value) for name, value in timed_feed(run.job.task).items()}
    halka.export(halka.load(_folder(run)), file := run.out.with_suffix(".onnx"), example)
    return onnx_runtime(file)


def unseen(run: Run) -> None:
    case = replace(run.source, evaluation=str(run.paths[2].resolve()))
    feeds, targets = evaluation_feeds(run.job.task, case, run.data)
    if not (saved := run.work / "fp32-unseen.npy").exists():
        np.save(saved, predict_all("fp32", onnx_runtime(run.job.float_file), feeds))
    ours, exact = predict_all("halka", _ours(run), feeds), np.load(saved)
    found = score(ours, exact, targets if len(targets) else exact.argmax(1))
    kept = ["samples", "agreement", *["quality", "fp32_quality"] * bool(len(targets))]
    with records.updating(run.facts) as facts:
        facts["unseen"] = {name: found[name] for name in kept}


def timed(run: Run) -> dict:
    runners = {"halka": _ours(run, timed_feed(run.job.task))}
    runners |= {} if run.target == "onnx" else {"halka_onnx": _as_onnx(run)}
    report, methods, outputs = Report.load(_folder(run)), {name: {} for name in runners}, {}
    for name in run.peers:
        methods[name], outputs[name], runners[name] = run.peer(name)
        found = score(outputs[name], outputs["fp32"], run.evaluation[1])
        methods[name] |= {"drop": found["fp32_quality"] - found["quality"]}
    example = timed_feed(run.job.task)
    for name, ms in median_ms(
        {name: partial(each, example) for name, each in runners.items()}, _ROUNDS
    ).items():
        methods[name]["ms"] = ms
    methods["halka"] |= {"bytes": report.compressed.bytes, "memory": report.compressed.working_memory_bytes}
    details = {"rungs": {"__all__": {"quality", "latency", "original_latency"}}, "statements": True}
    summary = report.search.model_dump(mode="json", exclude=details)
    for row, candidate in zip(summary["rungs"], report.search.rungs, strict=True):
        row["speedup"] = candidate.speedup
    entry = {"methods": methods, "search": summary, "samples": report.quality.samples}
    return records.read(run.facts) | {"target": run.target} | entry | circumstances("openvino", "nncf")


STAGES = {"peers": peers, "search": search, "unseen": unseen, "time": timed}
