"""Measure output folders beside Optimum's int8, in the libraries that open them.

It runs in .venv-libraries, and calls halka's command in .venv. docs/benchmarks.md has the method.
"""

import shutil
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

import no_telemetry  # noqa: F401
import records
import torch
from library_cases import CASES
from library_jobs import JOBS, FasterWhisper, Job
from optimum.exporters.onnx import main_export
from optimum.onnxruntime import AutoQuantizationConfig, ORTQuantizer
from pages.libraries import BENCHMARK, render
from runtimes import THREADS, circumstances, median_ms
from staged import Facts, parser_for, run_stages

from halka.report import Report

_ROUNDS = 15


@dataclass
class Run:
    name: str
    data: Path
    work: Path

    def __post_init__(self) -> None:
        self.case, self.facts = CASES[self.name], Facts(self.work)
        self.methods = ["fp32", "optimum", *["faster-whisper"] * (self.case.kind == "whisper"), "halka"]
        self.unseen, self.chooses = self.data / self.case.evaluation, self.work / "first-half.jsonl"
        if self.case.budget:
            lines, self.unseen = self.unseen.read_bytes().splitlines(True), self.work / "second-half.jsonl"
            self.chooses.write_bytes(b"".join(lines[: len(lines) // 2]))
            self.unseen.write_bytes(b"".join(lines[len(lines) // 2 :]))

    def job(self, method: str) -> Job:
        kind = FasterWhisper if method == "faster-whisper" else JOBS[self.case.kind]
        return kind(self.work / method, self.unseen)

    def score(self, method: str) -> None:
        self.facts.add_score(method, (job := self.job(method)).answers(), job.score)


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
    for method in run.methods[:-1]:
        run.score(method)


def compress(run: Run) -> None:
    case, started = run.case, time.monotonic()
    flags = ["--max-drop=1", f"--max-size={case.most_mb:g}MB", "--time-limit=20m"] * case.budget
    data = [f"--data={run.data / case.calibration}", *[f"--eval={run.chooses}"] * case.budget]
    command = [
        records.ROOT / ".venv/bin/halka",
        "compress",
        case.model,
        *data,
        *flags,
        f"--threads={THREADS}",
    ]
    subprocess.run([*command, f"--out={run.work / 'halka'}"], check=True)
    run.facts.add("halka", {"seconds": time.monotonic() - started, "flags": flags, "threads": THREADS})


def timed(run: Run) -> dict:
    # For the libraries' own small steps. A second thread would spin against the runtime's.
    torch.set_num_threads(1)
    methods = run.facts.read()
    for name, ms in median_ms({name: run.job(name).timed() for name in run.methods}, _ROUNDS).items():
        files = [*(run.work / name).glob("*.onnx"), *(run.work / name).glob("model.bin")]
        methods[name] |= {"ms": ms, "bytes": sum(file.stat().st_size for file in files)}
    report = Report.load(run.work / "halka")
    chosen = report.search.rungs[report.search.chosen].summary if report.search else report.floor.given_up
    return {"methods": methods, "summary": chosen} | circumstances("optimum", "transformers")


STAGES = {"peers": peers, "compress": compress, "evaluate": lambda run: run.score("halka"), "time": timed}


def main() -> None:
    data, work = "librispeech/, xquad/, conll/ and imagenet/", records.WORK / "libraries"
    parser = parser_for(__doc__, data, CASES, STAGES, BENCHMARK.results, work)
    run_stages(parser, lambda name, given: Run(name, given.data, given.work / name), STAGES, render)


if __name__ == "__main__":
    main()
