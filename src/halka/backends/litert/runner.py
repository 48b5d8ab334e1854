"""A .tflite file in the Micro interpreter, with floats in the model's layout on both sides."""

from collections.abc import Callable
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from halka.backends.litert import interpreters
from halka.backends.litert.flatbuffer import read_network
from halka.backends.litert.network import Network
from halka.backends.litert.trial import ample_arena, arena_of
from halka.backends.memory import Memory
from halka.backends.runner import InputShapes, LibraryRunner
from halka.backends.usage import Preparation, numpy_inputs, script
from halka.calibration import Batch
from halka.deadline import check_deadline
from halka.errors import DataError

IMPORT = "from ai_edge_litert.interpreter import Interpreter"
LOAD = ["interpreter = Interpreter('model.tflite')", "interpreter.allocate_tensors()"]


class TfliteRunner(LibraryRunner):
    @cached_property
    def network(self) -> Network:
        return read_network(self.path)

    @cached_property
    def arena(self) -> int | None:
        return arena_of(self.path.read_bytes(), self.network)

    @cached_property
    def opened(self) -> interpreters.Micro | interpreters.Lite:
        arena = self.arena or ample_arena(self.network)  # so quality is measured in the arena that is stated
        return interpreters.oracle(self.path.read_bytes(), len(self.network.outputs), arena)

    @property
    def multiplications(self) -> int:
        return self.network.multiplications

    @property
    def dtypes(self) -> dict[str, torch.dtype]:
        return {port.name: torch.float32 for port in self.network.inputs}

    @property
    def notes(self) -> list[str]:
        arena = "The working memory is the arena of the reference kernels. CMSIS-NN's may need more."
        return [arena] * bool(self.arena)

    def shapes(self, example: Batch) -> InputShapes:
        return {port.name: ["batch", *port.model_shape[1:]] for port in self.network.inputs}

    def __call__(self, batch: Batch) -> dict[str, Tensor]:
        answers = []
        for sample in self._samples(batch):
            check_deadline()
            answers.append(self.opened(sample))
        return {
            port.name: torch.as_tensor(port.decode(_joined([each[at] for each in answers])))
            for at, port in enumerate(self.network.outputs)
        }

    def _samples(self, batch: Batch) -> list[tuple[np.ndarray, ...]]:
        codes = []
        for port in self.network.inputs:
            if (x := batch.tensors.get(port.name)) is None or x.shape[1:] != port.model_shape[1:]:
                found = "none" if x is None else list(x.shape[1:])
                raise DataError(
                    f"The file's '{port.name}' takes samples of {list(port.model_shape[1:])}, not {found}."
                )
            codes.append(port.encode(x.detach().cpu().float().numpy())[:, None])
        return list(zip(*codes, strict=True))

    def timed(self, batch: Batch) -> Callable[[], object]:
        return partial(self.opened, self._samples(batch)[0])

    def memory(self, batch: Batch) -> Memory | None:
        return Memory(None, self.arena) if self.arena else None

    def usage(self, batch: Batch, prepared: Preparation | None, ending: list[str]) -> str:
        feed = {port.name: np.empty(port.model_shape, np.float32) for port in self.network.inputs}
        imports, lines, given, _ = numpy_inputs(feed, prepared)
        body = [*LOAD, *lines]
        for at, port in enumerate(self.network.inputs):
            x = f"np.moveaxis({given[port.name]}, 1, -1)" if port.channels_last else given[port.name]
            body += [
                f"port = interpreter.get_input_details()[{at}]",
                "scale, zero_point = port['quantization']",
                f"codes = np.rint({x} / scale) + zero_point",
                "interpreter.set_tensor(port['index'], codes.clip(-128, 127).astype(np.int8))",
            ]
        body += [
            "interpreter.invoke()",
            "port = interpreter.get_output_details()[0]",
            "scale, zero_point = port['quantization']",
            "output = (interpreter.get_tensor(port['index']).astype(np.float32) - zero_point) * scale",
            *["output = np.moveaxis(output, -1, 1)"] * self.network.outputs[0].channels_last,
        ]
        return script([IMPORT, *imports], [*body, *ending])


def _joined(rows: list[np.ndarray]) -> np.ndarray:
    """A model that squeezes its result gives one sample no batch axis."""
    if len(rows) == 1:
        return np.asarray(rows[0])
    return np.concatenate(rows) if rows[0].shape[:1] == (1,) else np.stack(rows)
