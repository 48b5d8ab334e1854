"""Writing a solved language model's folder: the GGUF file, its checks and measurements, and the report."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from halka.backends.gguf import (
    GGUF_FILE,
    LlamaCpp,
    Vocabulary,
    file_bytes,
    tensor_bytes,
    verify_gguf,
    write_gguf,
)
from halka.decoders import Decoder, Streamed
from halka.layers import Manifest, manifest_of, summarize
from halka.measure.details import Details
from halka.measure.floor import floor_misses
from halka.measure.generation import (
    PROMPT_TOKENS,
    SECOND_HALVES,
    quality_in_llama,
    quality_in_pytorch,
    time_files,
)
from halka.measure.machine import this_machine
from halka.measure.results import Floor, GgufSummary, Measurement, Timing, Totals
from halka.pipeline.folder import write_report, write_sources
from halka.progress import stage
from halka.quantization.decoder.assemble import blank
from halka.quantization.decoder.choose import Types, by_recipe
from halka.quantization.decoder.run import Solver
from halka.report import Report
from halka.spec import Settings
from halka.tasks import Task

_LARGEST_TIMED = 10**9  # bytes of an original. Running a larger one would take more memory than all the rest
_USAGE = f"""llama-cli -m {GGUF_FILE}

# or with Ollama
echo "FROM ./{GGUF_FILE}" > Modelfile && ollama create small && ollama run small
"""


@dataclass
class Solution:
    """`original` is the model as it was given, and the solver's is what pruning left of it."""

    task: Task
    original: Decoder
    tokenizer: Any
    vocabulary: Vocabulary
    solver: Solver
    types: Types
    model: nn.Module
    max_size: int | None
    seconds: float


def finish_gguf(
    solution: Solution,
    windows: Sequence[Tensor],
    held_out: bool,
    notes: list[str],
    threads: int,
    folder: Path,
    scratch: Path,
    backed_off: Floor | None = None,
) -> Report:
    """`windows` are for evaluation, and have one length. `backed_off` says what the floor has cost."""
    task, original, model = solution.task, solution.original, solution.model
    small, manifest = Decoder(model, original.device), manifest_of(model)
    file, llama = folder / GGUF_FILE, LlamaCpp.find()
    notes = [*notes, *manifest.notes, *write_gguf(file, small, solution.vocabulary, task.name)]
    with stage("Checking the file"):
        verdict = verify_gguf(file, small, solution.tokenizer, windows, llama, threads)
    quality, reference = None, Streamed(original).logits
    if windows and llama:
        quality = quality_in_llama(llama, file, windows, reference, threads)
        notes.append(SECOND_HALVES)
    elif windows:
        quality = quality_in_pytorch(small, windows, reference)
        notes.append("Quality was measured on the file's weights in PyTorch, and speed was not measured.")
    misses = [miss.text for miss in floor_misses(quality)] if quality else []
    floor = (backed_off or Floor(misses=[])).model_copy(update={"misses": misses}) if quality else None
    measured = _measure(solution, file, llama, threads, scratch, notes)
    write_sources(task, model, folder)

    machine, layers = this_machine(), summarize(model)
    machine.versions |= {"llama.cpp": llama.version} if llama else {}
    pruned = small.shapes != original.shapes
    report = Report(
        model=task.name,
        task=task.kind,
        target="gguf",
        recipe=manifest.recipe or {},
        compress_seconds=solution.seconds,
        calibration_samples=manifest.samples,
        original=measured["original"],
        compressed=measured["compressed"],
        timing=Timing(inputs={"input_ids": [1, min(PROMPT_TOKENS, small.context)]}, threads=threads),
        quality=quality,
        held_out=held_out,
        floor=floor,
        layers=layers,
        left_in_float=manifest.left_in_float,
        frozen=manifest.frozen,
        original_totals=Totals(parameters=_parameters(original), flops=None, sparsity=0) if pruned else None,
        gguf=GgufSummary(
            verified=verdict.verified,
            runtime_kl=verdict.kl,
            bits_per_weight=8 * file.stat().st_size / _parameters(small),
            types=_bytes_by_type(small, solution.types),
            max_size=solution.max_size,
            estimated_kl=_estimate(solution.solver, solution.types),
            plain=measured.get("plain"),
            plain_estimated_kl=_estimate(solution.solver, _plain(solution.solver))
            if "plain" in measured
            else None,
        ),
        details=Details(usage=_USAGE),
        notes=list(dict.fromkeys([*verdict.notes, *notes])),
        files=[],
        machine=machine,
    )
    return write_report(report, folder)


def _measure(
    solution: Solution, file: Path, llama: LlamaCpp | None, threads: int, scratch: Path, notes: list[str]
) -> dict[str, Measurement]:
    """The file; the original in F16; and for a mix of types, the same model in the fastest usual one."""
    vocabulary, name, solver = solution.vocabulary, solution.task.name, solution.solver
    sizes = {
        "original": file_bytes(solution.original, vocabulary, name, {}),
        "compressed": file.stat().st_size,
    }
    measured = {key: Measurement(bytes=size) for key, size in sizes.items()}
    if llama is None:
        return measured
    others = {"plain": Decoder(blank(solver.decoder, _plain(solver)))} if solution.max_size else {}
    if sizes["original"] <= _LARGEST_TIMED:
        others["original"] = solution.original
    else:
        notes.append("The original is large, and was not run. To time it: halka bench ORIGINAL THIS_FOLDER")
    files = {"compressed": file} | {key: scratch / f"{key}.gguf" for key in others}
    for key, decoder in others.items():
        write_gguf(files[key], decoder, vocabulary, name)
    return measured | dict(zip(files, time_files(llama, list(files.values()), threads), strict=True))


def _plain(solver: Solver) -> Types:
    settings = dict.fromkeys(solver.settings, Settings(weights="q4_0"))
    return by_recipe(solver.decoder, settings, True, solver.errors, Manifest())


def _estimate(solver: Solver, types: Types) -> float | None:
    return sum(solver.errors[name][kind] for name, kind in types.items()) if solver.errors else None


def _parameters(decoder: Decoder) -> int:
    return sum(map(math.prod, decoder.shapes.values()))


def _bytes_by_type(decoder: Decoder, types: Types) -> dict[str, int]:
    sizes: Counter[str] = Counter()
    for name in decoder.matrices:
        sizes[types.get(name, "f16")] += tensor_bytes(decoder, name, types.get(name))
    return dict(sizes.most_common())
