"""The runtimes, by their targets' names."""

from halka.targets.executorch.runtime import ExecuTorchRuntime
from halka.targets.onnx.runtime import OnnxRuntime
from halka.targets.pytorch.runtime import TorchRuntime
from halka.targets.runtime import Runtime

RUNTIMES: dict[str, Runtime] = {
    each.target.name: each for each in (OnnxRuntime(), TorchRuntime(), ExecuTorchRuntime())
}
