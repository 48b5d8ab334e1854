"""`compress --target litert`: the folder, the firmware's files, ONNX files as models, and budgets."""

import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from commands import run as command
from micro_support import graph_of, in_micro, operators_of
from onnx_graphs import answers, error, graph, noise, saved, weights
from support import SmallResNet, batches, mlp, relative_error, run
from tflite_micro import runtime
from torch import nn

import halka
from halka.backends.backend import ExportOptions
from halka.backends.inventory import Inventory, LayerCosts
from halka.backends.litert.flatbuffer import BUILTINS
from halka.backends.table import BACKENDS
from halka.calibration import Batch
from halka.deadline import OutOfTime
from halka.errors import BudgetError, ExportError, HalkaError
from halka.search.cuts import Widths
from halka.search.integer_space import IntegerSpace
from halka.tasks import task_for

pytestmark = pytest.mark.usefixtures("unmeasured")
FIRMWARE = """
#include <cstdio>
#include "model.h"
enum { kTfLiteOk };
struct Resolver { METHODS };
template <class T, int N> void show(const T (&x)[N]) { for (int v : x) printf("%d ", v); puts(""); }
int main() {
  Resolver resolver;
  SHOWN
  printf("%d %d\\n", PREFIX_ARENA_BYTES, int(uintptr_t(prefix_model) % 16));
  return !PREFIX_ADD_OPERATORS(resolver);
}
"""


def firmware_prints(folder, build, prefix, *statements):
    """The lines of a C++ program that is linked with model.c, compiled as C."""
    methods = (f'int Add{x.method}() {{ puts("{x.method}"); return 0; }}' for x in BUILTINS.values())
    source = FIRMWARE.replace("METHODS", " ".join(methods)).replace("SHOWN", " ".join(statements))
    (build / "main.cc").write_text(source.replace("PREFIX", prefix.upper()).replace("prefix", prefix))
    strict = ["-Wall", "-Wextra", "-Werror", "-pedantic", f"-I{folder}"]
    for arguments in (
        ["gcc", "-std=c11", "-c", folder / "model.c"],
        ["g++", "-xc++", "-fsyntax-only", folder / "model.c"],
        ["g++", "main.cc", "model.o"],
    ):
        subprocess.run([*arguments, *strict], cwd=build, check=True)
    return subprocess.check_output(build / "a.out", text=True).splitlines()


@pytest.fixture(scope="module")
def compressed(tmp_path_factory):
    torch.manual_seed(0)
    model, folder = SmallResNet(), tmp_path_factory.mktemp("micro")
    x = torch.randn(96, 3, 12, 10)
    np.savez(folder / "data.npz", x=x, y=run(model, x).argmax(1))
    return (
        model,
        x,
        halka.compress(model, folder / "data.npz", target="litert", out=folder / "out").report,
        folder,
    )


def test_the_report_has_the_flash_the_least_arena_and_the_multiplications(compressed):
    model, x, report, folder = compressed
    path, new = folder / "out/model.tflite", report.compressed
    assert new.bytes == path.stat().st_size and new.latency is None
    assert (
        new.multiplications == 12 * 10 * 8 * 27 + 4 * 6 * 5 * 8 * 72 + 80 == report.original.multiplications
    )
    foreseen = BACKENDS["litert"].inventory(model, Batch({"image": x}))
    assert (foreseen.bytes, foreseen.memory) == (new.bytes, new.working_memory_bytes)
    in_micro(path, x[:1].movedim(1, -1), arena=new.working_memory_bytes)
    with pytest.raises(RuntimeError, match="allocate"):
        in_micro(path, x[:1].movedim(1, -1), arena=new.working_memory_bytes - 16)
    text, page = " ".join(str(report).split()), (folder / "out/report.html").read_text("utf-8")
    for shown in (text, page):
        assert "Tensor arena" in shown and "is an estimate" in shown and "CMSIS-NN" in shown
        assert "activations peak in stem.0" in shown and "nan" not in re.findall(r"\w+", shown)
    assert not report.details.notes


def test_the_folder_works_in_the_commands_and_by_the_reports_lines(compressed, monkeypatch):
    model, x, report, folder = compressed
    assert halka.evaluate(folder / "out", folder / "data.npz").scores["accuracy"] > 95
    assert "Multiplications" in command("bench", folder / "out").stdout
    monkeypatch.chdir(folder / "out")
    exec(report.details.usage, found := {})
    assert relative_error(torch.tensor(found["output"]), run(model, torch.ones_like(x[:1]))) < 0.05


def test_the_firmware_has_the_file_its_operators_and_a_case_to_check_a_board_by(compressed, tmp_path):
    *_, report, folder = compressed
    shown = [f"show(smallresnet_{name});" for name in ("model", "test_input", "test_output")]
    shown.append('printf("%.9g %d\\n", SMALLRESNET_INPUT_SCALE, SMALLRESNET_INPUT_ZERO_POINT);')
    file, given, wanted, grid, arena, *added = firmware_prints(
        folder / "out", tmp_path, "smallresnet", *shown
    )
    file = bytes(map(int, file.split()))
    assert file == (folder / "out/model.tflite").read_bytes()
    assert arena == f"{report.compressed.working_memory_bytes} 0"
    assert sorted(added) == ["Add", "Conv2D", "FullyConnected", "MaxPool2D", "Mean"]
    interpreter = runtime.Interpreter.from_bytes(file, arena_size=int(arena.split()[0]))
    interpreter.set_input(np.array(given.split(), np.int8).reshape(1, 12, 10, 3), 0)
    interpreter.invoke()
    assert interpreter.get_output(0).flatten().tolist() == list(map(int, wanted.split()))
    own = interpreter.get_input_details(0)["quantization_parameters"]
    assert list(map(np.float32, grid.split())) == [own["scales"][0], own["zero_points"][0]]


def test_a_users_names_stay_harmless_in_c(tmp_path):
    names = ["a*/\n#error b", "a b??/", "int", "名"]

    class Named(nn.Sequential):
        def forward(self, x):
            return dict.fromkeys(names, super().forward(x))

    model, data = Named(nn.Linear(4, 2)), batches(8, 4)
    small, task = (
        halka.quantize(model, data, target="litert"),
        replace(task_for(model), name='/x/"; \\ é-k.py:f'),
    )
    BACKENDS["litert"].export(task, small, tmp_path, Batch({"x": data[0]}), ExportOptions())
    outputs = re.findall(r"k_test_output\w*", (tmp_path / "model.h").read_text())
    lines = firmware_prints(tmp_path, tmp_path, "k", *(f"show({name});" for name in outputs))
    assert len(set(outputs)) == 4 and len(set(lines[:4])) == 1


@pytest.mark.parametrize("batch", ["N", 1])
def test_an_onnx_file_serves_as_the_model(batch, tmp_path):
    text = f"""(float[{batch}, 8, 6, 2] x) => (float[{batch}, 1] y) {{
        t = Transpose<perm=[0, 3, 1, 2]>(x)
        c = Conv<auto_pad="SAME_UPPER", strides=[2, 2]>(t, w1)
        r = Clip(c, low, high)
        p = MaxPool<kernel_shape=[2, 2], pads=[0, 0, 1, 1]>(r)
        g = HardSigmoid(p)
        m = Mul(p, g)
        a = GlobalAveragePool(m)
        f = Flatten(a)
        y = Gemm<transB=1>(f, w2, b)
    }}"""
    tensors = {"w1": weights(8, 2, 3, 3), "w2": weights(1, 8), "b": noise(1)}
    file = saved(graph(text, low=np.float32(0), high=np.float32(6), **tensors), tmp_path)
    np.savez(tmp_path / "data.npz", x=(x := noise(24, 8, 6, 2)))
    result = halka.compress(file, tmp_path / "data.npz", target="litert", recipe="int8", out=tmp_path / "out")
    path = tmp_path / "out/model.tflite"
    assert operators_of(path)[0] == "CONV_2D" and "TRANSPOSE" not in operators_of(path)
    exact = np.concatenate([answers(file, x=row[None])[0] for row in x])
    assert error(in_micro(path, torch.tensor(x))[0], exact) < 0.03
    again = halka.load(tmp_path / "out", halka.load(file))
    assert torch.equal(run(again, torch.tensor(x[:1])), run(result.model, torch.tensor(x[:1])))


def test_an_onnx_operator_without_a_kernel_is_named_with_its_place(tmp_path):
    text = "(float[N, 8] x) => (float[N, 8] y) { [dense] a = MatMul(x, w) y = Elu(a) }"
    with pytest.raises(ExportError, match=r"elu \(after dense\)"):
        halka.compress(saved(graph(text, w=weights(8, 8)), tmp_path), {"x": noise(16, 8)}, target="litert")


def test_a_squeezed_result_has_a_value_for_each_sample():
    class Regressor(nn.Sequential):
        def forward(self, x):
            return super().forward(x).squeeze()

    result = halka.compress(Regressor(nn.Linear(8, 1)), batches(16, 8), target="litert", recipe="int8")
    assert result.report.quality.agreement["relative_error"] < 0.03


def test_without_the_micro_interpreter_litert_stands_in_and_the_arena_is_an_estimate(
    compressed, tmp_path, monkeypatch
):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['tflite_micro'] = None")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setitem(sys.modules, "tflite_micro", None)
    model, _, measured, folder = compressed
    with pytest.raises(HalkaError, match="x86-64 Linux"):
        halka.compress(model, folder / "data.npz", target="litert", max_memory="8kB")
    report = halka.compress(model, folder / "data.npz", target="litert", out=tmp_path / "out").report
    assert "NOT VERIFIED" in str(report.notes) and report.compressed.working_memory_bytes is None
    assert report.quality.scores == measured.quality.scores
    [arena] = re.findall(
        r"An estimate.*?ARENA_BYTES (\d+)", (tmp_path / "out/model.h").read_text(), re.DOTALL
    )
    assert 1 <= int(arena) / measured.compressed.working_memory_bytes < 1.5


def test_a_limit_on_the_arena_cuts_the_tensors_that_are_alive_at_the_peak():
    """The first layer's outputs set the arena, though the second's would be cheaper to cut."""

    def measure(widths, _):
        a, b = widths.get("a", 8), widths.get("b", 8)
        layers = {"a": LayerCosts(a, a, 0, 0), "b": LayerCosts(a * b, a * b, 0, 0)}
        alive = [{"": 10, "a": 100 * a}, {"a": 100 * a, "b": b}, {"b": b}]
        return Inventory(a + a * b, 500 + a + a * b, 1000 + 100 * a + 10, layers, alive)

    def group(name, error, *shares):
        return Widths(name=name, kind="channels", units=[8, 6, 4, 2], error=error, shares=shares)

    groups = [group("a", [0, 1, 2, 3], ("a", 0, 1), ("b", 1, 1)), group("b", [0, 0.1, 0.2, 0.3], ("b", 0, 1))]
    space, errors = IntegerSpace(measure, groups), np.eye(4)[0]
    assert space.solve(errors, np.array([np.inf, np.inf, np.inf, 1610])).widths == {"a": 6}
    assert space.solve(errors, np.array([np.inf, np.inf, 540, np.inf])).widths == {"b": 4}
    assert space.solve(errors, np.array([np.inf, np.inf, np.inf, 1200])) is None


def stripes(count):
    """Signals of four frequencies, in noise."""
    labels = torch.randint(4, (count,))
    waves = (torch.arange(32) * (labels[:, None] + 1) * 0.5 + 6 * torch.rand(count, 1)).sin()
    return (waves + 0.8 * torch.randn(count, 32))[:, None], labels


def test_a_search_fits_the_flash_and_the_arena_and_its_recipe_gives_the_same_file(tmp_path, monkeypatch):
    model = nn.Sequential(
        *(nn.Conv1d(1, 64, 5), nn.BatchNorm1d(64), nn.ReLU(), nn.Conv1d(64, 32, 3), nn.ReLU()),
        *(nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(32, 4)),
    )
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for x, y in map(stripes, [64] * 60):
        optimizer.zero_grad(), nn.functional.cross_entropy(model(x), y).backward(), optimizer.step()
    np.savez(data := tmp_path / "data.npz", **dict(zip("xy", stripes(600), strict=True)))
    monkeypatch.setattr("halka.search.integer_problem._ENOUGH_SAMPLES", 40_000)
    limits = {"max_size": "3kB", "max_memory": 4096, "speedup": 30}
    report = halka.compress(model.eval(), data, target="litert", out=tmp_path / "out", **limits).report
    path, (x, y) = tmp_path / "out/model.tflite", stripes(200)
    assert path.stat().st_size <= 3000 and report.speedup >= 30 and len(report.search.rungs) == 2
    assert list(graph_of(path).tensors[0].shape) == [1, 1, 32]
    assert (in_micro(path, x, arena=4096)[0].argmax(1) == y).float().mean() > 0.9
    assert report.recipe["steps"][1]["finetune"]["retrain"]
    halka.compress(model, data, target="litert", recipe=tmp_path / "out/recipe.yaml", out=tmp_path / "again")
    assert (tmp_path / "again/model.tflite").read_bytes() == path.read_bytes()


def test_cuts_that_had_no_time_are_measured_by_a_rerun_and_limits_that_none_meets_get_no_training(tmp_path):
    def late(*_):
        raise OutOfTime

    def nearest():
        with pytest.raises(BudgetError, match="over 500 B") as caught:
            halka.compress(model, data, target="litert", max_size=500, checkpoint=tmp_path)
        return caught.value.nearest.report.search

    model, data = mlp(), batches(32, 64)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("halka.pruning.Prunables.width_errors", late)
        hurried = nearest()
    whole = nearest()
    assert (hurried.ended, whole.ended) == ("time", "finished")
    assert whole.rungs[-1].bytes < hurried.rungs[-1].bytes and "training" not in whole.seconds


def test_where_channels_cannot_meet_the_arena_the_resolution_is_cut(tmp_path, monkeypatch):
    monkeypatch.setattr("halka.search.integer_problem._ENOUGH_SAMPLES", 0)
    model = nn.Sequential(nn.Conv2d(1, 8, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()).eval()
    data = [nn.functional.interpolate(torch.rand(16, 1, 2, 2), 32, mode="bilinear") for _ in range(3)]
    result = halka.compress(model, data, target="litert", max_memory="7kB", out=tmp_path)
    [found] = in_micro(tmp_path / "model.tflite", data[0].movedim(1, -1), arena=7000)
    assert "resize" in result.report.recipe["steps"][0] and relative_error(found, run(model, data[0])) < 0.05
    assert operators_of(tmp_path / "model.tflite")[0] == "RESIZE_BILINEAR"


def test_a_default_that_misses_the_floor_is_trained_on_its_grids(monkeypatch):
    monkeypatch.setattr("halka.search.fallback._QAT_STEPS", 5)
    data = [x * torch.tensor([1000.0, *[1] * 7]) for x in batches(64, 8)]
    model = mlp(8, 16, 4)
    model[0].weight.data[:, 0] = 0
    report = halka.compress(model, data, target="litert").report
    assert "QAT" in report.floor.given_up and report.floor.misses and report.training[0].steps == 5
