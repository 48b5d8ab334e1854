"""halka's CPU kernels beside PyTorch's and ONNX Runtime's. docs/benchmarks.md has the method."""

from kernel_layers import curves, goals
from kernel_models import build, time
from place import Place


def row(name: str, place: Place) -> dict:
    if name == "layers":
        return {"shapes": goals()}
    if name == "curves":
        return {"tokens": curves()}
    return {"scores": build(name, place.data, place.work), "ms": time(name, place.work)}
