import gzip
import sys

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper

from halka.backends.onnx.backend import OnnxRunner
from halka.calibration import Batch
from halka.measure import costs, latency, machine
from halka.measure.costs import resize_inputs


def matmul_file(path, width, **options):
    weight = numpy_helper.from_array(np.random.default_rng(0).random((width, width), np.float32), "w")
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, width]) for name in "xy")
    graph = helper.make_graph([helper.make_node("MatMul", ["x", "w"], ["y"])], "g", [x], [y], [weight])
    onnx.save(
        helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)]), path, **options
    )
    return path


def test_size_counts_external_data_and_no_stray_file(tmp_path):
    path = matmul_file(tmp_path / "model.onnx", 64, save_as_external_data=True, location="weights.bin")
    (tmp_path / "model.onnx.data").write_bytes(bytes(100_000))
    assert OnnxRunner(path, 1).bytes == path.stat().st_size + 64 * 64 * 4


def test_gzipped_size_in_pieces_is_gzips(tmp_path):
    content = 2 * (bytes(4_400_000) + np.random.default_rng(0).bytes(100_000))
    (tmp_path / "file").write_bytes(content)
    expected = len(gzip.compress(content, 6))
    assert costs.gzip_bytes([tmp_path / "file"], threads=2) == pytest.approx(expected, rel=0.01)


@pytest.mark.skipif(sys.platform == "win32", reason="peak memory is not measured on Windows")
def test_peak_memory_is_the_files_and_not_this_processs(tmp_path):
    ballast = np.ones(300_000_000, np.uint8)
    small, large = (
        OnnxRunner(matmul_file(tmp_path / "m.onnx", width), 1).memory(Batch({"x": torch.ones(1, width)}))
        for width in (8, 3000)
    )
    weights = 3000 * 3000 * 4
    assert small.process < ballast.nbytes / 2
    assert large.process - small.process > weights
    # Without Python and the runtime. On opening, that holds up to three copies of a weight.
    assert small.working < small.process / 10
    assert weights < large.working < 3.5 * weights


def test_models_take_turns_and_each_gets_its_own_time(monkeypatch):
    now, log = [0.0], []

    def costing(name, seconds):
        def call():
            now[0] += seconds
            log.append(name)

        return call

    monkeypatch.setattr(latency.time, "perf_counter", lambda: now[0])
    monkeypatch.setattr(latency, "wait_until_idle", lambda: log.append(" "))
    slow, fast = latency.time_calls([costing("a", 0.2), costing("b", 0.003)], rounds=3)
    assert (slow.median_ms, fast.median_ms) == pytest.approx((200, 3))
    assert [turn[0] for turn in "".join(log).split()] == list("abbaab")


def test_timing_waits_for_spinning_threads_to_stop(monkeypatch):
    used = iter([0, 0.01, 0.01, 0.02, 0.02, 0.02, "left over"])
    monkeypatch.setattr(latency.time, "process_time", lambda: next(used))
    latency.wait_until_idle()
    assert list(used) == ["left over"]


@pytest.mark.skipif(sys.platform == "darwin", reason="the name comes from sysctl")
@pytest.mark.parametrize(
    ("info", "name"),
    [
        ("model\t\t: 49\nmodel name\t: AMD EPYC 7B12\n", "AMD EPYC 7B12"),
        ("CPU part\t: 0xd0b\n\nCPU part\t: 0xd05\n\nCPU part\t: 0xd05\n", "(CPU part 0xd05 and 0xd0b)"),
    ],
)
def test_the_cpu_is_named_on_x86_and_on_arm(info, name, tmp_path, monkeypatch):
    (tmp_path / "cpuinfo").write_text(info)
    monkeypatch.setattr(machine, "_CPU_INFO", tmp_path / "cpuinfo")
    assert machine.this_machine().cpu.endswith(name)


def test_only_the_batch_axis_is_resized():
    inputs = {"x": torch.zeros(7, 2, 4), "table": torch.zeros(2, 4)}
    resized = resize_inputs(inputs, {"x": ["sequence", "batch", 4], "table": [2, 4]}, 5)
    assert {name: tuple(value.shape) for name, value in resized.items()} == {"x": (7, 5, 4), "table": (2, 4)}
