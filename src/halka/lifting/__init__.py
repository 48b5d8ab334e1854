"""An ONNX file as a module: reading it, lifting its layers, and running the nodes between them."""

from halka.lifting.files import is_onnx, read_onnx
from halka.lifting.model import OnnxModel, is_as_lifted, lift
from halka.lifting.ports import Port, Ports, check_inputs, ports_of

__all__ = [
    "OnnxModel",
    "Port",
    "Ports",
    "check_inputs",
    "is_as_lifted",
    "is_onnx",
    "lift",
    "ports_of",
    "read_onnx",
]
