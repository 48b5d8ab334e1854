"""ONNX files from elsewhere, beside other quantizers. docs/benchmarks.md has the method."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from feeds import Feed
from onnx_applications import APPLICATIONS, Files
from onnxruntime import quantization
from pages.onnx_files import FROM_PYTORCH, PEERS
from peers import DYNAMIC_OPERATORS, WEIGHTS, FeedReader
from place import Place
from runtimes import median_ms, onnx_runtime
from scores import Answers

from halka.errors import brief

_ROUNDS = 15
_MOST_VALUES = 2**24  # to calibrate a peer on, since ONNX Runtime's keeps every activation


class Run:
    def __init__(self, name: str, place: Place) -> None:
        self.work, self.answers = place.work, Answers()
        self.application = APPLICATIONS[name](place.data, place.work)
        self.calls = self.application.calls()

    def files(self, method: str) -> Files:
        own = self.application.files
        return own if method == "fp32" else {part: self.work / method / part / "model.onnx" for part in own}

    def score(self, method: str) -> dict:
        return self.answers.score(
            method, self.application.answers(self.files(method)), self.application.score
        )


def _prepared(source: Path, path: Path) -> Path:
    """In opset 13 at least, which scales by channel need, and after ONNX Runtime's `quant_pre_process`."""
    model = onnx.load(source)
    onnx.save(onnx.version_converter.convert_version(model, max(13, model.opset_import[0].version)), path)
    quantization.quant_pre_process(path, path, skip_symbolic_shape=True)
    return path


def _static(source: Path, path: Path, feeds: list[Feed]) -> None:
    operators = ["Conv", "MatMul", "Gemm", "Gather"] if "input_ids" in feeds[0] else None
    options = {"activation_type": quantization.QuantType.QUInt8, "op_types_to_quantize": operators}
    quantization.quantize_static(_prepared(source, path), path, FeedReader(feeds), **options, **WEIGHTS)


def _dynamic(source: Path, path: Path, feeds: list[Feed]) -> None:
    operators = DYNAMIC_OPERATORS if "input_ids" in feeds[0] else None
    options = WEIGHTS if operators else {"weight_type": quantization.QuantType.QUInt8}
    untyped = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    quantization.quantize_dynamic(_prepared(source, path), path, operators, **options, extra_options=untyped)


def _nncf(source: Path, path: Path, feeds: list[Feed]) -> None:
    import nncf

    kind = nncf.ModelType.TRANSFORMER if "input_ids" in feeds[0] else None
    model = onnx.load(_prepared(source, path))
    onnx.save(nncf.quantize(model, nncf.Dataset(feeds), subset_size=len(feeds), model_type=kind), path)


def _onnxsim(source: Path, path: Path, feeds: list[Feed]) -> None:
    import onnxsim

    model = onnx.load(_prepared(source, path))
    onnx.save(onnxsim.quantize_static(model, feeds[:64], full_graph="input_ids" not in feeds[0]), path)


def peer(run: Run, method: str, build: Callable[[Path, Path, list[Feed]], None]) -> dict:
    try:
        for part, path in run.files(method).items():
            path.parent.mkdir(parents=True)
            feeds = run.calls[part]
            most = max(8, _MOST_VALUES // max(x.size for x in feeds[0].values()))
            build(run.application.files[part], path, feeds[:most])
        return run.score(method)
    except Exception as error:  # a peer that cannot take a file is a result too
        return {"failed": brief(error)}


def ours(run: Run, place: Place) -> dict[str, dict]:
    seconds, flags = 0, run.application.flags
    for part, path in run.application.files.items():
        (folder := run.work / "calls" / part).mkdir(parents=True)
        for number, feed in enumerate(run.calls[part]):
            np.savez(folder / f"{number:04}.npz", **feed)
        seconds += place.compress(path, run.files("halka")[part].parent, f"--data={folder}", *flags)[
            "seconds"
        ]
    methods = {"halka": run.score("halka") | {"seconds": seconds}}
    if model := getattr(run.application, "model", None):
        data = f"--data={place.data / run.application.calibration}"
        place.compress(model, run.files(FROM_PYTORCH)["model"].parent, data, *flags)
        methods[FROM_PYTORCH] = run.score(FROM_PYTORCH)
    return methods


def row(name: str, place: Place) -> dict:
    run = Run(name, place)
    methods = {"fp32": run.score("fp32")} | ours(run, place)
    for method, build in zip(PEERS, (_static, _dynamic, _nncf, _onnxsim), strict=True):
        methods[method] = peer(run, method, build)
    working = [method for method, facts in methods.items() if "score" in facts]
    for part, (feed, *_) in run.calls.items():
        paths = {method: run.files(method)[part] for method in working}
        if "scales" in feed:  # or each call would speak for another length of time
            feed["scales"][2] = 0
        calls = {method: partial(onnx_runtime(path), feed) for method, path in paths.items()}
        for method, ms in median_ms(calls, _ROUNDS).items():
            methods[method].setdefault("parts", {})[part] = {"ms": ms, "bytes": paths[method].stat().st_size}
    return {"methods": methods}
