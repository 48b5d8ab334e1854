"""Optimum starts a generation with an empty cache, whose heads and width it reckons from config.json.

ONNX Runtime refuses that where they are not the file's, as for Flan-T5, Qwen3 and pruned models.
"""

from collections.abc import Iterable
from typing import Any

import onnx
import onnx_ir as ir

from halka.backends.onnx.builder import Builder
from halka.graph.kv_cache import PAST

_COUNTS_SHARED_HEADS = {  # the families for which it reads num_key_value_heads
    *("arcee", "cohere", "deepseek_v3", "gemma", "gemma3_text", "glm", "gpt_oss", "granite", "helium"),
    *("llama", "mistral", "nemotron", "qwen2", "qwen3", "qwen3_moe", "smollm3", "stablelm"),
}
_READS_THE_WIDTH = {"deepseek_v3", "gemma", "gemma3_text", "gpt_oss", "nemotron"}


def take_any_empty_cache(graph: ir.Graph, config: Any) -> None:
    """Leave heads and width free, if `settings_for` cannot put the reckoning right."""
    past = [value for value in graph.inputs if str(value.name).startswith(f"{PAST}.")]
    sizes = {tuple((value.shape or ())[1::2]) for value in past}
    if config.is_encoder_decoder:
        own = getattr(config, "decoder", config)
        if sizes == {(own.num_attention_heads, own.hidden_size // own.num_attention_heads)}:
            return
    elif len({heads for heads, _ in sizes}) == 1:
        return
    b = Builder(graph)
    b.before = graph[0]
    for value in past:
        batch, heads, length, width = list(value.shape or ())
        value.shape = ir.Shape([batch, f"{value.name}.heads", length, f"{value.name}.width"])
        if ".encoder." not in str(value.name):  # those are not read while they are empty
            uses = list(value.uses())
            shaped = b.op("Reshape", value, [0, heads, -1, width])
            for node, index in uses:
                node.replace_input_with(index, shaped)


def settings_for(config: Any, inputs: Iterable[onnx.ValueInfoProto]) -> dict[str, int]:
    """The entries of a decoder's config.json to replace, for the cache among a file's inputs."""
    shapes = [x.type.tensor_type.shape.dim for x in inputs if x.name.startswith(f"{PAST}.")]
    heads, width = (size.dim_value for size in shapes[0][1::2]) if shapes else (0, 0)
    if not heads:
        return {}
    kind, count = config.model_type, config.num_attention_heads
    wanted = {"num_key_value_heads": heads}
    if kind not in _COUNTS_SHARED_HEADS and not getattr(config, "multi_query", False):
        wanted = {"num_attention_heads": (count := heads)}
    if kind not in _READS_THE_WIDTH and config.hidden_size // count != width:
        wanted["hidden_size"] = count * width
    changed = (name for name, value in wanted.items() if getattr(config, name, None) != value)
    return {config.attribute_map.get(name, name): wanted[name] for name in changed}
