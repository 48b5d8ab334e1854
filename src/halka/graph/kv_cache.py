"""Calling a transformers model a few tokens at a time, with its KV cache.

Inputs have the names that they have in an exported decoder, which are those of Optimum and transformers.js.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from halka.errors import require
from halka.graph.calls import Inputs, signature_of

TOKENS, MASK, POSITIONS = "input_ids", "attention_mask", "position_ids"
DECODER_TOKENS = "decoder_input_ids"
STATES, STATES_MASK = "encoder_hidden_states", "encoder_attention_mask"
PAST, PRESENT = "past_key_values", "present"  # a cache's inputs and outputs, as "present.0.key"

Decode = Callable[[dict[str, Tensor]], Tensor]  # a decoder that keeps its cache: inputs to logits
Step = Callable[[Tensor], Tensor]  # the next tokens [rows, count] to their logits [rows, count, vocabulary]


def cache_argument(model: nn.Module) -> str | None:
    """The name under which `forward` takes a cache, which depends on the release of transformers."""
    return next((name for name in ("cache", PAST) if name in signature_of(model).parameters), None)


def generates(model: nn.Module) -> bool:
    return getattr(model, "can_generate", bool)() and cache_argument(model) is not None


def is_encoder_decoder(model: nn.Module) -> bool:
    return generates(model) and DECODER_TOKENS in signature_of(model).parameters


def decoder_positions(config: Mapping[str, Any]) -> int:
    """The most tokens that a decoder takes, by the whole model's configuration."""
    config = config.get("decoder") or config
    names = "max_target_positions", "max_position_embeddings", "n_positions"
    return next(filter(None, map(config.get, names)), 1 << 20)


def source_in(inputs: Mapping[str, Any]) -> Inputs:
    """What an encoder takes of a call of the whole model. Tokens always have a mask."""
    source = {name: x for name, x in inputs.items() if isinstance(x, Tensor) and "decoder_" not in name}
    return (
        source | {MASK: torch.ones_like(source[TOKENS])}
        if TOKENS in source and MASK not in source
        else source
    )


def encode(model: Any, **source: Tensor) -> dict[str, Tensor]:
    return {"last_hidden_state": model.get_encoder()(**source)[0]}


def context_of(source: Mapping[str, Tensor], encoded: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """What a decoder is given of its encoder's call."""
    return {STATES: encoded["last_hidden_state"]} | ({STATES_MASK: source[MASK]} if MASK in source else {})


def new_cache(model: nn.Module) -> Any:
    """It keeps every token, even where attention has a window."""
    transformers = require("transformers", "text")
    own = transformers.DynamicCache()
    return (
        transformers.EncoderDecoderCache(own, transformers.DynamicCache())
        if is_encoder_decoder(model)
        else own
    )


def decode(model: nn.Module, cache: Any, inputs: dict[str, Tensor]) -> Tensor:
    """The logits of the new tokens, which `cache` takes in."""
    given: Inputs = {name: x for name, x in inputs.items() if name in signature_of(model).parameters}
    if STATES in inputs:
        encoded = require("transformers.modeling_outputs", "text").BaseModelOutput(inputs[STATES])
        given = {DECODER_TOKENS: inputs[TOKENS], "encoder_outputs": encoded, MASK: inputs.get(STATES_MASK)}
        given = {name: x for name, x in given.items() if x is not None}
    return model(**given, **{str(cache_argument(model)): cache}, use_cache=True, return_dict=True).logits


def positions_of(mask: Tensor) -> Tensor:
    """Tokens are counted without padding, as `generate()` counts them. Padding keeps its place."""
    return torch.where(mask != 0, mask.cumsum(-1), torch.ones_like(mask).cumsum(-1)) - 1


def first_call(inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    """With what a decoder takes beside the tokens, when nothing came before them."""
    mask = inputs.get(MASK, torch.ones_like(inputs[TOKENS])).long()
    return {MASK: mask, POSITIONS: positions_of(mask)} | inputs


def before_last(inputs: dict[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """A first call as two: without its last token, and that token's. A lone token is repeated."""
    whole = first_call({name: x.repeat(1, 1 + (x.shape[1] == 1)) for name, x in inputs.items()})
    last = {name: x if name == MASK else x[:, -1:] for name, x in whole.items()}
    return {name: x[:, :-1] for name, x in whole.items()}, last


def stepping(decoder: Decode, context: Mapping[str, Tensor]) -> Step:
    """`context` is an encoder's; or else it may have the mask of the first tokens."""
    seen = 0

    def step(tokens: Tensor) -> Tensor:
        nonlocal seen
        if STATES in context:
            return decoder({**context, TOKENS: tokens})
        start, seen = seen, seen + tokens.shape[1]
        mask = context.get(MASK, tokens[:, :0]).long()
        mask = F.pad(mask, (0, seen - mask.shape[1]), value=1)
        return decoder({TOKENS: tokens, MASK: mask, POSITIONS: positions_of(mask)[:, start:]})

    return step


def module_steps(model: nn.Module, inputs: Mapping[str, Tensor]) -> Step:
    """A generation that begins with a call's `inputs`, of which the decoder's tokens are not read."""
    if is_encoder_decoder(model):
        inputs = context_of(source := source_in(inputs), encode(model, **source))
    return stepping(partial(decode, model, new_cache(model)), inputs)


def calls_for(inputs: Mapping[str, Tensor]) -> int:
    """That a file is timed with: an encoder-decoder's decoder gets its tokens one by one."""
    return inputs[TOKENS].shape[1] if STATES in inputs and TOKENS in inputs else 1


def one_by_one(step: Step, tokens: Tensor) -> Tensor:
    """The work of generating `tokens`, whatever the model would choose. Returns the last logits."""
    for column in tokens.split(1, 1):
        logits = step(column)
    return logits
