"""Attention, spelled so that the delegate runs it.

ExecuTorch's own spelling looks for fully masked rows in each head's scores, on its slow portable kernels.
Here the mask is read once, for all layers.
"""

import math
from typing import Any

import torch
from torch import Tensor


class DelegatedAttention(torch.overrides.TorchFunctionMode):
    """While it is active, for one call of a model."""

    def __init__(self) -> None:
        super().__init__()
        self._masks: list[tuple[Tensor, tuple[Tensor, Tensor]]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        attends = getattr(func, "__name__", "").startswith("scaled_dot_product_attention")
        return (self._attend if attends else func)(*args, **(kwargs or {}))

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        if enable_gqa:
            key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
        if is_causal:
            attn_mask = torch.arange(query.shape[-2])[:, None] >= torch.arange(key.shape[-2])
        # The delegate multiplies tensors of three dimensions, and reshapes none with two free ones.
        alone = all(x.ndim == 4 and type(x.shape[0]) is int and x.shape[0] == 1 for x in (query, key, value))
        query, key = (
            query * (1 / math.sqrt(query.shape[-1]) if scale is None else scale),
            key.transpose(-2, -1),
        )
        if alone := alone and query.shape[1] == key.shape[1]:
            query, key, value = (x.reshape(x.shape[1:]) for x in (query, key, value))
        product = torch.bmm if alone else torch.matmul
        scores = product(query, key)
        if attn_mask is None:
            mixed = product(scores.softmax(-1), value)
        else:
            term, open_rows = self._read(attn_mask, scores.ndim)
            mixed = product((scores + term).softmax(-1), value) * open_rows
        return mixed.reshape(1, *mixed.shape) if alone else mixed

    def _read(self, mask: Tensor, rank: int) -> tuple[Tensor, Tensor]:
        """What to add to the scores, and 0 for each row that sees nothing or else 1."""
        for known, parts in self._masks:
            if known is mask and parts[0].ndim <= rank:
                return parts
        flat, lowest = mask.reshape(mask.shape[-rank:]), torch.finfo(torch.float32).min
        seen = (flat if mask.dtype == torch.bool else flat > -math.inf).float()
        term = (seen - 1.0) * -lowest if mask.dtype == torch.bool else flat.clamp(min=lowest)
        self._masks.append((mask, (term, seen.amax(-1, keepdim=True))))
        return self._masks[-1][1]
