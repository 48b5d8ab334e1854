"""Calibration text that a language model writes itself, where the user gives none."""

import random
from collections.abc import Sequence
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import Tensor

from halka.backends.backend import Backend, BlockBackend, ExportOptions
from halka.calibration.sampling import sample_texts
from halka.calibration.windows import predictions
from halka.decoders import Decoder, Streamed
from halka.decoders.precision import in_bfloat16
from halka.errors import DataError
from halka.journal import Journal
from halka.memory import release_memory, total_bytes
from halka.models.hub import quiet
from halka.progress import stage
from halka.quantization.decoder.assemble import assemble
from halka.quantization.decoder.run import fingerprint
from halka.tasks import openings
from halka.tasks.chats import opening

OWN_TEXT = (
    "No data was given, so the model wrote its own: prose, code, chats and the languages that it knows."
)
_TEXT = 256  # tokens. Shorter texts are more varied, and cheaper to write
_SHARES = {"prose": 0.35, "code": 0.3, "chats": 0.25}
_SHARE_OF_A_LANGUAGE, _MOST_FOR_LANGUAGES = 0.04, 0.3
_KNOWN = (
    1.6  # times a sentence's surprise in English: the most that it has in a language which the model knows
)
_TOGETHER = 8  # texts of one prompt, in a program
_FILE = "windows.safetensors"


def own_windows(
    decoder: Decoder,
    tokenizer: Any,
    shape: tuple[int, int],
    backend: Backend,
    options: ExportOptions,
    state: Path,
    seed: int,
) -> Tensor:
    """[windows, tokens], of that `shape`. They are kept in `state`."""
    identity = fingerprint(decoder), tokenizer.chat_template, tokenizer.encode(openings.CODE[0]), shape, seed
    if _FILE not in (journal := Journal(state, "text", identity)):
        (count, size), length = shape, min(_TEXT, shape[1])
        with torch.no_grad():
            (model := Streamed(decoder)).check()
            prompts = _prompts(decoder, tokenizer, -(-count * size // length), seed)
            fast = model.suits_bfloat16(torch.cat(prompts)[:size])
            dtype = torch.bfloat16 if fast else torch.float32
            if decoder.parameters * dtype.itemsize < total_bytes(decoder.device) / 2:
                texts = _in_pytorch(decoder, prompts, length, dtype, seed)
            else:
                texts = _in_a_program(decoder, tokenizer, prompts, length, backend, options)
        save_file({"windows": torch.cat(texts)[: count * size].view(shape)}, journal.start(_FILE))
        journal.commit(_FILE)
        release_memory()
    return load_file(journal[_FILE])["windows"].clone()


def _prompts(decoder: Decoder, tokenizer: Any, count: int, seed: int) -> list[Tensor]:
    def tokens(text: str, first: bool = True) -> Tensor:
        found = tokenizer.encode(text, add_special_tokens=False, verbose=False)
        start = [x for x in tokenizer.encode("a")[:1] if first and x == tokenizer.bos_token_id]
        return torch.tensor((start + found)[: decoder.context], device="cpu")

    chats = (opening(tokenizer, [{"role": "user", "content": text}]) for text in openings.REQUESTS)
    kinds = {
        "prose": list(map(tokens, openings.PROSE)),
        "code": [tokens(text.rstrip(" ")) for text in openings.CODE],  # a space belongs to the next token
        "chats": [tokens(text, first=False) for text in chats if text]
        or [tokens(f"{x}\n\n") for x in openings.REQUESTS],
        "languages": _known(decoder, list(map(tokens, openings.LANGUAGES))),
    }
    shares = _SHARES | {"languages": min(_MOST_FOR_LANGUAGES, _SHARE_OF_A_LANGUAGE * len(kinds["languages"]))}
    prompts = [
        prompt
        for kind, share in shares.items()
        for prompt in islice(cycle(kinds[kind]), int(count * share / sum(shares.values())))
    ]
    prompts += islice(cycle(kinds["prose"][::-1]), count - len(prompts))
    random.Random(seed).shuffle(prompts)
    return prompts


def _known(decoder: Decoder, sentences: Sequence[Tensor]) -> list[Tensor]:
    """Of one sentence in English and then in other languages, those others that the model knows."""
    padded = torch.nn.utils.rnn.pad_sequence(list(sentences), batch_first=True)  # one length needs one mask
    english, *others = (
        float(F.cross_entropy(logits[: len(tokens) - 1].cpu(), tokens[1:], reduction="sum"))
        for logits, tokens in zip(predictions(Streamed(decoder), list(padded)), sentences, strict=True)
    )
    return [
        tokens for tokens, surprise in zip(sentences[1:], others, strict=True) if surprise < _KNOWN * english
    ]


def _in_pytorch(
    decoder: Decoder, prompts: list[Tensor], length: int, dtype: torch.dtype, seed: int
) -> list[Tensor]:
    tensors = {name: decoder.read(name).to(dtype) for name in decoder.shapes}
    model = assemble(decoder, tensors, {}).to(decoder.device)
    for_a_row = 2 * decoder.depth * decoder.kv_heads * decoder.head_size * length * dtype.itemsize
    rows = max(1, total_bytes(decoder.device) // 16 // for_a_row)
    with quiet(bars=True), in_bfloat16(decoder.device, dtype == torch.bfloat16):
        return sample_texts(model, prompts, length, rows, seed)


def _in_a_program(
    decoder: Decoder,
    tokenizer: Any,
    prompts: list[Tensor],
    length: int,
    backend: Backend,
    options: ExportOptions,
) -> list[Tensor]:
    """From a plainly rounded file. There a text stops at its end, so it takes more of them."""
    if backend.missing or not isinstance(backend, BlockBackend):
        raise DataError(
            "This model is too large to write its own calibration text in PyTorch here. Give text with "
            f"--data (data= in Python). {backend.missing or ''}".rstrip()
        )
    texts, wanted = list[Tensor](), len(prompts) * length
    with backend.sampling(decoder, options) as sample, stage("Writing calibration text", wanted) as advance:
        for prompt in cycle(prompts):
            start = prompt[:1][prompt[:1] == tokenizer.bos_token_id]
            text = tokenizer.decode(prompt[len(start) :][: length // 2])
            for each in sample(text, _TOGETHER, length):
                found = tokenizer.encode(each, add_special_tokens=False, verbose=False)
                texts.append(torch.cat([start, start.new_tensor(found)]))
                for _ in texts[-1]:
                    advance()
            if sum(map(len, texts)) >= wanted:
                return texts
    raise AssertionError
