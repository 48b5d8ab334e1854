"""halka's files for microcontrollers, beside LiteRT's own int8 and beside narrowing a network by hand.

python benchmarks/micro.py DATA --peer-python PYTHON [--stages NAME...] [--cases NAME...] [--seeds N...]

DATA has spoken-digits/. PYTHON has tensorflow. Each stage adds to results/micro.json.
"""

import argparse
import subprocess
import sys
import time
from functools import cached_property
from pathlib import Path

import no_telemetry  # noqa: F401
import numpy as np
import records
import torch
from micro_networks import CASES, fit
from pages.micro import BENCHMARK, SHARES
from runtimes import circumstances
from safetensors.torch import load_file, save_file

import halka
from halka.backends.litert.runner import TfliteRunner
from halka.backends.table import BACKENDS
from halka.calibration import Batch

CALIBRATION, SECONDS = 512, 600


class Run:
    """One network with one seed. The original, and the split of the data, are the same for all seeds."""

    def __init__(self, name: str, seed: int, given: argparse.Namespace) -> None:
        self.name, self.case, self.seed, self.given = name, CASES[name], seed, given
        self.folder = given.work / name
        self.folder.mkdir(parents=True, exist_ok=True)
        x, y = self.case.read(given.data, "train")
        order = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))
        self.dev, self.train = ((x[rows], y[rows]) for rows in order.tensor_split([self.case.held]))

    @cached_property
    def original(self) -> torch.nn.Module:
        model, file = self.case.network(), self.folder / "original.safetensors"
        if not file.exists():
            torch.manual_seed(100)
            fit(model, self.case, *self.train, self.case.seconds)
            save_file(model.state_dict(), file)
        model.load_state_dict(load_file(file))
        return model.eval()

    @property
    def calibration(self) -> torch.Tensor:
        rows = torch.randperm(len(self.train[0]), generator=torch.Generator().manual_seed(self.seed))
        return self.train[0][rows[:CALIBRATION]]

    def result(self, stage: str) -> dict:
        return BENCHMARK.read()[self.name][stage][str(self.seed)]

    @property
    def limits(self) -> dict[str, int]:
        return {key: int(share * self.result("peer")[key]) for key, share in SHARES.items()}

    def path(self, name: str) -> Path:
        return self.folder / f"{name}-{self.seed}"

    def plain_int8(self, model: torch.nn.Module, name: str) -> Path:
        small = halka.quantize(model, self.calibration.split(64), target="litert", samples=CALIBRATION)
        halka.export(small, file := self.path(name).with_suffix(".tflite"), self.calibration[:8])
        return file

    def measure(self, file: Path) -> dict:
        """In the Micro interpreter, on the test data."""
        (x, y), runner = self.case.read(self.given.data, "test"), TfliteRunner(file, None)
        [port] = runner.network.inputs
        fed = x if port.channels_last else x.movedim(1, -1)  # the peer's file does not say
        [ours] = runner(Batch({port.name: fed})).values()
        with torch.no_grad():
            theirs = torch.cat([self.original(part) for part in x.split(250)]).argmax(1)
        pairs = {"accuracy": (ours.argmax(1), y), "agreement": (ours.argmax(1), theirs), "float": (theirs, y)}
        costs = {"bytes": runner.bytes, "arena": runner.arena, "multiplications": runner.multiplications}
        return costs | {name: 100 * float((a == b).double().mean()) for name, (a, b) in pairs.items()}


def peer(run: Run) -> dict:
    weights, samples, file = (run.path("peer").with_suffix(x) for x in (".w.npz", ".x.npz", ".tflite"))
    np.savez(weights, *(x.numpy() for x in run.original.state_dict().values() if x.ndim))
    np.savez(samples, x=run.calibration, outputs=run.original(run.calibration).detach())
    command = [
        run.given.peer_python,
        Path(__file__).with_name("micro_peer.py"),
        run.name,
        weights,
        samples,
        file,
    ]
    version = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.split()[-1]
    return run.measure(file) | {"tensorflow": version}


def plain(run: Run) -> dict:
    return run.measure(run.plain_int8(run.original, "plain"))


def search(run: Run) -> dict:
    files = {name: run.path(name).with_suffix(".npz") for name in ("train", "dev")}
    for name, file in files.items():
        np.savez(file, x=getattr(run, name)[0], y=getattr(run, name)[1])
    model, limits, started = run.original, run.limits, time.monotonic()
    report = halka.compress(
        model,
        files["train"],
        eval_data=files["dev"],
        target="litert",
        max_size=limits["bytes"],
        max_memory=limits["arena"],
        speedup=1 / SHARES["multiplications"],
        time_limit=SECONDS,
        seed=run.seed,
        out=run.path("search"),
    ).report
    found = {
        "seconds": time.monotonic() - started,
        "summary": report.search.rungs[report.search.chosen].summary,
    }
    return run.measure(run.path("search") / "model.tflite") | found | circumstances()


def narrow(run: Run) -> dict:
    """The widest that fits the same limits in halka's int8, trained for the time that the search may take."""

    def fits(share: float) -> bool:
        found = BACKENDS["litert"].inventory(
            run.case.network(share).eval(), Batch({"input": run.calibration[:1]})
        )
        costs = found.bytes, found.memory, found.multiplications
        return all(cost <= most for cost, most in zip(costs, run.limits.values(), strict=True))

    share = next(each / 64 for each in range(48, 0, -1) if fits(each / 64))
    searched = BENCHMARK.read()[run.name].get("search", {}).get(str(run.seed), {})
    torch.manual_seed(run.seed)
    fit(model := run.case.network(share), run.case, *run.train, seconds := searched.get("seconds", SECONDS))
    return run.measure(run.plain_int8(model, "narrow")) | {"share": share, "seconds": seconds}


STAGES = {each.__name__: each for each in (peer, plain, search, narrow)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--work", type=Path, default=records.WORK / "micro")
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=list(STAGES))
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--peer-python", default=sys.executable)
    given = parser.parse_args()
    for run in (Run(name, seed, given) for name in given.cases for seed in given.seeds):
        for stage in given.stages:
            print(run.name, run.seed, stage, found := STAGES[stage](run), flush=True)
            with records.updating(BENCHMARK.results) as results:
                results.setdefault(run.name, {}).setdefault(stage, {})[str(run.seed)] = found


if __name__ == "__main__":
    main()
