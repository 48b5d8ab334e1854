"""Token merging between a transformer's blocks, after ToMe (Bolya et al., 2023) and EViT (Liang, 2022).

The blocks keep their code. Their attention is watched for its queries and keys, and given a mask of halka's
own: the logarithm of each token's size, which is the number of the input's tokens that it stands for.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

WHOLE = 100  # shares of the tokens are in hundredths, so that every runtime counts alike
_OPERANDS = "query", "key", "value", "attn_mask"
_HIDDEN = -1e4  # an additive mask below this hides a token
_SLACK = 2  # a row may lose one token more than the longest does, and a tracer takes no size under 2


@dataclass
class _Tokens:
    """One call's tokens, on their way through the blocks. The tensors are [batch, tokens] unless it says."""

    length: Any  # of the input, with its padding
    counts: Tensor  # [batch, 1]: each row's real tokens in the input
    sizes: Tensor  # 0 for padding
    places: Tensor | None = None  # where each of the input's tokens is now
    bias: Tensor | None = None  # [batch, 1, 1, tokens], once some have merged


_CURRENT: ContextVar[_Tokens | None] = ContextVar("tokens", default=None)


class WatchedAttention(torch.overrides.TorchFunctionMode):
    """Notes the arguments of each fused attention, and gives it `bias` for its mask."""

    def __init__(self, bias: Tensor | None = None) -> None:
        super().__init__()
        self.bias, self.calls = bias, list[dict[str, Any]]()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.scaled_dot_product_attention:
            return func(*args, **(kwargs or {}))
        self.calls.append(given := dict(zip(_OPERANDS, args, strict=False)) | (kwargs or {}))
        mask = given.get("attn_mask") if self.bias is None else self.bias.to(given["query"].dtype)
        others = {name: value for name, value in given.items() if name not in _OPERANDS}
        return func(given["query"], given["key"], given["value"], mask, *args[4:], **others)


class MergingForward:
    """Stands in for a block's `forward`. `keep` of the input's tokens are left after it, if it merges any."""

    def __init__(
        self, inner: Callable[..., Any], keep: int | None, last: bool, restore: bool, first: bool
    ) -> None:
        self.inner, self.keep, self.first, self.last, self.restore = inner, keep, first, last, restore

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        tokens = None if self.first else _CURRENT.get()
        with WatchedAttention(tokens.bias if tokens else None) as attention:
            output = self.inner(*args, **kwargs)
        x, (seen,) = output if isinstance(output, Tensor) else output[0], attention.calls
        tokens = tokens or _tokens_of(x, seen.get("attn_mask"), self.restore)
        if self.keep is not None:
            x = _merged(x, seen["query"].detach().float(), seen["key"].detach().float(), tokens, self.keep)
        if self.last and tokens.places is not None:
            x = _rows(x, tokens.places)
        _CURRENT.set(None if self.last else tokens)
        return x if isinstance(output, Tensor) else type(output)((x, *output[1:]))


def merge_between(model: nn.Module, blocks: Sequence[str], keep: Sequence[int | None], restore: bool) -> None:
    """`blocks` run in this order. Unless the last is to `restore` the positions, only token 0 stays put."""
    for index, (path, share) in enumerate(zip(blocks, keep, strict=True)):
        block = model.get_submodule(path)
        ends = {"first": index == 0, "last": index == len(blocks) - 1}
        block.forward = MergingForward(block.forward, share, restore=restore, **ends)


def tokens_left(count: Any, keep: int) -> Any:
    """The first, and a share of the others."""
    return 1 + ((count - 1) * keep + WHOLE - 1) // WHOLE


def visible(mask: Tensor) -> Tensor:
    return mask if mask.dtype == torch.bool else mask > _HIDDEN


def _tokens_of(x: Tensor, mask: Tensor | None, restore: bool) -> _Tokens:
    sizes = torch.ones(x.shape[:2], device=x.device)
    if mask is not None:
        sizes = sizes * visible(mask)[:, 0, 0]
    places = torch.arange(x.shape[1], device=x.device).expand(x.shape[:2]) if restore else None
    return _Tokens(x.shape[1], sizes.sum(1, keepdim=True).long(), sizes, places)


def _merged(x: Tensor, query: Tensor, key: Tensor, tokens: _Tokens, keep: int) -> Tensor:
    """x: [batch, tokens, width]. query, key: [batch, heads, tokens, width of a head].

    Each row keeps a share of its own real tokens, so its answer does not depend on the rest of the batch.
    """
    present, width = x.shape[1], tokens_left(tokens.length, keep)
    keys = F.normalize(key.mean(1), dim=-1)
    order = _worth(query, key, keys, tokens).topk(present).indices
    count = tokens_left(tokens.counts.clamp(min=1), keep)
    slots, after = (torch.arange(n, device=x.device) for n in (width, present - width + _SLACK))
    after = count + after
    kept, gone = order.index_select(1, slots), order.gather(1, after.clamp(max=present - 1))
    own = tokens.sizes.gather(1, kept) * (slots < count)
    given = tokens.sizes.gather(1, gone) * (after < present)

    closed = (own == 0) | ((slots == 0) & (tokens.places is None))  # a class token takes in no others
    nearest = (_rows(keys, gone) @ _rows(keys, kept).transpose(1, 2) - 4 * closed[:, None]).argmax(2)
    joining = (nearest[:, None] == slots[:, None]) * given[:, None]  # [batch, kept, gone]
    sizes, tokens.sizes = tokens.sizes, own + joining.sum(2)
    total = tokens.sizes.clamp(min=1)[..., None]
    tokens.bias = torch.where(tokens.sizes > 0, total[..., 0].log(), 10 * _HIDDEN)[:, None, None]
    if tokens.places is not None:
        padding = sizes.gather(1, tokens.places) == 0
        rank = (order[:, None] == tokens.places[..., None]).float().argmax(2)
        joined = nearest.gather(1, (rank - count).clamp(min=0).clamp(max=present - width + _SLACK - 1))
        tokens.places = torch.where((rank < count) | (padding & (rank < width)), rank, joined)
    shares = (joining / total).to(x.dtype)
    return _rows(x, kept) * (1 - shares.sum(2, keepdim=True)) + shares @ _rows(x, gone)


def _worth(query: Tensor, key: Tensor, keys: Tensor, tokens: _Tokens) -> Tensor:
    """[batch, tokens]: what it would cost to merge each away. Token 0 is worth most, and padding least.

    That is its weight in the answer, times the square of its distance from the nearest token that weighs
    more. On ViT-B/16, the product has half the error of either part.
    """
    real, position = tokens.sizes > 0, torch.arange(key.shape[2], device=key.device)
    if tokens.places is None:  # the answer is read from the first token
        scores = (query[:, :, :1] @ key.transpose(2, 3)) * query.shape[3] ** -0.5
        bias = torch.where(real, tokens.sizes.clamp(min=1).log(), 10 * _HIDDEN)[:, None, None]
        weight = (scores + bias).softmax(3).mean(1)[:, 0]
    else:
        weight = tokens.sizes * (1 + 0.1 / (1 + position))
    heavier = weight[:, None] > weight[..., None]
    likeness = torch.where(heavier, keys @ keys.transpose(1, 2), -1.0).amax(2)
    worth = weight * (1.001 - likeness).square()
    return torch.where(position == 0, 1e9, torch.where(real, worth, -(position + 1).float()))  # with no ties


def _rows(x: Tensor, index: Tensor) -> Tensor:
    """x[b, index[b]] for each b, as one lookup, which runtimes do by copying whole rows."""
    starts = torch.arange(x.shape[0], device=x.device)[:, None] * x.shape[1]
    return F.embedding(index + starts, x.flatten(0, 1))
