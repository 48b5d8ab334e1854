"""Running a decoder's own code in float32, with only a part of its weights in memory at a time."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from halka.decoders.block import PROBE_TOKENS, Arguments, Block, arguments_at, replaced_forward
from halka.decoders.decoder import Decoder, Weights, hollow
from halka.decoders.precision import has_bfloat16, in_bfloat16
from halka.errors import ModelError, brief
from halka.layers.surgery import hollow_copy
from halka.memory import release_memory

_ALIKE = 1e-3  # of the logits' size
# In bfloat16, SmolLM2's KL divergence from itself is 0.001, GPT-2's 0.02 and Pythia's 2.
_TRIED_TOKENS, _BEARABLE_KL = 128, 0.03


def empty_model(decoder: Decoder, device: torch.device) -> Any:
    """The decoder's outline with its buffers on `device`, ready to be filled."""
    model = hollow(decoder.outline)
    if decoder.rotary is not None:
        model.base_model.rotary_emb = copy.deepcopy(decoder.rotary)
    for module in model.modules():
        module._buffers |= {name: x.to(device) for name, x in module._buffers.items() if x is not None}
    if getattr(
        model.config, "attn_logit_softcapping", None
    ):  # which transformers' faster attention leaves out
        model.config._attn_implementation = "eager"
    elif model.config._attn_implementation != "eager":
        model.config._attn_implementation = "sdpa"  # which takes float32 on any device
    return model


def fill(module: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """Replace parameters, by their paths."""
    for name, tensor in tensors.items():
        path, _, part = name.rpartition(".")
        module.get_submodule(path).register_parameter(part, nn.Parameter(tensor, requires_grad=False))


class Streamed:
    """A decoder whose layers are read when they are wanted. Windows are [tokens]."""

    def __init__(self, decoder: Decoder) -> None:
        self.decoder, self._model = decoder, empty_model(decoder, decoder.device)
        self._blocks = self._model.get_submodule(decoder.blocks)
        self._table, self._head = f"{decoder.embedding}.weight", f"{decoder.output}.weight"
        small = decoder.shapes.keys() - {self._table, self._head}
        fill(self._model, {x: decoder.read(x) for x in small if not x.startswith(f"{decoder.blocks}.")})
        self._arguments = lru_cache(8)(self._find_arguments)

    @property
    def width(self) -> int:
        """Of the stream."""
        return self._entry[0].shape[-1]

    def layer(self, path: str) -> nn.Module:
        """Hooks on it run in the blocks that are read afterwards."""
        return self._model.get_submodule(path)

    def block(self, index: int, fast: bool = False) -> Block:
        """A copy that holds its weights. They may be the model's own, to be replaced but not written to."""
        release_memory()
        fill(module := hollow_copy(self._blocks[index], {}), self._weights_of(index))
        return Block(module, lambda tokens: self._arguments(tokens)[index], fast=fast)

    def dissected(self, index: int, fast: bool = False) -> Block:
        """As `block`, with its branches."""
        prefix = self.decoder.in_block(index)
        matrices = [path.removeprefix(prefix) for path in self.decoder.matrix_of if path.startswith(prefix)]
        return self.block(index, fast).dissected(matrices, self.width)

    def embed(self, windows: Sequence[Tensor], table: Tensor | None = None) -> Iterator[Tensor]:
        """The stream that enters the first block, with the embedding's own `table` or another."""
        with self._holding({self._table: self.decoder.read(self._table) if table is None else table}):
            for window in windows:
                run = partial(self._model, input_ids=window[None].to(self.decoder.device), use_cache=False)
                yield _split(arguments_at(self._blocks[0], run))[0][0]

    @contextmanager
    def head(self) -> Iterator[Callable[[Tensor], Tensor]]:
        """A function from the stream that leaves the last block to the logits."""

        def logits(stream: Tensor) -> Tensor:
            with self._bypassed(lambda *_: stream[None]):
                return self._run_on_zeros(len(stream)).logits[0]

        release_memory()
        with self._holding({self._head: self.decoder.read(f"{self.decoder.head}.weight")}):
            yield logits

    def check(self) -> None:
        """Refuse a model whose blocks pass each other more than the residual stream."""
        window = torch.arange(PROBE_TOKENS, device=self.decoder.device) % self.decoder.vocabulary
        cause = "its logits differ"
        try:
            [stream], whole = self.embed([window]), self._run_whole(window)
            for index in range(self.decoder.depth):
                stream = self.block(index)(stream)
            with self.head() as head:
                if (head(stream) - whole).norm() <= _ALIKE * whole.norm():
                    return
        except (RuntimeError, TypeError, ValueError, LookupError, AttributeError) as error:
            cause = brief(error)
        raise ModelError(
            f"halka cannot run this {type(self._model).__name__} one block at a time ({cause}). The target "
            "'onnx' runs a model whole, with a recipe such as int4-weights."
        )

    def suits_bfloat16(self, window: Tensor) -> bool:
        """Whether its products are faster so, and predict almost the same."""
        if not has_bfloat16(device := self.decoder.device):
            return False
        [exact] = [coarse] = list(self.embed([window[:_TRIED_TOKENS]]))
        for block in map(self.block, range(self.decoder.depth)):
            exact, coarse = block(exact), replace(block, fast=True)(coarse)
        with self.head() as head:
            exact = head(exact).log_softmax(1)
            with in_bfloat16(device, True):
                coarse = head(coarse).float().log_softmax(1)
        return bool(F.kl_div(coarse, exact, reduction="batchmean", log_target=True) <= _BEARABLE_KL)

    def _run_whole(self, window: Tensor) -> Tensor:
        """The model's own loop, in which each block has its weights while it runs."""

        def run(index: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            with self._holding(
                {self.decoder.in_block(index, k): x for k, x in self._weights_of(index).items()}
            ):
                return forward(*args, **kwargs)

        tables = {
            name: self.decoder.read(f"{name}.weight") for name in {self.decoder.embedding, self.decoder.head}
        }
        outer = {self._table: tables[self.decoder.embedding], self._head: tables[self.decoder.head]}
        with self._holding(outer), ExitStack() as stack:
            for index, block in enumerate(self._blocks):
                stack.enter_context(replaced_forward(block, partial(run, index, block.forward)))
            return self._model(input_ids=window[None], use_cache=False).logits[0]

    def _weights_of(self, index: int) -> Weights:
        names = (name for name, _ in self._blocks[index].named_parameters())
        return {name: self.decoder.read(self.decoder.in_block(index, name)) for name in names}

    @contextmanager
    def _holding(self, tensors: Weights) -> Iterator[None]:
        """Give the model these parameters for the length of the block."""
        fill(self._model, tensors)
        try:
            yield
        finally:
            fill(self._model, {name: torch.empty(x.shape, device="meta") for name, x in tensors.items()})

    def _run_on_zeros(self, tokens: int) -> Any:
        embedded = torch.zeros(1, tokens, self.decoder.width, device=self.decoder.device)
        return self._model(inputs_embeds=embedded, use_cache=False)

    @cached_property
    def _entry(self) -> tuple[Tensor, Arguments]:
        """The first block's call."""
        with torch.no_grad():
            return _split(arguments_at(self._blocks[0], partial(self._run_on_zeros, 2)))

    @cached_property
    def _extras(self) -> tuple[Any, ...] | None:
        """What a block returns after the stream, if it returns a tuple."""
        stream, (args, kwargs) = self._entry
        with torch.no_grad():
            output = self.block(0).module(stream, *args, **kwargs)
        return None if isinstance(output, Tensor) else tuple(output[1:])

    @contextmanager
    def _bypassed(self, answer: Callable[[Tensor, Arguments], Tensor]) -> Iterator[None]:
        """Let each block give the `answer` to its call, without running."""
        extras = self._extras

        def forward(*args: Any, **kwargs: Any) -> Any:
            stream = answer(*_split((args, kwargs)))
            return stream if extras is None else (stream, *extras)

        with ExitStack() as stack:
            for block in self._blocks:
                stack.enter_context(replaced_forward(block, forward))
            yield

    def _find_arguments(self, tokens: int) -> list[Arguments]:
        """Each block's positions and mask."""
        found: list[Arguments] = []

        def record(stream: Tensor, arguments: Arguments) -> Tensor:
            found.append(arguments)
            return stream

        with torch.no_grad(), self._bypassed(record):
            arguments_at(self.layer(self.decoder.output), partial(self._run_on_zeros, tokens))
        return found


def _split(call: Arguments) -> tuple[Tensor, Arguments]:
    """A block's stream, and its other arguments."""
    args, kwargs = call[0], dict(call[1])
    return args[0] if args else kwargs.pop("hidden_states"), (args[1:], kwargs)
