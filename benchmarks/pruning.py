"""Measure halka's pruning beside its peers. docs/benchmarks.md has the method."""

import argparse
import json
import sys
import traceback
from collections.abc import Iterator
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

import no_telemetry  # noqa: F401
import records
import torch
from pages.pruning import BENCHMARK, render
from pruning_cases import BASELINE, PRUNING_CASES, Cut, PruningCase
from pruning_rows import Rows
from runtimes import THREADS, circumstances

_WORK = records.WORK / "pruning"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("phase", choices=["build", "time", "list"], help="prune and evaluate; time the files; name the rows")
    add("--data", type=Path, metavar="DIR", help="holds imagenet/ and sst2/; build needs it")
    add("--cases", nargs="+", choices=list(PRUNING_CASES), default=list(PRUNING_CASES))
    add("--rows", nargs="+", default=["*"], metavar="GLOB", help="the rows to build")
    add("--rebuild", action="store_true", help="build halka's rows even if they are cached")
    add("--out", type=Path, default=BENCHMARK.results, help="other entries in it are kept")
    add("--work", type=Path, default=_WORK, help="caches each row's file and outputs")
    add("--samples", type=int, metavar="N", help="calibrate and evaluate on N samples, to try the script")
    arguments = parser.parse_args()
    if arguments.phase == "build" and not (arguments.data and arguments.data.is_dir()):
        parser.error("build needs --data, an existing folder")
    if arguments.samples is not None and (arguments.samples < 2 or arguments.out == BENCHMARK.results):
        parser.error("--samples is 2 or more, and needs --out, so that a trial replaces no real result")
    for glob in arguments.rows:
        if not any(chosen(PRUNING_CASES[name], [glob]) for name in arguments.cases):
            parser.error(f"no row matches {glob}; the phase 'list' names them")
    return arguments


def chosen(case: PruningCase, globs: list[str]) -> list[Cut]:
    return [cut for name, cut in case.rows.items() if any(fnmatchcase(name, glob) for glob in globs)]


def build(rows: Rows, entry: dict, cuts: list[Cut], rebuild: bool) -> Iterator[bool]:
    """Put `cuts`, and the rows that they need, into `entry`. Yields whether each was built."""
    asked = {cut.name for cut in cuts}
    needed = asked | {BASELINE} | {cut.unquantized.name for cut in cuts}
    for name, cut in rows.case.rows.items():
        if name not in needed:
            continue
        cached = rows.cached(cut)
        if cached and not (rebuild and cut.tool == "halka" and name in asked):
            entry["rows"][name] = entry["rows"].get(name, {}) | cached
            yield True
            continue
        print(f"== {rows.source.title}: {name}", flush=True)
        try:
            entry["rows"][name] = rows.build(cut)
        except Exception:  # the rows after it are still worth having
            if name == BASELINE:
                raise
            traceback.print_exc()
            yield False
        else:
            print(json.dumps(entry["rows"][name]), flush=True)
            yield True


def time(rows: Rows, entry: dict) -> Iterator[bool]:
    """Replace all the latencies in `entry`, since only those of one run can be compared."""
    if rows.cached(Cut(BASELINE)):
        latencies, entry["timed_shape"] = rows.time()
        for row in entry["rows"].values():
            row.pop("latency", None)
        for name, latency in latencies.items():
            entry["rows"][name] = rows.cached(rows.case.rows[name]) | {"latency": latency}
        yield True


def main() -> None:
    arguments = parse_arguments()
    if arguments.phase == "list":
        print(*(f"{name}: {' '.join(PRUNING_CASES[name].rows)}" for name in arguments.cases), sep="\n")
        return
    torch.set_num_threads(THREADS)
    failures = 0
    for name in arguments.cases:
        case, samples = PRUNING_CASES[name], arguments.samples
        if not (cuts := chosen(case, arguments.rows)):
            continue
        if samples:
            case = replace(case, source=replace(case.source, calibration_samples=samples, samples=samples))
        rows, fields = Rows(case, arguments.data, arguments.work / name), vars(case.source)
        session = {
            key: fields[key]
            for key in ("model", "calibration", "evaluation", "calibration_samples", "samples")
        }
        earlier = records.read(arguments.out).get(name, {})
        entry = earlier if earlier.get("setting") == session else {"setting": session, "rows": {}}
        steps = (
            build(rows, entry, cuts, arguments.rebuild) if arguments.phase == "build" else time(rows, entry)
        )
        for succeeded in steps:
            failures += not succeeded
            with records.updating(arguments.out) as results:
                results[name] = entry | circumstances("torch-pruning")
    print(render(records.read(arguments.out)))
    sys.exit(f"{failures} of the rows failed." if failures else 0)


if __name__ == "__main__":
    main()
