"""A script that runs a .pte file, for `backends.memory`."""

from collections.abc import Callable

import torch


def prepare(model: str, feed: str, threads: str) -> Callable[[], None]:
    from executorch.extension.pybindings.portable_lib import _unsafe_reset_threadpool
    from executorch.runtime import Runtime

    inputs = torch.load(feed)
    if int(threads):
        _unsafe_reset_threadpool(int(threads))

    def run() -> None:
        program = Runtime.get().load_program(model)
        for _ in range(2):
            program.load_method("forward").execute(inputs)

    return run
