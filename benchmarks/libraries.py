"""Output folders beside Optimum's int8, in their own libraries. docs/benchmarks.md has the method."""

import shutil
from pathlib import Path

import torch
from library_cases import CASES
from library_jobs import JOBS, FasterWhisper, Job
from optimum.exporters.onnx import main_export
from optimum.onnxruntime import AutoQuantizationConfig, ORTQuantizer
from place import Place, result_in
from runtimes import median_ms
from scores import Answers

from halka.report import Report

_ROUNDS = 15


class Run:
    def __init__(self, name: str, place: Place) -> None:
        self.case, self.work, self.answers = CASES[name], place.work, Answers()
        self.methods = ["fp32", "optimum", *["faster-whisper"] * (self.case.kind == "whisper"), "halka"]
        self.unseen, self.chooses = place.data / self.case.evaluation, self.work / "first-half.jsonl"
        if self.case.budget:
            lines, self.unseen = self.unseen.read_bytes().splitlines(True), self.work / "second-half.jsonl"
            self.chooses.write_bytes(b"".join(lines[: len(lines) // 2]))
            self.unseen.write_bytes(b"".join(lines[len(lines) // 2 :]))

    def folder(self, method: str) -> Path:
        return result_in(self.work / method)

    def job(self, method: str) -> Job:
        kind = FasterWhisper if method == "faster-whisper" else JOBS[self.case.kind]
        return kind(self.folder(method), self.unseen)

    def score(self, method: str) -> dict:
        job = self.job(method)
        return self.answers.score(method, job.answers(), job.score)


def peers(run: Run) -> None:
    """What `optimum-cli export onnx` and `optimum-cli onnxruntime quantize` do, for this kind of CPU."""
    exact, small = run.work / "fp32", run.work / "optimum"
    apart = run.case.kind == "translation"  # Optimum cannot generate with its own merged decoder of Flan-T5
    options = {"do_validation": False, "library_name": "transformers", "no_post_process": apart}
    main_export(run.case.model, exact, JOBS[run.case.kind].task, **options)
    if (exact / "decoder_model_merged.onnx").exists():
        for unused in ("decoder_model.onnx", "decoder_with_past_model.onnx"):
            (exact / unused).unlink()
    if run.case.kind == "retrieval":  # for the files that say how it cuts and pools
        JOBS["retrieval"].opens(run.case.model).save(str(exact))
    shutil.copytree(exact, small, dirs_exist_ok=True)
    vnni = torch.cpu._is_vnni_supported()
    settings = (AutoQuantizationConfig.avx512_vnni if vnni else AutoQuantizationConfig.avx2)(
        False, per_channel=False
    )
    if run.case.kind == "ctc":  # the quantizer fails on its convolution with a weight norm
        settings.operators_to_quantize = ["MatMul"]
    for file in exact.glob("*.onnx"):
        ORTQuantizer.from_pretrained(exact, file.name).quantize(settings, small, file_suffix="")
    if "faster-whisper" in run.methods:
        from ctranslate2.converters import TransformersConverter

        own = ["tokenizer.json", "tokenizer_config.json", "preprocessor_config.json"]
        converter = TransformersConverter(run.case.model, copy_files=own)
        converter.convert(run.work / "faster-whisper", quantization="int8", force=True)


def compress(run: Run, place: Place) -> dict:
    case, flags, data = run.case, [], [f"--data={place.data / run.case.calibration}"]
    if case.budget:
        flags = ["--max-drop=1", f"--max-size={case.most_mb:g}MB", "--time-limit=20m"]
        data.append(f"--eval={run.chooses}")
    return place.compress(case.model, run.work / "halka", *data, *flags) | {"flags": flags}


def row(name: str, place: Place) -> dict:
    peers(run := Run(name, place))
    made, methods = compress(run, place), {method: run.score(method) for method in run.methods}
    methods["halka"] |= made
    # For the libraries' own small steps. A second thread would spin against the runtime's.
    torch.set_num_threads(1)
    for method, ms in median_ms({each: run.job(each).timed() for each in run.methods}, _ROUNDS).items():
        files = [*run.folder(method).glob("*.onnx"), *run.folder(method).glob("model.bin")]
        methods[method] |= {"ms": ms, "bytes": sum(file.stat().st_size for file in files)}
    report = Report.load(run.folder("halka"))
    chosen = report.search.rungs[report.search.chosen].summary if report.search else report.floor.given_up
    return {"methods": methods, "summary": chosen}
