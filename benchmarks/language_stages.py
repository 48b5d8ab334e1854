"""The stages of the language benchmark. Each yields names with what it found."""

import json
import os
import re
import subprocess
import sysconfig
import time
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
import transformers
from language_cases import CODE, SHAPES, SMOL, TEXTS
from runtimes import halka_command
from safetensors.torch import save_file
from tokenizers import ByteLevelBPETokenizer

from halka.backends.gguf.arrange import arrange
from halka.backends.gguf.llama_cpp import LlamaCpp
from halka.backends.gguf.runner import GgufRunner
from halka.backends.gguf.vocabulary import vocabulary_of
from halka.backends.gguf.write import write_gguf
from halka.backends.table import BACKENDS
from halka.decoders import Decoder
from halka.measure.machine import this_machine
from halka.measure.programs import time_programs
from halka.tasks import ReadOptions
from halka.tasks.decoders import load_decoder

WINDOWS, WINDOW, CHUNKS, LARGE_WINDOWS = 64, 512, 8, 2


@cache
def task_of(model):
    BACKENDS["gguf"].accept(task := load_decoder(model, trust=False))
    return task


@dataclass
class Place:
    data: Path
    work: Path
    threads: int
    peer_python: str
    device: str | None

    @property
    def environment(self):
        plain = {key: value for key, value in os.environ.items() if not key.startswith("MALLOC_")}
        return plain | {"OMP_NUM_THREADS": str(self.threads)}

    def folder(self, model):
        (folder := self.work / model.rpartition("/")[2]).mkdir(parents=True, exist_ok=True)
        return folder

    def files(self, name, case):
        """Those that have been made."""
        folder = self.folder(case.model)
        files = {"halka": folder / name / "model.gguf", "llama-quantize": folder / f"{case.peer}.gguf"}
        for count in case.auto_round:
            files |= {
                f"auto-round {count}": x for x in folder.glob(f"auto-round-{case.peer}-{count}/**/*.gguf")
            }
        return {who: file for who, file in files.items() if file.exists()}

    def windows(self, model):
        return task_of(model).read(self.data / "wikitext2/valid.txt", ReadOptions(samples=WINDOWS)).items

    def text(self, model, kind):
        if kind == "wikipedia":
            return (self.data / "wikitext2/test-head.txt").read_text(encoding="utf-8")
        if kind == "code":
            library = Path(sysconfig.get_path("stdlib"))
            return "".join((library / f"{name}.py").read_text(encoding="utf-8")[4000:8500] for name in CODE)
        words, lines = (
            task_of(model).processor.tokenizer,
            (self.data / "chat/eval.jsonl").read_bytes().splitlines(),
        )
        chats = [json.loads(line)["messages"] for line in lines]
        if words.chat_template:
            return "".join(words.apply_chat_template(chats, tokenize=False))
        return "\n\n".join(turn["content"] for chat in chats for turn in chat)

    def run(self, *command):
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=self.environment)
        if done.returncode:
            raise SystemExit(f"{command[0]} failed:\n{done.stderr[-3000:]}")
        return done.stdout + done.stderr

    def peer(self, tool, model, out, *more):
        """Returns its seconds."""
        (file := self.folder(model) / "windows.json").write_text(
            json.dumps([x.tolist() for x in self.windows(model)])
        )
        started = time.monotonic()
        self.run(
            self.peer_python, Path(__file__).with_name("language_peers.py"), tool, model, file, out, *more
        )
        return time.monotonic() - started


def peers(place, cases):
    for name, case in cases.items():
        folder, task = place.folder(case.model), task_of(case.model)
        original, text, matrix = (folder / each for each in ("f16.gguf", "calibration.txt", "imatrix.gguf"))
        if not matrix.exists():
            decoder, tokenizer = Decoder(task.model), task.processor.tokenizer
            write_gguf(original, arrange(decoder), vocabulary_of(tokenizer, decoder), task.name)
            text.write_text("".join(map(tokenizer.decode, place.windows(case.model))), encoding="utf-8")
            place.run(
                "llama-imatrix", "-m", original, "-f", text, "-o", matrix, "-t", place.threads, "--no-ppl"
            )
        file = folder / f"{case.peer}.gguf"
        place.run("llama-quantize", "--imatrix", matrix, original, file, case.peer, place.threads)
        yield name, file.stat().st_size


def auto_round(place, cases):
    for name, case in cases.items():
        for count in case.auto_round:
            if f"auto-round {count}" not in place.files(name, case):
                out = place.folder(case.model) / f"auto-round-{case.peer}-{count}"
                yield f"{name} {count}", place.peer("auto-round", case.model, out, case.peer, count)


def halka(place, cases):
    """Cases with no data share a model's own text and its first pass."""
    for name, case in cases.items():
        folder = place.folder(case.model)
        peer = folder / f"{case.peer}.gguf"
        options = case.options or ("--max-size", str(peer.stat().st_size))
        if case.speed:
            ours, original = time_programs(
                [GgufRunner(x, place.threads) for x in (peer, folder / "f16.gguf")], 1, 7
            )
            options += "--speedup", f"{case.speed * original.ms / ours.ms:.2f}"
        data = "--data", place.data / "wikitext2/valid.txt", "--eval", place.data / "wikitext2/test-head.txt"
        source = data if case.calibrated else ("--checkpoint", folder / "state")
        yield (
            name,
            _compress(place, case.model, folder / name, "gguf", *source, *options) | {"options": options},
        )


def _compress(place, model, out, target, *options):
    device = ("--device", place.device) if place.device else ()
    arguments = "compress", model, "--target", target, "--out", out, *options, *device
    run = halka_command(*arguments, environment=place.environment)
    if run.pop("status"):
        raise SystemExit(f"halka compress failed on {model}.")
    report = json.loads((out / "report.json").read_text())
    return run | {"threads": place.threads, "windows": report["calibration_samples"]} | (report["gguf"] or {})


def divergence(place, cases):
    """What has been measured of a file is kept beside it."""
    for name, case in cases.items():
        found = {}
        for who, file in place.files(name, case).items():
            kept = place.work / f"kl-{file.stat().st_mtime_ns}.json"
            if not kept.exists():
                kept.write_text(
                    json.dumps({kind: _divergence(place, case.model, file, kind) for kind in TEXTS})
                )
            found[who] = {"bytes": file.stat().st_size, **json.loads(kept.read_text())}
        yield name, found


def _divergence(place, model, file, kind):
    folder = place.folder(model)
    base, text = folder / f"{kind}.logits", folder / f"{kind}.txt"
    options = "-t", place.threads, "-c", WINDOW, "--kl-divergence-base", base
    if not base.exists():
        text.write_text(place.text(model, kind), encoding="utf-8")
        source = "-m", folder / "f16.gguf", "-f", text, "--no-escape", "--chunks", CHUNKS
        place.run("llama-perplexity", *source, *options)
    output = place.run("llama-perplexity", "-m", file, "--kl-divergence", *options)
    # The last chunk's running means: perplexity, its log ratio, KL, Δp and the same top token.
    [row] = re.findall(rf"^\s*{CHUNKS}\s+(\d.*%)", output, re.MULTILINE)
    return float(re.findall(r"(-?[\d.]+) ±", row)[2])


def speed(place, cases):
    for name, case in cases.items():
        files = {who: x for who, x in place.files(name, case).items() if not who.startswith("auto-round")}
        found = time_programs([GgufRunner(file, place.threads) for file in files.values()], 1, rounds=5)
        yield name, {who: each.tokens_per_second.generation for who, each in zip(files, found, strict=True)}
    machine = this_machine().model_dump()
    yield "machine", machine | {"threads": place.threads, "llama.cpp": LlamaCpp.find().version}


def w4a16(place, cases):
    """Both folders are loaded by transformers as they are, and compared with the original in float32."""
    folder, load = place.folder(SMOL), transformers.AutoModelForCausalLM.from_pretrained
    folders = {"halka": folder / "w4a16", "llm-compressor": folder / "llm-compressor"}
    state = "--checkpoint", folder / "state"
    _compress(place, SMOL, folders["halka"], "compressed-tensors", "--recipe", "int4-weights", *state)
    if not folders["llm-compressor"].exists():
        place.peer("llm-compressor", SMOL, folders["llm-compressor"])
    original, models = load(SMOL, dtype=torch.float32), {who: load(each) for who, each in folders.items()}
    found = {who: {"bytes": (each / "model.safetensors").stat().st_size} for who, each in folders.items()}
    for kind in TEXTS:
        tokens = task_of(SMOL).processor.tokenizer.encode(place.text(SMOL, kind))[: CHUNKS * WINDOW]
        for window in torch.tensor(tokens).view(CHUNKS, 1, WINDOW):
            with torch.no_grad():
                exact, *others = (
                    each(window, logits_to_keep=WINDOW // 2).logits[0].float().log_softmax(1)
                    for each in (original, *models.values())
                )
            for who, ours in zip(models, others, strict=True):
                kl = torch.nn.functional.kl_div(ours, exact, reduction="batchmean", log_target=True)
                found[who][kind] = found[who].get(kind, 0) + float(kl) / CHUNKS
    yield from found.items()


def large(place, cases):
    """Random weights in a shard for each block: TinyLlama's shapes, or on a `device` Llama-3-8B's."""
    name, windows = ("llama3-8b", WINDOWS) if place.device else ("tinyllama", LARGE_WINDOWS)
    folder, text = place.folder(name), place.data / "wikitext2/valid.txt"
    config = transformers.LlamaConfig(**SHAPES[name], architectures=["LlamaForCausalLM"])
    with torch.device("meta"):
        shapes = {key: x.shape for key, x in transformers.LlamaForCausalLM(config).state_dict().items()}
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
            [str(text)],
            8000,
            special_tokens=["<unk>", "<s>", "</s>"],
            show_progress=False,
        )
        transformers.PreTrainedTokenizerFast(
            tokenizer_object=core._tokenizer, eos_token="</s>"
        ).save_pretrained(folder)
        config.save_pretrained(folder)
        index.write_text(json.dumps({"metadata": {}, "weight_map": shards}))
    options = "--data", text, "--samples", str(windows), "--eval-samples", "1"
    found = _compress(place, str(folder), place.work / f"{name}-q4_0", "gguf", "--recipe", "q4_0", *options)
    yield name, found | {"parameters": sum(shape.numel() for shape in shapes.values())}


STAGES = {each.__name__: each for each in (peers, auto_round, halka, divergence, speed, w4a16, large)}
