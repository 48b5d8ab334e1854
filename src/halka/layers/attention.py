"""`nn.MultiheadAttention` with its projections as `nn.Linear` modules that are really called."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from halka.layers.surgery import carry_hooks


def linear_from(weight: Tensor, bias: Tensor | None) -> nn.Linear:
    """A Linear on the given tensors' memory. weight: [outputs, inputs]."""
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    layer.weight = as_parameter(weight)
    if bias is not None:
        layer.bias = as_parameter(bias)
    return layer.eval()


def as_parameter(tensor: Tensor) -> nn.Parameter:
    return tensor if isinstance(tensor, nn.Parameter) else nn.Parameter(tensor.detach())


class MultiheadAttention(nn.Module):
    """Called like `nn.MultiheadAttention`."""

    # PyTorch's transformer layers read these, and then keep off their fused float path.
    in_proj_weight = in_proj_bias = None
    _qkv_same_embed_dim = False

    def __init__(self, source: nn.MultiheadAttention) -> None:
        super().__init__()
        self.embed_dim, self.num_heads, self.head_dim = source.embed_dim, source.num_heads, source.head_dim
        self.batch_first, self.dropout = source.batch_first, source.dropout
        self.add_zero_attn, self.bias_k, self.bias_v = source.add_zero_attn, source.bias_k, source.bias_v
        if source.in_proj_weight is None:
            weights = source.q_proj_weight, source.k_proj_weight, source.v_proj_weight
        else:
            weights = source.in_proj_weight.chunk(3)
        biases = [None] * 3 if source.in_proj_bias is None else source.in_proj_bias.chunk(3)
        self.q_proj, self.k_proj, self.v_proj = map(linear_from, weights, biases)
        self.out_proj = linear_from(source.out_proj.weight, source.out_proj.bias)
        self.training = source.training
        carry_hooks(source, self)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        batched = query.ndim == 3
        q, k, v = self.q_proj(query), self.k_proj(key), self.v_proj(value)
        if not batched:
            q, k, v = q[None], k[None], v[None]
        elif not self.batch_first:
            q, k, v = q.transpose(0, 1), k.transpose(0, 1), v.transpose(0, 1)
        mask = self._mask(attn_mask, key_padding_mask, q, k)
        extras = [] if self.bias_k is None or self.bias_v is None else [(self.bias_k, self.bias_v)]
        if self.add_zero_attn:
            extras.append((k.new_zeros(1, 1, k.shape[2]), v.new_zeros(1, 1, v.shape[2])))
        for extra_key, extra_value in extras:
            k = torch.cat([k, extra_key.expand(k.shape[0], 1, -1)], 1)
            v = torch.cat([v, extra_value.expand(v.shape[0], 1, -1)], 1)
            mask = None if mask is None else F.pad(mask, (0, 1))
        q, k, v = (x.unflatten(2, (self.num_heads, self.head_dim)).transpose(1, 2) for x in (q, k, v))

        dropout, weights = self.dropout if self.training else 0.0, None
        if need_weights:
            scores = q @ k.transpose(2, 3) / math.sqrt(self.head_dim)
            weights = F.dropout((scores if mask is None else scores + mask).softmax(-1), dropout, dropout > 0)
            mixed = weights @ v
            weights = weights.mean(1) if average_attn_weights else weights
        else:
            mixed = F.scaled_dot_product_attention(q, k, v, mask, dropout, is_causal and mask is None)
        output = self.out_proj(mixed.transpose(1, 2).flatten(2))
        if not batched:
            return output[0], None if weights is None else weights[0]
        return output if self.batch_first else output.transpose(0, 1), weights

    def _mask(self, pairs: Tensor | None, padding: Tensor | None, q: Tensor, k: Tensor) -> Tensor | None:
        """Both masks as one term for the scores, [batch or 1, heads or 1, queries, keys]."""
        terms = []
        if pairs is not None:
            terms.append(pairs[None, None] if pairs.ndim == 2 else pairs.unflatten(0, (-1, self.num_heads)))
        if padding is not None:
            terms.append(padding.reshape(-1, 1, 1, k.shape[1]).expand(-1, -1, q.shape[1], -1))
        terms = [
            torch.zeros_like(term, dtype=q.dtype).masked_fill(term, -math.inf)
            if term.dtype == torch.bool
            else term.to(q.dtype)
            for term in terms
        ]
        return sum(terms[1:], terms[0]) if terms else None
