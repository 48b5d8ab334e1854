"""The two interpreters, behind one interface; and, run as a script, a trial of a file in both.

The Micro interpreter aborts on what it dislikes, and both write to the terminal. So a file is first tried in
a process of its own, which is why this module imports neither torch nor halka.
"""

import os
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

_STEP = 16  # bytes, to which the arena is aligned


def has_micro() -> bool:
    return find_spec("tflite_micro") is not None


class Micro:
    """TensorFlow Lite Micro. With `keep`, each activation has a place of its own, and can be read."""

    def __init__(self, file: bytes, outputs: int, arena: int, keep: bool = False) -> None:
        from tflite_micro import runtime

        config = runtime.InterpreterConfig(int(keep))
        self._outputs, self._inner = outputs, runtime.Interpreter(file, [], arena, config)

    def __call__(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        for index, x in enumerate(inputs):
            self._inner.set_input(x, index)
        self._inner.invoke()
        return list(map(self._inner.get_output, range(self._outputs)))

    def tensor(self, index: int) -> np.ndarray:
        return self._inner.GetTensor(index, 0)["tensor_data"]


class Lite:
    """LiteRT, as an application opens it; or with `reference`, on the kernels that are most like Micro's."""

    def __init__(self, file: bytes, reference: bool = False) -> None:
        from ai_edge_litert.interpreter import Interpreter, OpResolverType

        self._inner = Interpreter(
            model_content=file,
            experimental_op_resolver_type=OpResolverType.BUILTIN_REF if reference else OpResolverType.AUTO,
            experimental_preserve_all_tensors=reference,
        )
        self._inner.allocate_tensors()
        self._inputs, self._outputs = self._inner.get_input_details(), self._inner.get_output_details()

    def __call__(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        for port, x in zip(self._inputs, inputs, strict=True):
            self._inner.set_tensor(port["index"], x)
        self._inner.invoke()
        return [self.tensor(port["index"]) for port in self._outputs]

    def tensor(self, index: int) -> np.ndarray:
        return self._inner.get_tensor(index)


def oracle(file: bytes, outputs: int, arena: int, keep: bool = False) -> Micro | Lite:
    return Micro(file, outputs, arena, keep) if has_micro() else Lite(file, reference=True)


def least_arena(file: bytes, enough: int) -> int:
    """By bisection. The use that the interpreter reports leaves out what it needs while it plans."""
    import resource  # the interpreter is built for Linux alone

    def opens(arena: int) -> bool:
        if not (child := os.fork()):  # a failed allocation may crash
            try:
                resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                os.close(2)
                Micro(file, 0, arena)
                os._exit(0)
            finally:
                os._exit(1)
        return os.waitpid(child, 0)[1] == 0

    Micro(file, 0, enough)
    low, high = 0, -(-enough // _STEP)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if opens(middle * _STEP) else (middle, high)
    return high * _STEP


def _trial(folder: Path) -> None:
    """`folder` has the file and given.npz, whose inputs have a first axis of samples. It gets found.npz."""
    file, given = (folder / "model.tflite").read_bytes(), np.load(folder / "given.npz")
    enough, watched, outputs = int(given["arena"]), given["watched"].tolist(), int(given["outputs"])
    found: dict[str, Any] = {"arena": least_arena(file, enough) if has_micro() else 0}
    if samples := list(zip(*(given[name] for name in given if name.startswith("arr_")), strict=True)):
        interpreter, rows = oracle(file, outputs, enough, keep=True), []
        for sample in samples:
            interpreter(sample)
            rows.append(list(map(interpreter.tensor, watched)))
        found |= {f"tensor_{index}": np.stack([row[at] for row in rows]) for at, index in enumerate(watched)}
        try:
            answers = list(map(Lite(file), samples))
            found |= {f"lite_{at}": np.stack([each[at] for each in answers]) for at in range(outputs)}
        except (RuntimeError, ValueError) as error:
            found["lite_error"] = str(error)
    np.savez(folder / "found.npz", **found)


if __name__ == "__main__":
    _trial(Path(sys.argv[1]))
