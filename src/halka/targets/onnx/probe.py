"""A script that runs an ONNX file, for `targets.memory`. It imports neither torch nor halka."""

import numpy as np
import onnxruntime


def main(model: str, feed: str, threads: str) -> None:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = int(threads)
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    with np.load(feed) as arrays:
        inputs = {arg.name: arrays[f"arr_{index}"] for index, arg in enumerate(session.get_inputs())}
    for _ in range(2):  # the second run is the first to use the planned memory
        session.run(None, inputs)
