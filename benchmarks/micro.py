"""halka's files for microcontrollers, beside LiteRT's own int8 and beside narrowing a network by hand."""

import subprocess
import time
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from micro_networks import CASES, Case, fit
from pages.micro import SHARES
from place import Place

import halka
from halka.backends.litert.runner import TfliteRunner
from halka.backends.table import BACKENDS
from halka.calibration import Batch

CALIBRATION, SECONDS, SEEDS = 512, 600, 3


@dataclass
class Run:
    """One network with one seed. The original, and the split of the data, are the same for all seeds."""

    name: str
    place: Place
    original: torch.nn.Module
    train: tuple[torch.Tensor, torch.Tensor]
    dev: tuple[torch.Tensor, torch.Tensor]
    seed: int
    found: dict[str, dict] = field(default_factory=dict)  # by the stages so far

    @property
    def case(self) -> Case:
        return CASES[self.name]

    @property
    def calibration(self) -> torch.Tensor:
        rows = torch.randperm(len(self.train[0]), generator=torch.Generator().manual_seed(self.seed))
        return self.train[0][rows[:CALIBRATION]]

    @property
    def limits(self) -> dict[str, int]:
        return {key: int(share * self.found["peer"][key]) for key, share in SHARES.items()}

    def path(self, name: str) -> Path:
        return self.place.work / f"{name}-{self.seed}"

    def plain_int8(self, model: torch.nn.Module, name: str) -> Path:
        small = halka.quantize(model, self.calibration.split(64), target="litert", samples=CALIBRATION)
        halka.export(small, file := self.path(name).with_suffix(".tflite"), self.calibration[:8])
        return file

    def measure(self, file: Path) -> dict:
        """In the Micro interpreter, on the test data."""
        (x, y), runner = self.case.read(self.place.data, "test"), TfliteRunner(file, None)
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
        run.place.peer_python,
        Path(__file__).with_name("micro_peer.py"),
        run.name,
        weights,
        samples,
        file,
    ]
    subprocess.run(command, check=True)
    return run.measure(file)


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
    return run.measure(run.path("search") / "model.tflite") | found


def narrow(run: Run) -> dict:
    """The widest that fits the same limits in halka's int8, trained for the time that the search took."""

    def fits(share: float) -> bool:
        found = BACKENDS["litert"].inventory(
            run.case.network(share).eval(), Batch({"input": run.calibration[:1]})
        )
        costs = found.bytes, found.memory, found.multiplications
        return all(cost <= most for cost, most in zip(costs, run.limits.values(), strict=True))

    share = next(each / 64 for each in range(48, 0, -1) if fits(each / 64))
    torch.manual_seed(run.seed)
    fit(model := run.case.network(share), run.case, *run.train, seconds := run.found["search"]["seconds"])
    return run.measure(run.plain_int8(model, "narrow")) | {"share": share, "seconds": seconds}


STAGES = {each.__name__: each for each in (peer, plain, search, narrow)}


def row(name: str, place: Place) -> dict:
    case, found = CASES[name], {stage: {} for stage in STAGES}
    x, y = case.read(place.data, "train")
    order = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))
    dev, train = ((x[rows], y[rows]) for rows in order.tensor_split([case.held]))
    original = case.network()
    torch.manual_seed(100)
    fit(original, case, *train, case.seconds)
    for seed in range(SEEDS):
        run = Run(name, place, original, train, dev, seed)
        for stage, measure in STAGES.items():
            run.found[stage] = found[stage][str(seed)] = measure(run)
            print(name, seed, stage, run.found[stage], flush=True)
    return found
