"""Make a trained neural network smaller and faster, and prove it."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from halka.errors import BudgetError, HalkaError, HalkaWarning

if TYPE_CHECKING:
    from halka import numerics
    from halka.api.bench import bench
    from halka.api.compress import compress
    from halka.api.evaluate import evaluate
    from halka.api.inspect import inspect
    from halka.api.models import export, load, save
    from halka.api.training import finetune, freeze, make_trainable
    from halka.api.transforms import prune, quantize
    from halka.numerics import Format
    from halka.pipeline.destination import Result
    from halka.report import Report
    from halka.spec import Recipe

# The runtimes read these when they are imported. Without them, they keep a device id and send events home.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")

__version__ = "0.2.0"
__all__ = [
    "BudgetError",
    "Format",
    "HalkaError",
    "HalkaWarning",
    "Recipe",
    "Report",
    "Result",
    "bench",
    "compress",
    "evaluate",
    "export",
    "finetune",
    "freeze",
    "inspect",
    "load",
    "make_trainable",
    "numerics",
    "prune",
    "quantize",
    "save",
]

# Imported on first use, so that `halka --help` does not wait for PyTorch.
_HOMES = {
    "Format": "numerics",
    "Recipe": "spec",
    "Report": "report",
    "Result": "pipeline.destination",
    "bench": "api.bench",
    "compress": "api.compress",
    "evaluate": "api.evaluate",
    "export": "api.models",
    "finetune": "api.training",
    "freeze": "api.training",
    "inspect": "api.inspect",
    "load": "api.models",
    "make_trainable": "api.training",
    "prune": "api.transforms",
    "quantize": "api.transforms",
    "save": "api.models",
}


def __getattr__(name: str) -> Any:
    if name == "numerics":
        return importlib.import_module("halka.numerics")
    if name not in _HOMES:
        raise AttributeError(f"module 'halka' has no attribute '{name}'")
    return getattr(importlib.import_module(f"halka.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted([*__all__, "__version__"])
