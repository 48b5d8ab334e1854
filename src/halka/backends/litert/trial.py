"""Trying a file in a process of its own, and checking it against the model, operator by operator."""

import subprocess
import sys
from collections.abc import Mapping, Sequence
from hashlib import sha256
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, fx

from halka.backends.litert import interpreters
from halka.backends.litert.lower import Lowering, Traced
from halka.backends.litert.network import Array, Network
from halka.errors import ExportError
from halka.graph.integer import name_of
from halka.scratch import scratch_folder

MICRO, LITE = "TensorFlow Lite Micro", "LiteRT"
# Between an operator's results in the interpreter and in the model, from the same inputs. The interpreter
# rescales by a fixed-point multiplier and rounds twice, and takes its functions from integer approximations.
MOST_CODES = 2

_arenas: dict[bytes, int | None] = {}  # of the files that have been tried, by their SHA-256


def oracle_name() -> str:
    return MICRO if interpreters.has_micro() else f"{LITE}'s reference kernels"


class Trial(NamedTuple):
    """Attributes:
    arena: the least in which the Micro interpreter opens the file; None if that is not installed.
    tensors: each activation, with a first axis of samples.
    lite: likewise, the outputs in LiteRT; or why it did not run the file.
    """

    arena: int | None
    tensors: dict[Array, np.ndarray]
    lite: list[np.ndarray] | str


def ample_arena(network: Network) -> int:
    """Enough for every activation to have a place of its own."""
    activations = sum(array.size for array in network.arrays if array.data is None)
    return 5 * activations + 2 * network.estimated_arena() + 2**16


def arena_of(file: bytes, network: Network) -> int | None:
    """As a `Trial` has it. A run opens one file several times, and each trial takes a new process."""
    if not interpreters.has_micro():
        return None
    return _arenas.get(sha256(file).digest()) or try_file(file, network).arena


def try_file(file: bytes, network: Network, inputs: Sequence[np.ndarray] = ()) -> Trial:
    """`inputs` have a first axis of samples. Without any, the file is only opened."""
    watched = {at: array for at, array in enumerate(network.arrays) if array.data is None and inputs}
    with scratch_folder() as folder:
        (folder / "model.tflite").write_bytes(file)
        sizes: dict[str, Any] = {"arena": ample_arena(network), "outputs": len(network.outputs)}
        np.savez(folder / "given.npz", *inputs, watched=list(watched), **sizes)
        command = [sys.executable, "-P", interpreters.__file__, str(folder)]
        child = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
        if child.returncode:
            said = child.stderr.strip().splitlines() or [f"it ended with status {child.returncode}"]
            own = said[-1] if said[0].startswith("Traceback") else said[0]
            raise ExportError(f"The file does not run in {oracle_name()}: {own}")
        with np.load(folder / "found.npz") as found:
            tensors = {array: found[f"tensor_{at}"] for at, array in watched.items()}
            lite = [found[name] for name in found if name.startswith("lite_")]
            arena = _arenas[sha256(file).digest()] = int(found["arena"]) or None
            return Trial(arena, tensors, str(lite[0]) if "lite_error" in found else lite)


class _Replay(fx.Interpreter):
    """Runs the model, but goes on from the file's value of each activation."""

    def __init__(self, traced: Traced, lowering: Lowering, found: Mapping[Array, np.ndarray]) -> None:
        super().__init__(traced.model, graph=traced.model.captured_graph)
        self._traced, self._values, self._found, self.extra_traceback = traced, lowering.values, found, False

    def run_node(self, node: fx.Node) -> Any:
        address, model = node.meta["address"], self._traced.model
        ours = model.through_edge(address, super().run_node(node))
        if address not in model.edge_quantizers:
            return ours
        array, places, _ = self._values[node]
        assert array.grid is not None
        theirs = torch.from_numpy(array.grid.decode(self._found[array])).flatten()[places].contiguous()
        if (codes := round(float((theirs - ours).abs().max()) / array.grid.scale)) > MOST_CODES:
            raise ExportError(
                f"In {oracle_name()}, {name_of(node) or 'the layer'} ({self._traced.graph.place_of(node)}) "
                f"differs from the model's by {codes} codes, where rounding explains {MOST_CODES}."
            )
        return theirs


def check_operators(
    traced: Traced, lowering: Lowering, trial: Trial, samples: list[dict[str, Tensor]]
) -> None:
    for row, sample in enumerate(samples):
        replay = _Replay(traced, lowering, {array: each[row] for array, each in trial.tensors.items()})
        replay.run(*(sample[name].clone() for name in traced.model.size_limits))
