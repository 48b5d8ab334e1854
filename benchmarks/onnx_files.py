"""Compress ONNX files from elsewhere, beside other quantizers. docs/benchmarks.md has the method."""

import shutil
import time
from functools import partial
from pathlib import Path

import no_telemetry  # noqa: F401
import numpy as np
import onnx
import records
from feeds import Feed
from onnx_applications import APPLICATIONS, Files
from onnxruntime import quantization
from pages.onnx_files import BENCHMARK, FROM_PYTORCH, PEERS, render
from peers import DYNAMIC_OPERATORS, WEIGHTS, FeedReader
from runtimes import THREADS, circumstances, halka_command, median_ms, onnx_runtime
from staged import Facts, parser_for, run_stages

from halka.errors import brief

_ROUNDS = 15
_MOST_VALUES = 2**24  # to calibrate a peer on, since ONNX Runtime's keeps every activation


class Run:
    def __init__(self, name: str, data: Path, work: Path) -> None:
        self.data, self.work, self.facts = data, work, Facts(work)
        self.application = APPLICATIONS[name](data, work)

    def files(self, method: str) -> Files:
        own = self.application.files
        return own if method == "fp32" else {part: self.work / method / part / "model.onnx" for part in own}

    def calls(self, part: str) -> list[Feed]:
        return [dict(np.load(file)) for file in sorted((self.work / "calls" / part).iterdir())]

    def score(self, method: str) -> None:
        self.facts.add_score(method, self.application.answers(self.files(method)), self.application.score)


def prepare(run: Run) -> None:
    for part, feeds in run.application.calls().items():
        (folder := run.work / "calls" / part).mkdir(parents=True, exist_ok=True)
        for number, feed in enumerate(feeds):
            np.savez(folder / f"{number:04}.npz", **feed)
    run.score("fp32")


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


def peers(run: Run) -> None:
    for method, build in zip(PEERS, (_static, _dynamic, _nncf, _onnxsim), strict=True):
        try:
            for part, path in run.files(method).items():
                path.parent.mkdir(parents=True, exist_ok=True)
                feeds = run.calls(part)
                most = max(8, _MOST_VALUES // max(x.size for x in feeds[0].values()))
                build(run.application.files[part], path, feeds[:most])
            run.score(method)
        except Exception as error:
            run.facts.add(method, {"failed": brief(error)})


def compress(run: Run) -> None:
    def by_command(method: str, part: str, model: Path | str, data: Path) -> None:
        shutil.rmtree(out := run.files(method)[part].parent, ignore_errors=True)
        flags = f"--data={data}", f"--out={out}", f"--threads={THREADS}", *run.application.flags
        assert not halka_command("compress", model, *flags)["status"]

    started = time.monotonic()
    for part, path in run.application.files.items():
        by_command("halka", part, path, run.work / "calls" / part)
    run.facts.add("halka", {"seconds": time.monotonic() - started, "threads": THREADS})
    run.score("halka")
    if model := getattr(run.application, "model", None):
        by_command(FROM_PYTORCH, "model", model, run.data / run.application.calibration)
        run.score(FROM_PYTORCH)


def timed(run: Run) -> dict:
    methods = run.facts.read()
    working = [method for method, facts in methods.items() if "score" in facts]
    for part in run.application.files:
        feed, paths = run.calls(part)[0], {method: run.files(method)[part] for method in working}
        if "scales" in feed:  # or each call would speak for another length of time
            feed["scales"][2] = 0
        for method, ms in median_ms(
            {x: partial(onnx_runtime(paths[x]), feed) for x in paths}, _ROUNDS
        ).items():
            methods[method].setdefault("parts", {})[part] = {"ms": ms, "bytes": paths[method].stat().st_size}
    return {"methods": methods} | circumstances("nncf", "onnxsim")


STAGES = {"prepare": prepare, "peers": peers, "compress": compress, "time": timed}


def main() -> None:
    data, work = "wikitext2/, stsb/ and imagenet/", records.WORK / "onnx-files"
    parser = parser_for(__doc__, data, APPLICATIONS, STAGES, BENCHMARK.results, work)
    run_stages(parser, lambda name, given: Run(name, given.data, given.work / name), STAGES, render)


if __name__ == "__main__":
    main()
