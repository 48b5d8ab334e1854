"""The files by which sentence-transformers runs an exported encoder, in the layout of its release 2.

Every later release reads that layout. It does its own pooling, on the vectors of the tokens.
"""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor, nn

from halka.layers import working_copy
from halka.layers.quantizer import activation_quantizers
from halka.models.embedding import FLAGS, SentenceEmbedder
from halka.models.hub import write_json


def write_modules(model: SentenceEmbedder, folder: Path, longest: int, lower_case: bool) -> None:
    flags = {f"pooling_mode_{flag}": mode in model.pooling for flag, mode in FLAGS.items()}
    in_order = model.pooling == [mode for mode in FLAGS.values() if mode in model.pooling]
    pooling = flags if in_order else {"pooling_mode": model.pooling}  # which only a later release could save
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": longest, "do_lower_case": lower_case})
    width = {"word_embedding_dimension": model.encoder.config.hidden_size}
    write_json(folder / "1_Pooling" / "config.json", width | pooling)
    paths = {"": "Transformer", "1_Pooling": "Pooling"}
    for step, layer in zip(model.steps, model.head, strict=True):
        if step["type"] != "Truncate":  # that is a setting of the whole
            paths[path := f"{len(paths)}_{step['type']}"] = step["type"]
        if step["type"] == "Dense":
            _write_dense(layer, step["activation"], folder / path)
    modules = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for index, (path, kind) in enumerate(paths.items())
    ]
    write_json(folder / "modules.json", modules)


def _write_dense(layer: Any, activation: str, folder: Path) -> None:
    weight, bias = _affine(layer.linear)
    kind = getattr(nn, activation)
    sizes = {"in_features": weight.shape[1], "out_features": len(weight), "bias": True}
    write_json(folder / "config.json", sizes | {"activation_function": f"{kind.__module__}.{activation}"})
    # `save_file` would ignore the umask, and leave the file to its owner alone.
    (folder / "model.safetensors").write_bytes(save({"linear.weight": weight, "linear.bias": bias}))


@torch.no_grad()
def _affine(linear: Any) -> tuple[Tensor, Tensor]:
    """The weight and bias that a layer amounts to, however it was rescaled, rounded or factored."""
    linear = working_copy(linear, temporary=True).to("cpu", torch.float32)
    for quantizer in activation_quantizers(linear):
        quantizer.register_forward_hook(lambda _, args, output: args[0])
    bias = linear(torch.zeros(linear.in_features))
    return (linear(torch.eye(linear.in_features)) - bias).T.contiguous(), bias
