"""A script that loads a checkpoint and runs it, for `backends.memory`."""

import sys
from collections.abc import Callable

import torch

from halka.checkpoint import load_checkpoint
from halka.graph import call


def prepare(checkpoint: str, given: str, threads: str, *search_path: str) -> Callable[[], None]:
    sys.path[:0] = search_path  # where the architecture's classes are
    torch.set_num_threads(int(threads))
    architecture, inputs = torch.load(given, "cpu", weights_only=False)  # the parent wrote it just now

    @torch.no_grad()
    def run() -> None:
        model = load_checkpoint(checkpoint, architecture)
        for _ in range(2):
            call(model, inputs)

    return run
