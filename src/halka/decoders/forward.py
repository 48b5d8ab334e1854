"""A decoder's arithmetic on one window of tokens, in pieces that take their weights as arguments."""

from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from halka.decoders.decoder import Decoder, Weights
from halka.decoders.families import EMBEDDING, Branch
from halka.decoders.tape import Tape
from halka.progress import track
from halka.scratch import scratch_folder


class Forward:
    """Activations are [tokens, features]."""

    def __init__(self, decoder: Decoder) -> None:
        self.decoder = decoder
        rotary = getattr(decoder.model.base_model, "rotary_emb", None)  # type: ignore[union-attr]
        self.rotary = None if rotary is None else type(rotary)(decoder.config).to(decoder.device)

    def embed(self, tokens: Tensor, weights: Weights) -> Tensor:
        stream, positions = weights[f"{EMBEDDING}.weight"][tokens], weights.get("position_embd.weight")
        return stream if positions is None else stream + positions[: len(tokens)]

    def norm(self, x: Tensor, weights: Weights, name: str) -> Tensor:
        gain, epsilon = weights[f"{name}.weight"], self.decoder.epsilon
        if (bias := weights.get(f"{name}.bias")) is not None:
            return F.layer_norm(x, gain.shape, gain, bias, epsilon)
        return F.rms_norm(x, gain.shape, gain, epsilon)

    def linear(self, x: Tensor, weights: Weights, name: str) -> Tensor:
        return F.linear(x, weights[f"{name}.weight"], weights.get(f"{name}.bias"))

    def mix(self, read: Sequence[Tensor], weights: Weights, branch: Branch) -> Tensor:
        """From the outputs of a branch's readers to the input of its writer."""
        if not branch.attends:
            return F.silu(read[0]) * read[1] if len(read) == 2 else F.gelu(read[0], approximate="tanh")
        parts = read if len(read) == 3 else read[0].chunk(3, -1)
        q, k, v = (x.unflatten(1, (-1, self.decoder.head_size)).transpose(0, 1)[None] for x in parts)
        if "attn_q_norm.weight" in weights:
            q, k = self.norm(q, weights, "attn_q_norm"), self.norm(k, weights, "attn_k_norm")
        if self.rotary is not None:
            cos, sin = self.rotary(v, torch.arange(v.shape[2], device=v.device)[None])
            half = cos.shape[-1] // 2
            q, k = (x * cos + torch.cat([-x[..., half:], x[..., :half]], -1) * sin for x in (q, k))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return mixed[0].transpose(0, 1).flatten(1)

    def inner(self, stream: Tensor, weights: Weights, branch: Branch) -> Tensor:
        """The input of a branch's writer."""
        x = self.norm(stream, weights, branch.norm)
        return self.mix([self.linear(x, weights, name) for name in branch.readers], weights, branch)

    def branch(self, stream: Tensor, weights: Weights, branch: Branch) -> Tensor:
        return stream + self.linear(self.inner(stream, weights, branch), weights, branch.writer)

    def block(self, stream: Tensor, weights: Weights) -> Tensor:
        for branch in self.decoder.family.branches:
            stream = self.branch(stream, weights, branch)
        return stream

    def logits(self, windows: Sequence[Tensor], start: int = 0) -> Iterator[Tensor]:
        """[tokens from `start` on, vocabulary] for each window, with one block in memory at a time."""
        decoder, windows = self.decoder, [window.to(self.decoder.device) for window in windows]
        with scratch_folder() as scratch:
            tape = Tape(scratch / "stream", windows, decoder.config.hidden_size)
            weights = decoder.part(EMBEDDING, "position_embd")
            for number, window in enumerate(windows):
                tape[number] = self.embed(window, weights)
            for index in track(range(decoder.depth), "Running the model in PyTorch"):
                del weights  # before the next are read
                weights = decoder.block(index)
                for number, stream in enumerate(tape):
                    tape[number] = self.block(stream, weights)
            del weights
            weights = decoder.part("output_norm", decoder.head)
            for stream in tape:
                yield self.linear(self.norm(stream[start:], weights, "output_norm"), weights, decoder.head)
