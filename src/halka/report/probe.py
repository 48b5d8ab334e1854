"""A script that runs an ONNX file and prints its own peak memory in bytes.

Usage: probe.py MODEL FEED.npz THREADS. It imports neither torch nor halka, as a deployed process doesn't.
"""

import sys
from pathlib import Path

import numpy as np
import onnxruntime


def peak_bytes() -> int:
    status = Path("/proc/self/status")
    if status.exists():  # Linux's getrusage would count the parent's peak, which survives exec
        line = next(line for line in status.read_text().splitlines() if line.startswith("VmHWM:"))
        return int(line.split()[1]) * 1024
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def main(model: str, feed: str, threads: str) -> None:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = int(threads)
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    with np.load(feed) as arrays:
        inputs = {arg.name: arrays[f"arr_{index}"] for index, arg in enumerate(session.get_inputs())}
    for _ in range(2):  # the second run is the first to use the planned memory
        session.run(None, inputs)
    print(peak_bytes())


if __name__ == "__main__":
    main(*sys.argv[1:])
