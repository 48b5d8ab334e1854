"""ONNX files, for ONNX Runtime."""

from halka.targets.onnx.decoding import greedy
from halka.targets.onnx.export import ExportInfo, export_onnx
from halka.targets.onnx.generator import export_generator
from halka.targets.onnx.profile import profile_layers
from halka.targets.onnx.runner import Runner

__all__ = [
    "ExportInfo",
    "Runner",
    "export_generator",
    "export_onnx",
    "greedy",
    "profile_layers",
]
