"""Measure the calls of PyTorch's tutorials beside halka's. docs/benchmarks.md has the method."""

import argparse
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import no_telemetry  # noqa: F401
import records
import torch
from cases import CASES, Case
from feeds import calibration_batches, evaluation_batches, shape_of, timed_feed
from migration_calls import CALLS, Call
from pages.migration import BASELINE, BENCHMARK, render
from runtimes import THREADS, circumstances, median_ms, predict_all, pytorch
from scores import score
from torch import nn

import halka
from halka.tasks import load_task

_CALIBRATION_SAMPLES, _ROUNDS = 48, 7
_FACTS = "built.json"


def _file(work: Path, name: str, call: Call) -> Path:
    return work / f"{name}.{'safetensors' if call.peer else 'pt'}"


def _reopened(file: Path, call: Call, original: nn.Module) -> nn.Module:
    """As a user of each tool loads a model."""
    if call.peer:
        return halka.load(file, original)
    model = call.make(original)
    model.load_state_dict(torch.load(file, weights_only=False))  # packed fp16 weights are objects
    return model


def build(case: Case, calls: dict[str, Call], data: Path, work: Path) -> None:
    """Saves each call's model in `work`, with its size and scores."""
    (work / _FACTS).unlink(missing_ok=True)
    work.mkdir(parents=True, exist_ok=True)
    task, rows, outputs = load_task(case.model), {}, {}
    feeds, classes = evaluation_batches(task, case, data, batch_size=1)
    for name, call in calls.items():
        torch.manual_seed(0)
        batches = [calibration_batches(task, case, data)] if call.calibrates else []
        started = time.perf_counter()
        model = call.make(task.model, *batches)
        seconds, file = time.perf_counter() - started, _file(work, name, call)
        if call.peer:
            halka.save(model, file)
        else:
            torch.save(model.state_dict(), file)
        outputs[name] = predict_all(name, pytorch(model), feeds)
        rows[name] = {"call": call.text, "peer": call.peer, "seconds": seconds, "bytes": file.stat().st_size}
        rows[name] |= score(outputs[name], outputs[BASELINE], classes)
        print(name, rows[name], flush=True)
    records.write(work / _FACTS, rows)


def timed(case: Case, calls: dict[str, Call], work: Path) -> dict:
    """What `build` found, with the latencies of the files that it saved."""
    if not (rows := records.read(work / _FACTS)):
        raise SystemExit(f"There are no models in {work}. Run the stage 'build' first.")
    task = load_task(case.model)
    feed = timed_feed(task)
    models = {name: _reopened(_file(work, name, call), call, task.model) for name, call in calls.items()}
    for name, ms in median_ms({n: partial(pytorch(m), feed) for n, m in models.items()}, _ROUNDS).items():
        rows[name]["ms"] = ms
    return {"model": case.model, "timed_shape": shape_of(feed), "rows": rows} | circumstances("numba")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("stage", choices=["build", "time"], help="'time' wants a quiet machine, and writes the results")
    add("--data", type=Path, metavar="DIR", help="holds imagenet/ and sst2/; build needs it")
    add("--cases", nargs="+", choices=list(CALLS), default=list(CALLS))
    add("--samples", type=int, default=256, metavar="N", help="to evaluate on (default: %(default)s)")
    add("--out", type=Path, default=BENCHMARK.results, help="other entries in it are kept")
    add("--work", type=Path, default=records.WORK / "migration", help="keeps the models; about 2.5 GB")
    arguments = parser.parse_args()
    if arguments.stage == "build" and not (arguments.data and arguments.data.is_dir()):
        parser.error("build needs --data, an existing folder")
    if arguments.samples < 1:
        parser.error("--samples is 1 or more")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    torch.set_num_threads(THREADS)
    samples = arguments.samples
    for name in arguments.cases:
        case = replace(CASES[name], samples=samples, calibration_samples=min(samples, _CALIBRATION_SAMPLES))
        if arguments.stage == "build":
            build(case, CALLS[name], arguments.data, arguments.work / name)
        else:
            entry = timed(case, CALLS[name], arguments.work / name)
            with records.updating(arguments.out) as results:
                results[name] = entry
            print(render({name: entry}), flush=True)


if __name__ == "__main__":
    main()
