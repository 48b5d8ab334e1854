"""halka's CPU kernels beside PyTorch's and ONNX Runtime's. docs/kernel-benchmarks.md has the method.

python benchmarks/cpu_kernels.py DATA --work DIR [--stages build models layers curves]
"""

import argparse
import json
from pathlib import Path

import kernel_layers
import kernel_models
import torch
from runtimes import THREADS, circumstances

from halka.kernels import chosen

RESULTS = Path(__file__).with_name("results") / "kernels.json"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds imagenet/ and sst2/")
    parser.add_argument("--work", type=Path, required=True, help="keeps the models")
    parser.add_argument(
        "--cases", nargs="+", choices=kernel_models.MODELS, default=list(kernel_models.MODELS)
    )
    stages = {
        "build": lambda: {name: kernel_models.build(name, given.data, given.work) for name in given.cases},
        "models": lambda: {name: kernel_models.time(name, given.work) for name in given.cases},
        "layers": kernel_layers.goals,
        "curves": kernel_layers.curves,
    }
    parser.add_argument(
        "--stages", nargs="+", choices=stages, default=list(stages), help="all but build are timed"
    )
    given = parser.parse_args()
    torch.set_num_threads(THREADS)
    for stage in given.stages:
        found = stages[stage]()
        print(stage, json.dumps(found), flush=True)
        results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
        results[stage] = results.get(stage, {}) | found
        results |= {} if stage == "build" else circumstances("numba") | {"isa": chosen().name}
        RESULTS.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
