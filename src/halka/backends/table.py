"""The backends, by their targets' names."""

from halka.backends.backend import Backend
from halka.backends.compressed_tensors.backend import CompressedTensorsBackend
from halka.backends.executorch.backend import ExecuTorchBackend
from halka.backends.gguf.backend import GgufBackend
from halka.backends.litert.backend import LiteRtBackend
from halka.backends.onnx.backend import OnnxBackend
from halka.backends.openvino.backend import OpenVinoBackend
from halka.backends.pytorch.backend import TorchBackend
from halka.errors import RecipeError
from halka.spec import Target

BACKENDS: dict[str, Backend] = {
    each.target.name: each
    for each in (
        OnnxBackend(),
        GgufBackend(),
        TorchBackend(),
        ExecuTorchBackend(),
        OpenVinoBackend(),
        CompressedTensorsBackend(),
        LiteRtBackend(),
    )
}
DEFAULT_BACKEND = next(iter(BACKENDS.values()))


def get_backend(name: str | Backend) -> Backend:
    if isinstance(name, Backend):
        return name
    if name not in BACKENDS:
        raise RecipeError(f"Unknown target '{name}'. The targets are: {', '.join(BACKENDS)}.")
    return BACKENDS[name]


def get_target(name: str) -> Target:
    return get_backend(name).target
