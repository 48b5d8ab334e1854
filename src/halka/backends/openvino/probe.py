"""A script that runs an OpenVINO file, for `backends.memory`. It imports neither torch nor halka."""

from collections.abc import Callable

import numpy as np


def prepare(model: str, feed: str, threads: str) -> Callable[[], None]:
    import openvino

    with np.load(feed) as saved:
        arrays = [saved[f"arr_{index}"] for index in range(len(saved))]
    core, settings = (
        openvino.Core(),
        {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": int(threads)},
    )

    def run() -> None:
        compiled = core.compile_model(model, "CPU", settings)
        request = compiled.create_infer_request()
        for _ in range(2):
            request.reset_state()
            request.infer(arrays, share_inputs=True)

    return run
