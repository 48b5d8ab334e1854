"""A script that loads a checkpoint and runs it, for `targets.memory`."""

import sys

import torch

from halka.checkpoint import load_checkpoint
from halka.graph import call


def main(checkpoint: str, given: str, threads: str, *search_path: str) -> None:
    sys.path[:0] = search_path  # where the architecture's classes are
    torch.set_num_threads(int(threads))
    architecture, inputs = torch.load(
        given, "cpu", weights_only=False
    )  # the parent process wrote it just now
    model = load_checkpoint(checkpoint, architecture)
    del architecture
    with torch.no_grad():
        for _ in range(2):
            call(model, inputs)
