"""halka's .pte files beside those of ExecuTorch's quantizer. docs/benchmarks.md has the method."""

import time
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path

import torch
from cases import CASES, Case
from feeds import calibration_feeds, evaluation_feeds, shape_of, timed_feed
from phone_peer import executorch, write
from place import THREADS, Place, result_in
from runtimes import Predict, median_ms, predict_all, pytorch
from scores import score

from halka.backends.executorch import probe
from halka.backends.memory import memory_of
from halka.report import Report
from halka.tasks import Task, load_task

FLAGS = {
    "resnet18": [f"--samples={CASES['resnet18'].calibration_samples}"],
    "distilbert": ["--max-drop=1", "--seq-len=128", "--time-limit=30m"],
}
_ROUNDS = 15


def _peer(case: Case, data: Path, file: Path, eager: bool) -> dict:
    started, task = time.perf_counter(), load_task(case.model)
    if eager:
        task.model.set_attn_implementation("eager")
    write(
        task.model, timed_feed(task), None if case.transformer else calibration_feeds(task, case, data), file
    )
    return {"seconds": time.perf_counter() - started}


def _scores(task: Task, case: Case, data: Path, runners: dict[str, Predict]) -> dict[str, dict]:
    feeds, classes = evaluation_feeds(task, case, data)
    exact = predict_all("fp32", pytorch(task.model), feeds)
    return {name: score(predict_all(name, runner, feeds), exact, classes) for name, runner in runners.items()}


def row(name: str, place: Place) -> dict:
    case, out, flags = CASES[name], place.work / "halka", ["--target=executorch", *FLAGS[name]]
    data = f"--data={place.data / case.calibration}", f"--eval={place.data / case.evaluation}"
    methods = {"halka": place.compress(case.model, out, *data, *flags) | {"flags": flags}}
    files = {"halka": result_in(out) / "model.pte"}
    for peer in ("peer", "peer_eager") if case.transformer else ("peer",):
        files[peer] = place.work / f"{peer}.pte"
        methods[peer] = _peer(case, place.data, files[peer], eager=peer == "peer_eager")

    feed = timed_feed(task := load_task(case.model))
    runners = {"halka": executorch(files["halka"]), "peer": executorch(files["peer"], feed)}
    for method, found in _scores(task, case, place.data, runners).items():
        methods[method] |= found
    if (place.data / (test := Path(case.evaluation).with_stem("test"))).exists():
        unseen = _scores(task, replace(case, evaluation=str(test)), place.data, {"halka": runners["halka"]})
        methods["halka"]["unseen"] = unseen["halka"]

    calls = {method: partial(executorch(file), feed) for method, file in files.items()}
    torch.save([torch.from_numpy(x) for x in feed.values()], inputs := place.work / "feed.pt")
    for method, ms in median_ms(calls, _ROUNDS).items():
        memory = memory_of(Path(probe.__file__), files[method], inputs, THREADS)
        methods[method] |= {"ms": ms, "bytes": files[method].stat().st_size, "memory": memory.working}
    search = Report.load(result_in(out)).search
    facts = {"summary": search and search.rungs[search.chosen].summary, "timed_shape": shape_of(feed)}
    return facts | {"methods": methods, "versions": {"torchao": version("torchao")}}
