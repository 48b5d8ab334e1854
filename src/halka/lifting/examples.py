"""Inputs that a file needs and that no data gives."""

import torch
from torch import Tensor

from halka.graph.kv_cache import PAST, POSITIONS
from halka.lifting.ports import BATCH, Port, Ports

LATER_STEP = "use_cache_branch"  # an input of a decoder that has a branch for its first step


def _shape(port: Port, rows: int, free: int) -> list[int]:
    return [size if isinstance(size, int) else rows if size == BATCH else free for size in port.shape or ()]


def fillers(ports: Ports, rows: int, tokens: int) -> dict[str, Tensor]:
    """What a transformer takes beside a tokenizer's output, for a text with nothing before it."""
    past = {name: torch.zeros(_shape(port, rows, 0)) for name, port in ports.items() if name.startswith(PAST)}
    usual = {
        POSITIONS: torch.arange(tokens).repeat(rows, 1),
        "token_type_ids": torch.zeros(rows, tokens, dtype=torch.long),
        LATER_STEP: torch.tensor([False]),
    }
    return past | {name: x for name, x in usual.items() if name in ports}


def made_up(ports: Ports, rows: int, size: int) -> dict[str, Tensor]:
    """The same each time. Every free axis but the batch's has that size."""
    generator, batch = torch.Generator().manual_seed(0), {}
    for name, port in ports.items():
        shape = _shape(port, rows, size)
        if port.is_float:
            batch[name] = torch.rand(shape, generator=generator)
        else:
            is_length = len(shape) == 1 and "len" in name.lower()
            batch[name] = torch.full(shape, size if is_length else 1, dtype=getattr(torch, port.dtype))
    return batch | (fillers(ports, rows, size) if any(name.startswith(PAST) for name in ports) else {})
