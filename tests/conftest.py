import gc
import os
from contextlib import contextmanager
from functools import cache, partial

import pytest
import torch

import halka  # noqa: F401  (before any test imports onnxruntime, whose telemetry it turns off)

# isort: split
from torch._export import utils as export_utils
from torch.onnx._internal.exporter._registration import ONNXRegistry

from halka.session import Session

# A third of a tiny model's export goes to listing the operators again, and a sixth to the garbage collector.
ONNXRegistry.from_torchlib = staticmethod(cache(ONNXRegistry.from_torchlib))
export_utils._materialize_cpp_cia_ops = cache(export_utils._materialize_cpp_cia_ops)
gc.set_threshold(100_000)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="session")
def own_cache(tmp_path_factory):
    """Workers share it, so that each kernel is compiled once."""
    run = tmp_path_factory.getbasetemp()
    os.environ["HALKA_CACHE"] = str((run.parent if "PYTEST_XDIST_WORKER" in os.environ else run) / "cache")


@pytest.fixture(scope="session")
def without_measuring():
    """Where no test looks at time, memory or charts: those take most of a tiny model's `compress`."""

    @contextmanager
    def patched():
        with pytest.MonkeyPatch.context() as monkeypatch:
            monkeypatch.setattr("halka.measure.latency.wait_until_idle", lambda: None)
            monkeypatch.setattr("halka.measure.latency._TURN_CALLS", 1)
            monkeypatch.setattr("halka.report.html.pareto_plots", lambda report: [])
            monkeypatch.setattr("halka.quantization.run.diagnose", lambda *_: {})
            runners = {"onnx": "Onnx", "executorch": "Pte", "pytorch": "Torch", "openvino": "OpenVino"}
            for package, name in runners.items():
                monkeypatch.setattr(f"halka.backends.{package}.backend.{name}Runner.memory", lambda *_: None)
            yield

    return patched


@pytest.fixture
def unmeasured(without_measuring):
    with without_measuring():
        yield


@pytest.fixture
def exported_once(unmeasured, monkeypatch):
    """Where no test looks at the original's size either, a recipe's file stands in for the original's."""
    evaluate = Session.evaluate

    def remembering(session, model, folder, *more, **options):
        session.open_original = partial(session.open, folder)
        return evaluate(session, model, folder, *more, **options)

    monkeypatch.setattr(Session, "export_original", lambda session: None)
    monkeypatch.setattr(Session, "evaluate", remembering)
