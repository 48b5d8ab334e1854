"""What language models are calibrated and compared on."""

import json
import sysconfig
from functools import cache
from pathlib import Path

from language_cases import CODE
from torch import Tensor

from halka.backends.table import BACKENDS
from halka.tasks import ReadOptions, Task
from halka.tasks.decoders import load_decoder

WINDOWS, WINDOW, CHUNKS = 64, 512, 8


@cache
def task_of(model: str) -> Task:
    BACKENDS["gguf"].accept(task := load_decoder(model, trust=False))
    return task


def windows(model: str, data: Path) -> list[Tensor]:
    """The peers calibrate on these."""
    return task_of(model).read(data / "wikitext2/valid.txt", ReadOptions(samples=WINDOWS)).items


def text(model: str, data: Path, kind: str) -> str:
    if kind == "wikipedia":
        return (data / "wikitext2/test-head.txt").read_text(encoding="utf-8")
    if kind == "code":
        library = Path(sysconfig.get_path("stdlib"))
        return "".join((library / f"{name}.py").read_text(encoding="utf-8")[4000:8500] for name in CODE)
    chats = [json.loads(line)["messages"] for line in (data / "chat/eval.jsonl").read_bytes().splitlines()]
    if (words := task_of(model).processor.tokenizer).chat_template:
        return "".join(words.apply_chat_template(chats, tokenize=False))
    return "\n\n".join(turn["content"] for chat in chats for turn in chat)
