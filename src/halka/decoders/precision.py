"""Faster and coarser products for calibration, on hardware that has them."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

_BAND = 128  # queries


def has_bfloat16(device: torch.device) -> bool:
    """Whether it has instructions for it. Elsewhere it is emulated, and much slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


@contextmanager
def in_bfloat16(device: torch.device, enabled: bool) -> Iterator[None]:
    """In the block, a model's products are in bfloat16."""
    with ExitStack() as stack:
        if enabled:
            stack.enter_context(torch.autocast(device.type, torch.bfloat16))
        if enabled and device.type == "cpu":
            stack.enter_context(_OwnAttention())
        yield


class _OwnAttention(TorchFunctionMode):
    """On a CPU, PyTorch's attention gains nothing from bfloat16, and for one new token is far slower."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is F.scaled_dot_product_attention and len(args) == 3 and kwargs.get("attn_mask") is None:
            query, key, _ = args
            if query.ndim == 4 and query.shape[2] == (key.shape[2] if kwargs.get("is_causal") else 1):
                return _causal_attention(*args, scale=kwargs.get("scale") or query.shape[3] ** -0.5)
        return function(*args, **kwargs)


def _causal_attention(query: Tensor, key: Tensor, value: Tensor, *, scale: float) -> Tensor:
    """Each is [batch, heads, tokens, features], and the queries are the last tokens'.

    Heads that share keys are multiplied as one, and a band of queries skips the keys that come after it.
    """
    key, value, end = (
        key.bfloat16().contiguous(),
        value.bfloat16().contiguous(),
        key.shape[2] - query.shape[2],
    )
    results = []
    for band in (query * scale).bfloat16().unflatten(1, (key.shape[1], -1)).split(_BAND, 3):
        count, end = band.shape[3], end + band.shape[3]
        scores = band.flatten(2, 3) @ key[:, :, :end].mT
        if count > 1:
            scores = scores + scores.new_full((count, end), -torch.inf).triu_(end - count + 1).repeat(
                band.shape[2], 1
            )
        results.append((scores.softmax(3) @ value[:, :, :end]).unflatten(2, (-1, count)))
    return torch.cat(results, 3).flatten(1, 2)
