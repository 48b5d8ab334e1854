"""halka's CPU kernels beside PyTorch's and ONNX Runtime's. docs/benchmarks.md has the method.

python benchmarks/cpu_kernels.py DATA --work DIR [--stages build models layers curves]
"""

import argparse
import json
from pathlib import Path

import no_telemetry  # noqa: F401
import records
import torch
from kernel_layers import curves, goals
from kernel_models import MODELS, build, time
from pages.kernels import BENCHMARK
from runtimes import THREADS, circumstances

from halka.kernels import chosen


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds imagenet/ and sst2/")
    parser.add_argument("--work", type=Path, required=True, help="keeps the models")
    parser.add_argument("--cases", nargs="+", choices=MODELS, default=list(MODELS))
    stages = {
        "build": lambda: {name: build(name, given.data, given.work) for name in given.cases},
        "models": lambda: {name: time(name, given.work) for name in given.cases},
        "layers": goals,
        "curves": curves,
    }
    parser.add_argument(
        "--stages", nargs="+", choices=stages, default=list(stages), help="all but build are timed"
    )
    given = parser.parse_args()
    torch.set_num_threads(THREADS)
    for stage in given.stages:
        found = stages[stage]()
        print(stage, json.dumps(found), flush=True)
        with records.updating(BENCHMARK.results) as results:
            results[stage] = results.get(stage, {}) | found
            results |= {} if stage == "build" else circumstances("numba") | {"isa": chosen().name}


if __name__ == "__main__":
    main()
