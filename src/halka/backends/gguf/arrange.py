"""The layout of a decoder whose family halka knows."""

import math
from collections.abc import Collection
from functools import partial

import torch
from torch import Tensor

from halka.backends.gguf.families import HEAD, Family, check_family
from halka.backends.gguf.layout import Entry, Layout
from halka.backends.gguf.settings import rope_tensors, settings_of
from halka.decoders import Decoder
from halka.errors import ModelError, require

_WHOLE = 256  # the largest block
_STREAM_NORMS = "attn_norm", "ffn_norm", "output_norm", "post_attention_norm", "post_ffw_norm"


def family_of(decoder: Decoder) -> Family:
    return check_family(type(decoder.model).__name__, decoder.config.to_dict())


def paddings(decoder: Decoder) -> list[tuple[str, ...]]:
    """The choices of widths to pad to whole blocks, which begin with none."""
    family = family_of(decoder)
    neurons = _neurons(_mlp_widths(decoder, family), ())
    found: list[tuple[str, ...]] = [(), ("neurons",)] if neurons % _WHOLE and neurons % 32 == 0 else [()]
    if family.widens and decoder.width % _WHOLE and decoder.width % 32 == 0:
        found += [(*each, "features") for each in found]
    return found


def arrange(decoder: Decoder, pad: Collection[str] = ()) -> Layout:
    """Refuses a model that llama.cpp cannot compute, whatever its weights are."""
    family, kinds = family_of(decoder), require("gguf", "gguf").GGUFValueType
    paths = _paths(decoder, family)
    widths = _mlp_widths(decoder, family)
    features, neurons = _up_to(decoder.width, _WHOLE if "features" in pad else 1), _neurons(widths, pad)
    settings = settings_of(decoder, family, features, neurons)
    entry = partial(_entry, decoder, family, features, neurons)
    entries = [
        entry(f"{name}.{part}", sources)
        for name, layers in paths.items()
        for part in ("weight", "bias")
        if (sources := tuple(f"{layer}.{part}" for layer in layers))[0] in decoder.shapes
    ]
    entries += [Entry(name, (len(x),), constant=x) for name, x in rope_tensors(decoder).items()]
    types = {int: kinds.UINT32, float: kinds.FLOAT32, str: kinds.STRING}
    metadata = {
        f"{family.architecture}.{key}": (value, types[type(value)]) for key, value in settings.items()
    }
    layout = Layout(decoder, family.architecture, entries, metadata, tuple(pad))
    if features != decoder.width:
        layout.exact_zeros = (decoder.embedding,)
        layout.notes.append(
            f"The model's {decoder.width} features are padded with zeros to {features}, for whole blocks."
        )
    if len(set(widths)) > 1:
        layout.notes.append(
            f"llama.cpp needs one MLP width for all blocks, so widths of {min(widths)} to {max(widths)} were "
            f"padded with zeros to {neurons}. Blocks that are pruned alike give a smaller file."
        )
    elif neurons != widths[0]:
        layout.notes.append(
            f"Each MLP's {widths[0]} neurons are padded with zeros to {neurons}, for whole blocks."
        )
    return layout


def _paths(decoder: Decoder, family: Family) -> dict[str, list[str]]:
    """By GGUF's name, the layers that make each tensor."""
    paths = dict(family.outer) | {
        f"blk.{index}.{name}": decoder.in_block(index, path)
        for index in range(decoder.depth)
        for name, path in family.inner.items()
    }
    if decoder.head == decoder.embedding:
        paths[HEAD] = decoder.embedding
        if family.head != "own":
            del paths[HEAD]
    layers = {name: decoder.layers.get(path, [path]) for name, path in paths.items()}
    if absent := next(
        (each[0] for each in layers.values() if f"{each[0]}.weight" not in decoder.shapes), None
    ):
        raise ModelError(f"The model has no layer '{absent}'. llama.cpp runs only whole blocks.")
    return layers


def _entry(
    decoder: Decoder, family: Family, features: int, neurons: int, name: str, sources: tuple[str, ...]
) -> Entry:
    role, (count, *columns) = name.split(".")[-2].removesuffix("_exps"), decoder.shapes[sources[0]]
    rows, factor, offset = torch.arange(count), 1.0, float(family.like_gemma and role.endswith("_norm"))
    if role in ("attn_q", "attn_k") and family.interleaves:
        rows = rows.view(-1, 2, decoder.head_size // 2).mT.flatten()
    elif role in ("ffn_gate", "ffn_up"):
        gated = family.inner.get("ffn_up", "").endswith("gate_up_proj")  # both in one matrix
        rows = _padded(rows.view(1 + gated, -1), neurons).flatten()
    elif role in ("attn_output", "ffn_down", *_STREAM_NORMS):
        rows = _padded(rows, features)
        # Zeros make a norm's output grow. Gemma's embedding grows alike, and so must what is added to it.
        if role in _STREAM_NORMS and not (family.like_gemma and role.startswith("post_")):
            factor = math.sqrt(decoder.width / features)
    if columns and role != "attn_output":
        columns = [neurons if role == "ffn_down" else features]
    stacked = [len(sources)] if "_exps" in name else []
    shape = (*stacked, len(rows), *columns)
    rows = torch.cat([rows.where(rows < 0, rows + count * index) for index in range(len(sources))])
    in_turn = torch.equal(rows, torch.arange(count * len(sources)))
    return Entry(name, shape, sources, None if in_turn else rows, factor, offset)


def _padded(rows: Tensor, count: int) -> Tensor:
    return torch.nn.functional.pad(rows, (0, count - rows.shape[-1]), value=-1)


def _mlp_widths(decoder: Decoder, family: Family) -> list[int]:
    names = (name for name in _paths(decoder, family).items() if ".ffn_down" in name[0])
    return [decoder.shapes[f"{layers[0]}.weight"][1] for _, layers in names]


def _neurons(widths: list[int], pad: Collection[str]) -> int:
    """llama.cpp expects the first block's width in every block, so all are padded to this one.

    It suits every type that any block's own width allows, so no tensor's size depends on another's type.
    """
    steps = (
        block for block in (32, _WHOLE) if "neurons" in pad or any(width % block == 0 for width in widths)
    )
    return _up_to(max(widths), max(steps, default=1))


def _up_to(count: int, step: int) -> int:
    return -(-count // step) * step
