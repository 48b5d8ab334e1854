"""halka's language models beside their peers'. docs/benchmarks.md has the method."""

import json
import re
import subprocess
from pathlib import Path

import torch
import transformers
from language_cases import CASES, MODELS, SHAPES, SMOL, TEXTS, Case
from language_checks import large, perplexity
from language_texts import CHUNKS, WINDOW, task_of, text, windows
from place import THREADS, Place, result_in

from halka.backends.gguf.arrange import arrange
from halka.backends.gguf.llama_cpp import LlamaCpp
from halka.backends.gguf.runner import GgufRunner
from halka.backends.gguf.vocabulary import vocabulary_of
from halka.backends.gguf.write import write_gguf
from halka.decoders import Decoder
from halka.measure.programs import time_programs
from halka.report import Report

_ORIGINAL, _MATRIX = "f16.gguf", "imatrix.gguf"


def _run(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{command[0]} failed:\n{done.stderr[-3000:]}")
    return done.stdout + done.stderr


def _peer(tool: str, model: str, place: Place, out: Path, *more: object) -> None:
    (file := place.work / "windows.json").write_text(
        json.dumps([x.tolist() for x in windows(model, place.data)])
    )
    _run(place.peer_python, Path(__file__).with_name("language_peers.py"), tool, model, file, out, *more)


def _prepare(model: str, place: Place) -> None:
    """The F16 file, its importance matrix, and its logits on each text."""
    task, original, calibration = task_of(model), place.work / _ORIGINAL, place.work / "calibration.txt"
    decoder, tokenizer = Decoder(task.model), task.processor.tokenizer
    write_gguf(original, arrange(decoder), vocabulary_of(tokenizer, decoder), task.name)
    calibration.write_text("".join(map(tokenizer.decode, windows(model, place.data))), encoding="utf-8")
    _run(
        "llama-imatrix",
        "-m",
        original,
        "-f",
        calibration,
        "-o",
        place.work / _MATRIX,
        "-t",
        THREADS,
        "--no-ppl",
    )
    for kind in TEXTS:
        (file := place.work / f"{kind}.txt").write_text(text(model, place.data, kind), encoding="utf-8")
        _perplexity(original, kind, place, "-f", file, "--no-escape", "--chunks", CHUNKS)


def _perplexity(file: Path, kind: str, place: Place, *more: object) -> str:
    logits = place.work / f"{kind}.logits"
    return _run(
        "llama-perplexity", "-m", file, "-t", THREADS, "-c", WINDOW, "--kl-divergence-base", logits, *more
    )


def _measured(file: Path, place: Place) -> dict:
    found = {"bytes": file.stat().st_size}
    for kind in TEXTS:
        # The last chunk's running means: perplexity, its log ratio, KL, Δp and the same top token.
        [line] = re.findall(
            rf"^\s*{CHUNKS}\s+(\d.*%)", _perplexity(file, kind, place, "--kl-divergence"), re.M
        )
        found[kind] = float(re.findall(r"(-?[\d.]+) ±", line)[2])
    return found


def _ours(case: Case, place: Place, peer: Path, out: Path) -> dict:
    """Cases with no data share the model's own text and its first pass."""
    options = case.options or ("--max-size", str(peer.stat().st_size))
    if case.speed:
        theirs, original = time_programs(
            [GgufRunner(x, THREADS) for x in (peer, place.work / _ORIGINAL)], 1, 7
        )
        options += "--speedup", f"{case.speed * original.ms / theirs.ms:.2f}"
    data = "--data", place.data / "wikitext2/valid.txt", "--eval", place.data / "wikitext2/test-head.txt"
    source = data if case.calibrated else ("--checkpoint", place.work / "state")
    run = place.compress(case.model, out, "--target=gguf", *source, *options)
    return run | {"options": options, "windows": Report.load(result_in(out)).calibration_samples}


def gguf(model: str, place: Place) -> dict:
    _prepare(model, place)
    found, by_type = {}, {}
    for name, case in ((name, case) for name, case in CASES.items() if case.model == model):
        peer, out = place.work / f"{case.peer}.gguf", place.work / name
        if case.peer not in by_type:
            _run(
                "llama-quantize",
                "--imatrix",
                place.work / _MATRIX,
                place.work / _ORIGINAL,
                peer,
                case.peer,
                THREADS,
            )
            by_type[case.peer] = _measured(peer, place)
        run, file = _ours(case, place, peer, out), result_in(out) / "model.gguf"
        files = {"halka": _measured(file, place), "llama-quantize": by_type[case.peer]}
        for count in case.auto_round:
            _peer("auto-round", model, place, folder := place.work / f"auto-round-{count}", case.peer, count)
            files[f"auto-round {count}"] = _measured(next(folder.rglob("*.gguf")), place)
        ours, theirs = time_programs([GgufRunner(x, THREADS) for x in (file, peer)], 1, rounds=5)
        speed = {
            "halka": ours.tokens_per_second.generation,
            "llama-quantize": theirs.tokens_per_second.generation,
        }
        found[name] = {"run": run, "files": files, "speed": speed}
        print(name, found[name], flush=True)
    return {"cases": found, "versions": {"llama.cpp": LlamaCpp.find().version}}


def w4a16(place: Place) -> dict:
    """Both folders are loaded by transformers as they are, and compared with the original in float32."""
    folders = {who: place.work / who for who in ("halka", "llm-compressor")}
    place.compress(SMOL, folders["halka"], "--target=compressed-tensors", "--recipe=int4-weights")
    _peer("llm-compressor", SMOL, place, folders["llm-compressor"])
    load = transformers.AutoModelForCausalLM.from_pretrained
    original, models = load(SMOL, dtype=torch.float32), {who: load(each) for who, each in folders.items()}
    found = {who: {"bytes": (each / "model.safetensors").stat().st_size} for who, each in folders.items()}
    for kind in TEXTS:
        tokens = task_of(SMOL).processor.tokenizer.encode(text(SMOL, place.data, kind))[: CHUNKS * WINDOW]
        for window in torch.tensor(tokens).view(CHUNKS, 1, WINDOW):
            with torch.no_grad():
                exact, *others = (
                    each(window, logits_to_keep=WINDOW // 2).logits[0].float().log_softmax(1)
                    for each in (original, *models.values())
                )
            for who, ours in zip(models, others, strict=True):
                kl = torch.nn.functional.kl_div(ours, exact, reduction="batchmean", log_target=True)
                found[who][kind] = found[who].get(kind, 0) + float(kl) / CHUNKS
    return {"files": found}


def row(name: str, place: Place) -> dict:
    if name in MODELS:
        return gguf(MODELS[name], place)
    if name in SHAPES:
        return large(name, place)
    return {"w4a16": w4a16, "perplexity": perplexity}[name](place)
