"""A script that runs an ONNX file, for `backends.memory`. It imports neither torch nor halka."""

from collections.abc import Callable

import numpy as np
import onnxruntime


def prepare(model: str, feed: str, threads: str) -> Callable[[], None]:
    with np.load(feed) as saved:
        arrays = [saved[f"arr_{index}"] for index in range(len(saved))]

    def run() -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = int(threads)
        session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        for _ in range(2):  # the second run is the first to use the planned memory
            session.run(None, {arg.name: x for arg, x in zip(session.get_inputs(), arrays, strict=True)})

    return run
