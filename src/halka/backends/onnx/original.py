"""The ONNX file that a model came from, as the reference that its results are measured against."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from halka.backends.onnx.runner import OnnxRunner
from halka.backends.runner import LayerRun
from halka.backends.verify import verify
from halka.calibration import Batch
from halka.errors import ExportError, ModelError
from halka.lifting import OnnxModel

_IN_HALF = 2e-2  # the relative error that a file's float16 arithmetic may have


@dataclass(eq=False)
class OriginalRunner(OnnxRunner):
    """`named` is the same model as halka writes it, whose nodes tell their layers."""

    named: Path

    def profile(self, batch: Batch, layers: Collection[str]) -> dict[str, LayerRun]:
        return OnnxRunner(self.named, self.threads).profile(batch, layers)


def checked_original(model: OnnxModel, example: Batch, threads: int) -> OnnxRunner:
    """The file in ONNX Runtime, once the module that was lifted from it has answered alike."""
    lifted = model.lifted
    runner = OnnxRunner(lifted.path, threads)
    runner.held = lifted.held
    runner(example)
    try:
        tolerance = _IN_HALF if lifted.in_half else 0
        verify("ONNX Runtime", lambda inputs: runner(Batch(inputs)), model, [example.inputs], tolerance)
    except ExportError as error:
        raise ModelError(f"halka does not compute {lifted.path.name} as the runtime does. {error}") from error
    return runner
