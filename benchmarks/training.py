"""Measure halka's training beside Brevitas. docs/benchmarks.md has the method."""

import argparse
from pathlib import Path

import no_telemetry  # noqa: F401
import records
import torch
from pages.training import BENCHMARK, render
from runtimes import THREADS, circumstances
from training_parts import PARTS

_WORK = records.WORK / "training"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("parts", nargs="+", choices=list(PARTS))
    add("--data", type=Path, metavar="DIR", help="holds sst2/; the DistilBERT parts need it")
    add("--fashion", type=Path, metavar="DIR", default=Path("/usr/share/datasets/fashion-mnist"))
    add("--steps", type=int, default=2000, metavar="N", help="of each training on Fashion-MNIST")
    add("--minutes", type=float, metavar="N", help="of training DistilBERT, in place of each part's own")
    add("--out", type=Path, default=BENCHMARK.results, help="other entries in it are kept")
    add("--work", type=Path, default=_WORK, help="caches the starting models and Brevitas's figures")
    arguments = parser.parse_args()
    if any(part.startswith("distilbert") for part in arguments.parts) and not (
        arguments.data and arguments.data.is_dir()
    ):
        parser.error("the DistilBERT parts need --data, an existing folder")
    if "fashion" in arguments.parts and not arguments.fashion.is_dir():
        parser.error(f"there is no folder {arguments.fashion}; Debian's dataset-fashion-mnist installs it")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    torch.set_num_threads(THREADS)
    arguments.work.mkdir(parents=True, exist_ok=True)
    for name in arguments.parts:
        torch.manual_seed(0)
        entry = PARTS[name](arguments) | circumstances("brevitas")
        with records.updating(arguments.out) as results:
            results[name] = entry
        print(render({name: entry}), flush=True)


if __name__ == "__main__":
    main()
