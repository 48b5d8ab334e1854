"""Compress one model with halka in a process of its own, so that its peak memory is its own."""

import json
import os
import subprocess
import sys
from pathlib import Path

# Evaluation streams, so a few samples reach its peak memory. Quality is measured elsewhere.
_EVALUATION_SAMPLES = 32


def compress(model: str, calibration: Path, evaluation: Path, samples: int, threads: int, out: Path) -> dict:
    """Write halka's output folder. Returns the seconds without evaluation, and the peak resident bytes."""
    command = [sys.executable, __file__, *map(str, (model, calibration, evaluation, samples, out))]
    environment = os.environ | {"OMP_NUM_THREADS": str(threads)}
    finished = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(finished.stdout.splitlines()[-1])


def main(model: str, calibration: str, evaluation: str, samples: str, out: str) -> None:
    import halka
    from halka.backends.memory import peak_bytes

    result = halka.compress(
        model,
        calibration,
        eval_data=evaluation,
        recipe="int8",
        samples=int(samples),
        eval_samples=_EVALUATION_SAMPLES,
    )
    result.save(out)
    report = result.report
    measured = {
        "seconds": report.compress_seconds,
        "peak_bytes": peak_bytes(),
        "calibration_samples": report.calibration_samples,
        "left_in_float": list(report.left_in_float),
    }
    print(json.dumps(measured))


if __name__ == "__main__":
    main(*sys.argv[1:])
