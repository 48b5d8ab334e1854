"""The stages of the language benchmark. Each yields names with what it found."""

import json
import os
import re
import subprocess
import sysconfig
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from language_cases import CODE, TINYLLAMA
from runtimes import halka_command
from safetensors.torch import save_file
from tokenizers import ByteLevelBPETokenizer

from halka.backends.gguf.backend import GgufRunner
from halka.backends.gguf.llama_cpp import LlamaCpp
from halka.backends.gguf.vocabulary import vocabulary_of
from halka.backends.gguf.write import write_gguf
from halka.backends.table import BACKENDS
from halka.decoders import Decoder
from halka.measure.machine import this_machine
from halka.measure.programs import time_programs
from halka.tasks import ReadOptions
from halka.tasks.decoders import load_decoder

WINDOWS, CHUNKS, LARGE_WINDOWS = 64, 12, 2


@dataclass
class Place:
    texts: Path
    work: Path
    threads: int

    def folder(self, model):
        (folder := self.work / model.rpartition("/")[2]).mkdir(parents=True, exist_ok=True)
        return folder

    def files(self, name, case):
        folder = self.folder(case.model)
        peers = {peer: folder / f"{peer.replace(' ', '')}.gguf" for peer in case.peers}
        return {"halka": folder / name / "model.gguf", **peers}

    def llama(self, program, *arguments):
        command = [program, *map(str, arguments)]
        environment = os.environ | {"OMP_NUM_THREADS": str(self.threads)}
        done = subprocess.run(command, capture_output=True, text=True, check=True, env=environment)
        return done.stdout + done.stderr


def peers(place, cases):
    """The importance matrix comes from the very windows that halka calibrates on."""
    for name, case in cases.items():
        folder = place.folder(case.model)
        original, text, matrix = (folder / each for each in ("f16.gguf", "calibration.txt", "imatrix.gguf"))
        if not matrix.exists():
            BACKENDS["gguf"].accept(task := load_decoder(case.model, trust=False))
            decoder = Decoder(task.model)
            tokenizer = task.processor.tokenizer
            write_gguf(original, decoder, vocabulary_of(tokenizer, decoder), task.name)
            windows = task.read(place.texts / "valid.txt", ReadOptions(samples=WINDOWS)).items
            text.write_text("".join(map(tokenizer.decode, windows)), encoding="utf-8")
            place.llama(
                "llama-imatrix", "-m", original, "-f", text, "-o", matrix, "-t", place.threads, "--no-ppl"
            )
        for peer in case.peers:
            (kind, *options), file = peer.split(), place.files(name, case)[peer]
            place.llama("llama-quantize", "--imatrix", matrix, *options, original, file, kind, place.threads)
        yield name, {peer: place.files(name, case)[peer].stat().st_size for peer in case.peers}


def halka(place, cases):
    for name, case in cases.items():
        data = "--data", place.texts / "valid.txt", "--eval", place.texts / "test-head.txt"
        yield (
            name,
            _compress(place, case.model, place.files(name, case)["halka"].parent, *data, *case.options),
        )


def _compress(place, model, out, *options):
    environment = {key: value for key, value in os.environ.items() if not key.startswith("MALLOC_")}
    environment["OMP_NUM_THREADS"], resumed = str(place.threads), (out / ".search").exists()
    run = halka_command(
        "compress", model, "--target", "gguf", "--out", out, *options, environment=environment
    )
    if run.pop("status"):
        raise SystemExit(f"halka compress failed on {model}.")
    report = json.loads((out / "report.json").read_text())
    return {
        **run,
        "solving_seconds": report["compress_seconds"],
        "resumed": resumed,
        "threads": place.threads,
        "windows": report["calibration_samples"],
        "bytes": report["compressed"]["bytes"],
        "quality": report["quality"],
        **report["gguf"],
    }


def divergence(place, cases):
    library = Path(sysconfig.get_path("stdlib"))
    (code := place.work / "code.txt").write_text(
        "".join((library / f"{n}.py").read_text()[4000:8500] for n in CODE)
    )
    for name, case in cases.items():
        folder, found = place.folder(case.model), {}
        for kind, text in (("wikipedia", place.texts / "test-head.txt"), ("code", code)):
            base = folder / f"{kind}.logits"
            options = "-t", place.threads, "-c", 512, "--kl-divergence-base", base
            if not base.exists():
                place.llama(
                    "llama-perplexity", "-m", folder / "f16.gguf", "-f", text, "--chunks", CHUNKS, *options
                )
            for who, file in place.files(name, case).items():
                output = place.llama("llama-perplexity", "-m", file, "--kl-divergence", *options)
                # The last chunk's running means: perplexity, its log ratio, KL, Δp and the same top token.
                [row] = re.findall(rf"^\s*{CHUNKS}\s+(\d.*%)", output, re.MULTILINE)
                values = [float(each) for each in re.findall(r"(-?[\d.]+) ±", row)]
                found.setdefault(who, {"bytes": file.stat().st_size})[kind] = {
                    "perplexity": values[0],
                    "kl": values[2],
                    "top_token": values[4],
                }
        yield name, found


def speed(place, cases):
    llama = LlamaCpp.find()
    for name, case in cases.items():
        files = place.files(name, case)
        runners = [GgufRunner(file, place.threads) for file in files.values()]
        rates = [each.tokens_per_second.model_dump() for each in time_programs(runners, 128, rounds=5)]
        yield name, dict(zip(files, rates, strict=True))
    yield "machine", this_machine().model_dump() | {"threads": place.threads, "llama.cpp": llama.version}


def large(place, cases):
    """TinyLlama-1.1B's shapes with random weights, in a shard for each block."""
    folder, config = (
        place.folder("large"),
        transformers.LlamaConfig(**TINYLLAMA, architectures=["LlamaForCausalLM"]),
    )
    with torch.device("meta"):
        shapes = {name: x.shape for name, x in transformers.LlamaForCausalLM(config).state_dict().items()}
    if not (index := folder / "model.safetensors.index.json").exists():
        torch.manual_seed(0)
        shards = {name: f"{'-'.join(name.split('.')[:3])}.safetensors" for name in shapes}
        for shard in set(shards.values()):
            own = {name: shape for name, shape in shapes.items() if shards[name] == shard}
            values = {
                n: torch.ones(s) if len(s) == 1 else torch.empty(s).normal_(std=0.02) for n, s in own.items()
            }
            save_file({name: x.bfloat16() for name, x in values.items()}, folder / shard)
        core = ByteLevelBPETokenizer()
        core.train(
            [str(place.texts / "valid.txt")],
            8000,
            special_tokens=["<unk>", "<s>", "</s>"],
            show_progress=False,
        )
        transformers.PreTrainedTokenizerFast(
            tokenizer_object=core._tokenizer, eos_token="</s>"
        ).save_pretrained(folder)
        config.save_pretrained(folder)
        index.write_text(json.dumps({"metadata": {}, "weight_map": shards}))
    options = "--data", place.texts / "valid.txt", "--samples", str(LARGE_WINDOWS), "--eval-samples", "1"
    found = _compress(place, str(folder), place.work / "large-q4_0", "--recipe", "q4_0", *options)
    yield "tinyllama", found | {"parameters": sum(shape.numel() for shape in shapes.values())}


STAGES = {"peers": peers, "halka": halka, "divergence": divergence, "speed": speed, "large": large}
