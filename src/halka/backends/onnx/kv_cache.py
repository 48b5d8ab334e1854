"""Exporting a model that generates: its own code is traced, with the KV cache as inputs and outputs."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from types import MethodType
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, nn

from halka.backends.backend import ExportInfo
from halka.backends.onnx.export import Dialect, build, export_traced, exportable_copy
from halka.backends.tracing import explained, on_cpu_as_float32
from halka.backends.verify import verify
from halka.calibration import Batch
from halka.errors import ExportError, ModelError
from halka.files import staged_file
from halka.graph import Axis, Shapes
from halka.graph.kv_cache import (
    MASK,
    PAST,
    POSITIONS,
    PRESENT,
    STATES,
    STATES_MASK,
    TOKENS,
    context_of,
    decode,
    decoder_positions,
    encode,
    generates,
    is_encoder_decoder,
    new_cache,
    positions_of,
    source_in,
    stepping,
)
from halka.layers import working_copy

_ROWS, _NEW, _SEEN = 2, 3, 5  # unequal sizes keep the tracer from confusing the axes
_PIECES = 12, 1, 1, 4, 1, 1  # the tokens of each call that checks a file


def export_generating(
    dialect: Dialect, model: nn.Module, folder: Path, halves: tuple[str, ...], example: Batch
) -> list[ExportInfo]:
    """An encoder-decoder's files are named by `halves`. Both are written, or neither."""
    if not is_encoder_decoder(model):
        return [export_decoder(dialect, model, folder / dialect.target.file_name)]
    decoder = export_decoder(dialect, model, folder / halves[1], example)
    encoder = _with_forward(working_copy(model, temporary=True), encode)
    try:
        return [
            export_traced(dialect, encoder, folder / halves[0], Batch(source_in(example.inputs)), None),
            decoder,
        ]
    except ExportError:
        for file in decoder.files:
            file.unlink()
        raise


def export_decoder(
    dialect: Dialect, model: nn.Module, path: Path, example: Batch | None = None
) -> ExportInfo:
    """The file stands only if it decodes as the model does. An encoder-decoder needs the `example`."""
    if not generates(model):
        raise ModelError(
            f"A {type(model).__name__} is no model of transformers that generates with a KV cache."
        )
    if example is None and is_encoder_decoder(model):
        raise ExportError("An encoder-decoder with a KV cache is two files, which halka.compress writes.")
    model = exportable_copy(model, dialect.target)
    notes = [*dialect.for_generation(model), *dialect.notes(model)]
    with staged_file(path) as scratch, torch.no_grad():
        try:
            source, context = {}, {}
            if example is not None and is_encoder_decoder(model):
                rows = torch.arange(_ROWS) % example.size
                source = {name: on_cpu_as_float32(x)[rows] for name, x in source_in(example.inputs).items()}
                context = context_of(source, encode(model, **source))
            dialect.write(_traced(dialect, model, context), model, scratch)
            error = _verify(dialect, model, scratch, context)
        except OSError:
            raise
        except Exception as failure:
            raise explained(failure, f"{dialect.format} with a KV cache") from failure
        operators = dialect.operators(scratch)
        files = [path.with_name(file.name) for file in sorted(scratch.parent.iterdir())]
    return ExportInfo(files, error, notes, operators)


def _with_forward(model: nn.Module, forward: Callable[..., Any]) -> nn.Module:
    """Unlike a module around it, this leaves each layer its name."""
    model = copy.copy(model)
    model.forward = MethodType(forward, model)  # type: ignore[method-assign]
    return model


def _own_forward(model: nn.Module) -> nn.Module:
    model = copy.copy(model)
    del model.forward
    return model


def _entries(cache: Any, prefix: str) -> Iterator[tuple[str, Tensor]]:
    """A cache's tensors, by their names in a file. The blocks that were removed have none."""
    parts = {"": cache}
    if hasattr(cache, "cross_attention_cache"):
        parts = {".decoder": cache.self_attention_cache, ".encoder": cache.cross_attention_cache}
    filled = [[x for x in part.layers if x.is_initialized] for part in parts.values()]
    for number, layers in enumerate(zip(*filled, strict=True)):
        for kind, layer in zip(parts, layers, strict=True):
            yield f"{prefix}.{number}{kind}.key", layer.keys
            yield f"{prefix}.{number}{kind}.value", layer.values


def _own_part(cache: Any) -> Any:
    return getattr(cache, "self_attention_cache", cache)


def _traced(dialect: Dialect, model: nn.Module, context: dict[str, Tensor]) -> ir.Model:
    """Cross-attention's keys and values are computed and given, but not yet taken."""
    tokens = torch.zeros(_ROWS, _SEEN + _NEW, dtype=torch.long)
    stepping(partial(decode, model, cache := new_cache(model)), context)(tokens[:, :_SEEN])
    filled = [layer.is_initialized for layer in _own_part(cache).layers]
    past = {name: x for name, x in _entries(cache, PAST) if ".encoder." not in name}
    if not past:
        raise ExportError("The model keeps no keys and values between tokens.")

    def forward(model: nn.Module, **inputs: Tensor) -> dict[str, Tensor]:
        cache, given = new_cache(model := _own_forward(model)), [inputs.pop(name) for name in past]
        for index in range(len(filled)):  # an empty place must still tell how many tokens were seen
            at = 2 * sum(filled[:index])
            _own_part(cache).update(given[at], given[at + 1], index)
            _own_part(cache).layers[index].keys, _own_part(cache).layers[index].values = given[at : at + 2]
        logits = decode(model, cache, inputs)
        for layer, used in zip(_own_part(cache).layers, filled, strict=True):
            layer.is_initialized = used
        return {"logits": logits, **dict(_entries(cache, PRESENT))}

    mask = torch.ones_like(tokens)
    inputs = {TOKENS: tokens[:, _SEEN:]} | (context or {MASK: mask, POSITIONS: positions_of(mask)[:, _SEEN:]})
    inputs |= past
    sizes = {
        "batch_size": [(name, 0) for name in inputs],
        "sequence": [(TOKENS, 1), (POSITIONS, 1)],
        "past_sequence": [(name, 2) for name in past],
        "total_sequence": [(MASK, 1)],
        "encoder_sequence": [(STATES, 1)],
        "source_sequence": [(STATES_MASK, 1)],
    }
    axes = {name: Axis(tuple(x for x in members if x[0] in inputs), 0) for name, members in sizes.items()}
    axes = {name: axis for name, axis in axes.items() if axis.members}
    onnx_model, _, _ = build(
        dialect, _with_forward(model, forward), Shapes(inputs, tuple(axes.values())), axes
    )
    for value in onnx_model.graph.inputs:  # the tracer does not find all that are equal to be so
        named = {
            dim: label for label, axis in axes.items() for name, dim in axis.members if name == value.name
        }
        free = (size if isinstance(size, int) else named[dim] for dim, size in enumerate(value.shape or ()))
        value.shape = ir.Shape(free)
    dialect.keep_cache(onnx_model, model.config)
    return onnx_model


def _verify(dialect: Dialect, model: Any, path: Path, context: dict[str, Tensor]) -> float:
    """Texts that the file gets in pieces, beside the model's one pass over each. One is left-padded."""
    file, config = dialect.open(path), model.config.get_text_config(decoder=True)
    length = min(sum(_PIECES), decoder_positions(model.config.to_dict()))
    words = model.get_output_embeddings()
    count = getattr(words, "out_features", config.vocab_size)
    tokens = torch.randint(count, (_ROWS, length), generator=torch.Generator().manual_seed(0))
    if (padding := getattr(config, "pad_token_id", None)) is not None:  # which some models give no position
        tokens[tokens == padding] = (padding + 1) % count
    mask = torch.ones_like(tokens)
    mask[-1, : length // 4] = 0
    both = {TOKENS: tokens} | (context or {MASK: mask, POSITIONS: positions_of(mask)})
    ends = torch.tensor(_PIECES[:0:-1]).cumsum(0)
    cuts = [length - end for end in ends.flip(0).tolist() if end < length]

    def judged(logits: Tensor, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        # A shift of all of a token's logits means nothing, and GPT-2's is large enough to hide an error.
        centred = logits - logits.mean(-1, keepdim=True)
        return {"logits": centred[inputs[MASK] != 0] if MASK in inputs else centred}

    def in_pieces(inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        step = stepping(file.decoder(), {name: x for name, x in inputs.items() if name != TOKENS})
        return judged(torch.cat([step(piece) for piece in inputs[TOKENS].tensor_split(cuts, 1)], 1), inputs)

    def whole(model: nn.Module, **inputs: Tensor) -> dict[str, Tensor]:
        return judged(decode(model := _own_forward(model), new_cache(model), inputs), inputs)

    calls = both, {name: x[:1] for name, x in both.items()}
    return verify(dialect.target.kernels, in_pieces, _with_forward(model, whole), calls)
