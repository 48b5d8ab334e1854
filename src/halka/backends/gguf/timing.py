"""How long llama.cpp takes for a generated token in each block type, on this machine."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import numpy as np

from halka.backends.gguf.layout import Entry
from halka.backends.gguf.llama_cpp import LlamaCpp
from halka.backends.gguf.write import write_header
from halka.backends.timing import Product
from halka.errors import require
from halka.progress import track
from halka.scratch import scratch_folder

_HEAD, _TOKENS, _ROUNDS = 64, 8, 3


def measure_products(llama: LlamaCpp, threads: int, products: Sequence[Product]) -> list[float]:
    """Milliseconds for each: that of a model with as many weights of its type, in rows as long.

    The files take turns, and each counts at its fastest.
    """
    with scratch_folder() as scratch:
        files = [scratch / f"{number}.gguf" for number in range(len(products))]
        weights = list(map(_write_dummy, files, products))
        rounds = [
            llama.generation_rates(files, threads, _TOKENS) for _ in track(range(_ROUNDS), "Timing each type")
        ]
    return [
        1000 / rate * each.work / count
        for rate, each, count in zip(np.max(rounds, 0), products, weights, strict=True)
    ]


def _write_dummy(path: Path, product: Product) -> int:
    """A Llama of zeros, with no vocabulary. Returns the number of weights that a token is multiplied by."""
    width = product.inputs
    shapes = {f"attn_{name}": (width, width) for name in ("q", "k", "v", "output")}
    shapes |= {"ffn_gate": (3 * width, width), "ffn_up": (3 * width, width), "ffn_down": (width, 3 * width)}
    depth = max(1, round(product.outputs / (13 * width)))
    entries = [Entry("token_embd.weight", (_HEAD, width)), Entry("output_norm.weight", (width,))]
    for index in range(depth):
        entries += [Entry(f"blk.{index}.{name}.weight", shape) for name, shape in shapes.items()]
        entries += [Entry(f"blk.{index}.{name}_norm.weight", (width,)) for name in ("attn", "ffn")]
    types = {entry.name: product.weights if len(entry.shape) == 2 else "f32" for entry in entries}
    with closing(require("gguf", "gguf").GGUFWriter(path, "llama")) as writer:
        writer.add_tokenizer_model("none")
        writer.add_vocab_size(_HEAD)
        writer.add_context_length(2 * _TOKENS)
        writer.add_embedding_length(width)
        writer.add_feed_forward_length(3 * width)
        writer.add_block_count(depth)
        writer.add_head_count(width // _HEAD)
        writer.add_layer_norm_rms_eps(1e-5)
        write_header(writer, entries, types)
        for entry in entries:
            writer.write_tensor_data(np.zeros(entry.nbytes(types[entry.name]), np.uint8))
    return (13 * width * depth + _HEAD) * width
