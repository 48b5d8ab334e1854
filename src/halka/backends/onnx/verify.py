"""What is checked only of ONNX files: decoding with a cache, and what the runtime fuses."""

from collections import Counter
from collections.abc import Collection
from itertools import islice
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from torch import nn

from halka.backends.onnx.file import OnnxFile, greedy_logits
from halka.backends.verify import judge, outputs_of
from halka.decoders import EMBEDDING, Decoder
from halka.errors import ExportError
from halka.layers.quantizer import activation_quantizers
from halka.scratch import scratch_folder

RUNTIME = "ONNX Runtime"
_PROMPT, _STEPS = 16, 8  # tokens


def verify_decoding(path: Path, decoder: Decoder, added: Collection[nn.Module]) -> float:
    """As `verify`, for the logits of a prompt and of greedy steps that use the file's cache.

    `added` are the quantizers that only stand for the runtime's own rounding.
    """
    model, config = decoder.model, decoder.config
    length = min(_PROMPT + _STEPS, config.max_position_embeddings)
    generator = torch.Generator().manual_seed(0)
    vocabulary = decoder.shapes[f"{EMBEDDING}.weight"][0]
    prompt = torch.randint(vocabulary, (max(1, length - _STEPS),), generator=generator).tolist()
    calls = list(islice(greedy_logits(OnnxFile(path, spin=False), prompt), 1 + length - len(prompt)))
    tokens = prompt + [int(logits[-1].argmax()) for logits in calls[:-1]]

    inputs = {"input_ids": torch.tensor([tokens]), "use_cache": False, "return_dict": True}
    quantizers = activation_quantizers(model)
    rounded = outputs_of(model, inputs)["logits"][0]
    unrounded = outputs_of(model, inputs, bypass=quantizers)["logits"][0] if quantizers else rounded
    exact = unrounded if len(added) == len(quantizers) else rounded
    if not exact.isfinite().all():
        raise ExportError("The model's logits are not finite, so the file cannot be checked.")
    # A shift of all of a token's logits means nothing, and GPT-2's is large enough to hide an error.
    parts = torch.from_numpy(np.concatenate(calls)) - exact, rounded - unrounded, exact
    error, rounding, size = (float((x - x.mean(-1, keepdim=True)).double().norm()) for x in parts)
    return judge(RUNTIME, "logits", error, rounding, size)


def operators_after_optimization(path: Path) -> dict[str, int]:
    """What the runtime really runs: a count of each operator, after its own fusions."""
    with scratch_folder() as folder:
        options = onnxruntime.SessionOptions()
        options.optimized_model_filepath = str(folder / "optimized.onnx")
        options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights")
        OnnxFile(path, threads=1, options=options)
        nodes = onnx.load(options.optimized_model_filepath, load_external_data=False).graph.node
        return dict(Counter(node.op_type for node in nodes).most_common())
