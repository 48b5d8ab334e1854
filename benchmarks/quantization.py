"""Measure halka's int8 recipe beside other quantizers. docs/int8-benchmarks.md has the method."""

import argparse
from dataclasses import replace
from pathlib import Path

import no_telemetry  # noqa: F401
import records
from cases import CASES
from compare import compare, memory
from pages.int8 import BENCHMARK, render


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add, models = parser.add_argument, list(CASES)
    add("--data", type=Path, required=True, metavar="DIR", help="holds imagenet/, sst2/ and stsb/")
    add("--models", nargs="+", choices=models, help="default: all, or the first two with --memory")
    add("--out", type=Path, default=BENCHMARK.results, help="other entries in it are kept")
    add("--work", type=Path, default=records.WORK, help="caches peers' files and outputs")
    add("--memory", action="store_true", help="measure only halka's peak memory, at 128 and 1,280 samples")
    add("--full", action="store_true", help="run every peer on every sample")
    add("--samples", type=int, metavar="N", help="calibrate and evaluate on N samples, to try the script")
    arguments = parser.parse_args()
    if not arguments.data.is_dir():
        parser.error(f"there is no folder {arguments.data}")
    if arguments.samples is not None and (arguments.samples < 2 or arguments.samples % 2):
        parser.error("--samples is a positive even number, because embeddings are scored in pairs")
    arguments.models = arguments.models or (models[:2] if arguments.memory else models)
    return arguments


def main() -> None:
    arguments = parse_arguments()
    section, measure = ("memory", memory) if arguments.memory else ("models", compare)
    for name in arguments.models:
        case = CASES[name]
        if arguments.full:
            case = replace(case, samples=None, peer_samples=None, skip=())
        if arguments.samples:
            case = replace(case, calibration_samples=arguments.samples, samples=arguments.samples)
        print(f"== {case.model}", flush=True)
        entry = measure(case, arguments.data, arguments.work / name)
        with records.updating(arguments.out) as results:
            results.setdefault(section, {})[name] = entry
    print(render(results))


if __name__ == "__main__":
    main()
