"""Both ends of llama-perplexity's comparison: the file of log-probabilities it reads, the table it prints.

It scores the second half of each window, so that every prediction has some context.
"""

import math
import re
import struct
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import BinaryIO

import torch
from torch import Tensor

from halka.errors import ExportError

_LARGEST_FILE = 500_000_000
_RANGE = 16  # llama-perplexity ignores tokens with a log-probability below minus this
_ROW = re.compile(r"^ *(\d+)" + r" +(\S+) ± +\S+(?: %)?" * 5 + r"\n", re.MULTILINE)


def scored(length: int) -> int:
    return length - 1 - length // 2


def windows_at_once(length: int, vocabulary: int) -> int:
    return max(1, _LARGEST_FILE // (scored(length) * _row_bytes(vocabulary)))


def write_base(
    path: Path, windows: Sequence[Tensor], vocabulary: int, logits: Iterable[Tensor] | None
) -> list[float]:
    """`logits` start at the middle of each window. Returns each window's mean loss under them."""
    length, losses = len(windows[0]), list[float]()
    with path.open("wb") as file:
        file.write(b"_logits_" + struct.pack("=Iii", length, vocabulary, len(windows)))
        file.write(torch.stack(list(windows)).cpu().int().numpy().data)
        if logits is None:  # only the tokens matter, and zeros take no room on most file systems
            file.truncate(file.tell() + len(windows) * scored(length) * _row_bytes(vocabulary))
            return losses
        for window, rows in zip(windows, logits, strict=True):
            if rows.shape[1] != vocabulary:
                raise ExportError(
                    f"The file has {vocabulary:,} tokens and the reference has {rows.shape[1]:,}, "
                    f"so their predictions cannot be compared."
                )
            targets, loss = window[length // 2 + 1 :].cpu().long(), 0.0
            for part, answers in zip(rows[: len(targets)].split(32), targets.split(32), strict=True):
                log_probabilities = part.detach().cpu().float().log_softmax(1)
                loss -= log_probabilities.gather(1, answers[:, None]).double().sum().item()
                _write_rows(file, log_probabilities)
            losses.append(loss / scored(length))
    return losses


def read_rows(table: str, windows: int) -> Tensor | None:
    """[windows, 3]: each one's loss, KL divergence and share of the same top tokens. None if a row is lost.

    The table has running means. The summary below it is left out for fewer than 100 tokens.
    """
    rows = _ROW.findall(table)
    if [int(row[0]) for row in rows] != list(range(1, windows + 1)):
        return None
    means = [
        [math.log(float(perplexity)), float(kl), float(top) / 100] for _, perplexity, _, kl, _, top in rows
    ]
    totals = torch.tensor(means, dtype=torch.float64) * torch.arange(1, windows + 1)[:, None]
    return totals.diff(dim=0, prepend=totals.new_zeros(1, 3))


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
