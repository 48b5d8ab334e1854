"""Checking that a Hugging Face decoder still answers the same with its KV cache."""

from torch import Tensor, nn

from halka.graph import call, map_tensors, same_outputs
from halka.graph.calls import Inputs
from halka.graph.kv_cache import cache_argument

_TOKENS = 4


def short_prompt(model: nn.Module, example: Inputs) -> Inputs | None:
    """One row of `example` with a few tokens to decode; None if the model has no cache to check on it."""
    name = _decoded(example)
    if cache_argument(model) is None or not isinstance(example.get(name), Tensor):
        return None
    prompt = map_tensors(example, lambda _, x: x[:1])
    if name == "input_ids":
        prompt = {name: prompt[name]}
    prompt = {key: x for key, x in prompt.items() if key != "labels" and not key.startswith("decoder_")}
    prompt[name] = example[name][:1, :_TOKENS]
    return prompt if cache_agrees(model, prompt) else None


def cache_agrees(model: nn.Module, prompt: Inputs) -> bool:
    """Whether the prompt's last token gets the same answer from the cache as from the whole prompt."""
    name = _decoded(prompt)
    try:
        whole = call(model, prompt | {"use_cache": False})
        kept = str(cache_argument(model))
        cache = getattr(call(model, prompt | {name: prompt[name][:, :-1], "use_cache": True}), kept)
        last = call(model, prompt | {name: prompt[name][:, -1:], "use_cache": True, kept: cache})
        return same_outputs(last[0][:, -1], whole[0][:, -1])
    except Exception:
        return False


def _decoded(inputs: Inputs) -> str:
    return "decoder_input_ids" if "decoder_input_ids" in inputs else "input_ids"
