"""The runtimes, by their targets' names."""

from halka.backends.backend import Backend
from halka.backends.executorch.backend import ExecuTorchBackend
from halka.backends.onnx.backend import OnnxBackend
from halka.backends.pytorch.backend import TorchBackend

BACKENDS: dict[str, Backend] = {
    each.target.name: each for each in (OnnxBackend(), TorchBackend(), ExecuTorchBackend())
}
