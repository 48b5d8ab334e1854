"""ONNX files, for ONNX Runtime."""

from halka.targets.onnx.export import ExportInfo, export_onnx
from halka.targets.onnx.runner import Runner

__all__ = ["ExportInfo", "Runner", "export_onnx"]
