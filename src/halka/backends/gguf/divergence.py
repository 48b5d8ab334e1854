"""Both ends of llama-perplexity's comparison: the file of log-probabilities it reads, the table it prints.

It scores the second half of each window, so that every prediction has some context.
"""

import math
import re
import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

import torch
from torch import Tensor

from halka.errors import ExportError

SHORTEST = 3  # the window in which one token is scored
_LARGEST_FILE = 500_000_000
_RANGE = 16  # llama-perplexity ignores tokens with a log-probability below minus this
_ROW = re.compile(r"^ *(\d+)" + r" +(\S+) ± +\S+(?: %)?" * 5 + r"\r?\n", re.MULTILINE)


@dataclass(frozen=True)
class Comparison:
    """Means over `tokens` predictions. The last three are None without a reference."""

    tokens: int
    perplexity: float
    reference_perplexity: float | None
    kl: float | None  # in nats
    top_token: float | None  # the percentage of predictions whose likeliest token is the reference's


class Means(NamedTuple):
    loss: float
    kl: float
    top_token: float


def scored(length: int) -> int:
    return length - 1 - length // 2


def windows_at_once(length: int, vocabulary: int) -> int:
    return max(1, _LARGEST_FILE // (scored(length) * _row_bytes(vocabulary)))


def write_base(
    path: Path, windows: Sequence[Tensor], vocabulary: int, logits: Iterable[Tensor] | None
) -> float:
    """`logits` start at the middle of each window. Returns their mean loss, or 0 without any."""
    length, loss = len(windows[0]), 0.0
    with path.open("wb") as file:
        file.write(b"_logits_" + struct.pack("=Iii", length, vocabulary, len(windows)))
        file.write(torch.stack(list(windows)).cpu().int().numpy().data)
        if logits is None:  # only the tokens matter, and zeros take no room on most file systems
            file.truncate(file.tell() + len(windows) * scored(length) * _row_bytes(vocabulary))
            return loss
        for window, rows in zip(windows, logits, strict=True):
            if rows.shape[1] != vocabulary:
                raise ExportError(
                    f"The file has {vocabulary:,} tokens and the reference has {rows.shape[1]:,}, "
                    f"so their predictions cannot be compared."
                )
            targets = window[length // 2 + 1 :].cpu().long()
            for part, answers in zip(rows[: len(targets)].split(32), targets.split(32), strict=True):
                log_probabilities = part.detach().cpu().float().log_softmax(1)
                loss -= log_probabilities.gather(1, answers[:, None]).double().sum().item()
                _write_rows(file, log_probabilities)
    return loss / (len(windows) * scored(length))


def read_means(table: str, windows: int) -> Means | None:
    """From the last row of running means. The summary below it is left out for fewer than 100 tokens."""
    for number, perplexity, _, kl, _, top_token in _ROW.findall(table):
        if int(number) == windows:
            return Means(math.log(float(perplexity)), float(kl), float(top_token))
    return None


def _row_bytes(vocabulary: int) -> int:
    return 8 + 2 * (vocabulary + vocabulary % 2)


def _write_rows(file: BinaryIO, log_probabilities: Tensor) -> None:
    """Each row is a float32 step and floor, and then 16-bit codes, an even number of them."""
    floor, step = log_probabilities.amax(1, keepdim=True) - _RANGE, _RANGE / 65535
    rows = torch.zeros(len(floor), _row_bytes(log_probabilities.shape[1]), dtype=torch.uint8, device="cpu")
    rows.view(torch.float32)[:, 0], rows.view(torch.float32)[:, 1:2] = step, floor
    codes = log_probabilities.sub_(floor).div_(step).round_().clamp_(0, 65535)
    rows.view(torch.uint16)[:, 4 : 4 + codes.shape[1]] = codes
    file.write(rows.numpy().data)
