"""An ONNX file as it is measured."""

from collections.abc import Callable, Collection
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from halka.backends.memory import Memory, memory_of
from halka.backends.onnx.file import OnnxFile
from halka.backends.onnx.profile import profile_layers
from halka.backends.onnx.usage import usage_lines
from halka.backends.runner import LIKE_UNCACHED, InputShapes, LayerRun, LibraryRunner
from halka.backends.usage import Preparation
from halka.calibration import Batch
from halka.graph.kv_cache import Step, before_last, stepping
from halka.lifting.files import files_of
from halka.scratch import scratch_folder


class OnnxRunner(LibraryRunner):
    @cached_property
    def opened(self) -> OnnxFile:
        return OnnxFile(self.path, self.threads)

    @cached_property
    def holding(self) -> OnnxFile:
        return OnnxFile(self.path, self.threads, held=self.held)

    @cached_property
    def files(self) -> list[Path]:
        return files_of(self.path)

    @property
    def dtypes(self) -> dict[str, torch.dtype]:
        shapes = self.shapes(Batch({}))
        kinds = {arg.name: arg.type for arg in self.opened.session.get_inputs() if arg.name in shapes}
        return {name: torch.float32 if "float" in kind else torch.int64 for name, kind in kinds.items()}

    @property
    def caches(self) -> bool:
        return self.opened.caches

    def shapes(self, example: Batch) -> InputShapes:
        return LIKE_UNCACHED if self.opened.caches else self.opened.shapes

    def __call__(self, batch: Batch) -> dict[str, Tensor]:
        return (self.holding if self.held else self.opened)(batch.tensors)

    def timed(self, batch: Batch) -> Callable[[], object]:
        return partial(self.opened.session.run, None, self.opened.feed(batch.tensors))

    def timed_step(self, batch: Batch) -> Callable[[], object] | None:
        if not self.opened.caches:
            return None
        before, last = before_last(batch.tensors)
        past: dict[str, np.ndarray] = {}
        self.opened.decoder(past)(before)
        return partial(self.opened.session.run, None, self.opened.feed(last, past))

    def steps(self, batch: Batch) -> Step | None:
        return stepping(self.opened.decoder(), batch.tensors) if self.opened.caches else None

    def memory(self, batch: Batch) -> Memory | None:
        with scratch_folder() as scratch:
            arrays = scratch / "feed.npz"
            np.savez(arrays, *self.opened.feed(batch.tensors).values())
            self.close()  # or the file would be in memory twice
            return memory_of(Path(__file__).with_name("probe.py"), self.path, arrays, self.threads or 0)

    def profile(self, batch: Batch, layers: Collection[str]) -> dict[str, LayerRun]:
        self.close()  # it is opened anew, with the profiler on
        return profile_layers(self.path, batch.tensors, self.threads, layers)

    def usage(self, batch: Batch, prepared: Preparation | None, ending: list[str]) -> str:
        return usage_lines(self.opened, self.path.name, batch, prepared, ending)
