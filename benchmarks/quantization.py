"""Measure halka's int8 recipe beside other quantizers. docs/benchmarks.md has the method."""

import argparse
import json
import os
from dataclasses import replace
from pathlib import Path

# These libraries read their switches when they are imported, so the imports wait in `main`.
os.environ.update(NNCF_CI="1", OPENVINO_TELEMETRY_OPTOUT="1", ORT_DISABLE_TELEMETRY="1")

HERE = Path(__file__).parent


def parse_arguments(models: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, required=True, metavar="DIR", help="holds imagenet/, sst2/ and stsb/")
    add("--models", nargs="+", choices=models, help="default: all, or the first two with --memory")
    add(
        "--out",
        type=Path,
        default=HERE / "results" / "quantization.json",
        help="other entries in it are kept",
    )
    add(
        "--work",
        type=Path,
        default=HERE.parent / "out" / "benchmarks",
        help="caches peers' files and outputs",
    )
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
    from cases import CASES
    from compare import compare, memory
    from tables import render

    from halka.files import staged_file

    arguments = parse_arguments(list(CASES))
    section, measure = ("memory", memory) if arguments.memory else ("models", compare)
    results = (
        json.loads(arguments.out.read_text()) if arguments.out.exists() else {"models": {}, "memory": {}}
    )
    for name in arguments.models:
        case = CASES[name]
        if arguments.full:
            case = replace(case, samples=None, peer_samples=None, skip=())
        if arguments.samples:
            case = replace(case, calibration_samples=arguments.samples, samples=arguments.samples)
        print(f"== {case.model}", flush=True)
        results[section][name] = measure(case, arguments.data, arguments.work / name)
        with staged_file(arguments.out) as scratch:
            scratch.write_text(json.dumps(results, indent=1) + "\n")
    print(render(results))


if __name__ == "__main__":
    main()
