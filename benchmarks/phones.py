"""Measure halka's .pte files beside ExecuTorch's quantizer's. docs/benchmarks.md has the method."""

import time
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import no_telemetry  # noqa: F401
import numpy as np
import records
import torch
from cases import CASES
from feeds import calibration_feeds, evaluation_feeds, shape_of, timed_feed
from pages.phones import BENCHMARK, render
from phone_peer import executorch, write
from runtimes import THREADS, circumstances, halka_command, median_ms, predict_all, pytorch
from scores import score
from staged import parser_for, run_stages

from halka.backends.executorch import probe
from halka.backends.memory import memory_of
from halka.report import Report
from halka.tasks import Task, load_task

FLAGS = {
    "resnet18": [f"--samples={CASES['resnet18'].calibration_samples}"],
    "distilbert": ["--max-drop=1", "--seq-len=128", "--time-limit=30m"],
}
_ROUNDS = 15


@dataclass
class Run:
    name: str
    data: Path
    work: Path

    def __post_init__(self) -> None:
        self.case, self.facts = CASES[self.name], self.work / "facts.json"
        self.peers = ["peer", *["peer_eager"] * self.case.transformer]
        self.files = {"halka": self.work / "halka" / "model.pte"} | {
            x: self.work / f"{x}.pte" for x in self.peers
        }
        self.work.mkdir(parents=True, exist_ok=True)

    @cached_property
    def task(self) -> Task:
        return load_task(self.case.model)

    def record(self, method: str, found: dict) -> None:
        with records.updating(self.facts) as facts:
            facts[method] = facts.get(method, {}) | found

    def score(self, method: str, evaluation: str) -> dict:
        feeds, classes = evaluation_feeds(self.task, replace(self.case, evaluation=evaluation), self.data)
        if not (saved := self.work / f"fp32-{Path(evaluation).stem}.npy").exists():
            np.save(saved, predict_all("fp32", pytorch(self.task.model), feeds))
        runner = executorch(self.files[method], None if method == "halka" else timed_feed(self.task))
        return score(predict_all(method, runner, feeds), np.load(saved), classes)


def peer(run: Run) -> None:
    for name in run.peers:
        started, task = time.perf_counter(), load_task(run.case.model)
        if name == "peer_eager":
            task.model.set_attn_implementation("eager")
        calibration = None if run.case.transformer else calibration_feeds(task, run.case, run.data)
        write(task.model, timed_feed(task), calibration, run.files[name])
        run.record(name, {"seconds": time.perf_counter() - started})
    run.record("peer", run.score("peer", run.case.evaluation))


def compress(run: Run) -> None:
    data = f"--data={run.data / run.case.calibration}", f"--eval={run.data / run.case.evaluation}"
    flags = ["--target=executorch", *FLAGS[run.name]]
    found = halka_command("compress", run.case.model, *data, *flags, f"--out={run.files['halka'].parent}")
    if found["status"]:
        raise SystemExit("halka compress failed.")
    run.record("halka", {"seconds": found["seconds"], "flags": flags, "threads": THREADS})


def evaluate(run: Run) -> None:
    found, test = run.score("halka", run.case.evaluation), Path(run.case.evaluation).with_stem("test")
    run.record(
        "halka", found | ({"unseen": run.score("halka", str(test))} if (run.data / test).exists() else {})
    )


def timed(run: Run) -> dict:
    feed, methods = timed_feed(run.task), records.read(run.facts)
    calls = {name: partial(executorch(file), feed) for name, file in run.files.items()}
    torch.save([torch.from_numpy(x) for x in feed.values()], inputs := run.work / "feed.pt")
    for name, ms in median_ms(calls, _ROUNDS).items():
        memory = memory_of(Path(probe.__file__), run.files[name], inputs, THREADS)
        methods[name] |= {"ms": ms, "bytes": run.files[name].stat().st_size, "memory": memory.working}
    report = Report.load(run.files["halka"].parent)
    facts = {"summary": report.search and report.search.rungs[report.search.chosen].summary}
    return {"methods": methods, "timed_shape": shape_of(feed)} | facts | circumstances("torchao")


STAGES = {"peer": peer, "compress": compress, "evaluate": evaluate, "time": timed}


def main() -> None:
    work = records.WORK / "phones"
    parser = parser_for(__doc__, "imagenet/ and sst2/", FLAGS, STAGES, BENCHMARK.results, work)
    run_stages(parser, lambda name, given: Run(name, given.data, given.work / name), STAGES, render)


if __name__ == "__main__":
    main()
