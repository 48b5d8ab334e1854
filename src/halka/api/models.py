"""Saving, loading and exporting."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import nn

from halka.backends.backend import ExportInfo, ExportOptions, Extent
from halka.backends.table import BACKENDS
from halka.calibration import Forward
from halka.checkpoint import (
    CHECKPOINT,
    HUB_WEIGHTS,
    checkpoint_in,
    guard_save_pretrained,
    load_checkpoint,
    read_plan,
    save_checkpoint,
)
from halka.errors import CheckpointError, ExportError, ModelError, RecipeError, warn
from halka.kernels import unannounced
from halka.layers.surgery import check_unscripted
from halka.lifting import OnnxModel, is_onnx, lift
from halka.scratch import long_work
from halka.tasks import describe, rebuild, task_for
from halka.training import frozen


def _names_a_folder(path: Path) -> bool:
    return path.is_dir() or not (path.suffix or path.is_file())


def check_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise ModelError(f"Expected a torch.nn.Module, got {type(model).__name__}.")
    check_unscripted(model)


def check_counts(**counts: Any) -> None:
    for name, count in counts.items():
        if count is not None and not (isinstance(count, int) and count >= 1):
            raise RecipeError(f"{name} must be a whole number, 1 or more, not {count!r}.")


def save(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Write a checkpoint, atomically: to a .safetensors file, or to halka.safetensors in a folder."""
    check_module(model)
    file = Path(path, CHECKPOINT) if _names_a_folder(Path(path)) else Path(path)
    if file.name in HUB_WEIGHTS and (
        hasattr(model, "save_pretrained") or file.with_name("config.json").exists()
    ):
        raise CheckpointError(
            f"Beside a config.json, transformers would open {file} as a model with random weights. "
            "Give the folder, or another name."
        )
    if file != Path(path) and file.exists():
        try:
            read_plan(file)
        except CheckpointError:
            raise CheckpointError(
                f"{file} is not a halka checkpoint, so it is not replaced. Use another folder."
            ) from None
    model = frozen(model)
    save_checkpoint(model, file, describe(model))


def load(path: str | os.PathLike[str], model: nn.Module | None = None, *, trust: bool = False) -> nn.Module:
    """Read a checkpoint, the one in a folder, or an ONNX file. The result is on the CPU, in eval mode.

    Args:
        model: the original architecture, with any weights. It is left as it was. A checkpoint of a Hugging
            Face or timm model needs none.
        trust: let the checkpoint name an architecture whose code is not part of those libraries.
    """
    if is_onnx(path):
        return lift(Path(path))
    file = checkpoint_in(Path(path)) if _names_a_folder(Path(path)) else Path(path)
    if model is None:
        plan = read_plan(file)
        origin = plan.get("ledger", {}).get("origin")
        if origin is None and plan.get("architecture") == OnnxModel.__name__:
            raise CheckpointError(
                f"{file} holds an ONNX file's layers, and not its graph. Pass the original file too: "
                'halka.load(path, halka.load("model.onnx")).'
            )
        if origin is None:
            raise CheckpointError(
                f"{file} was saved from a {plan.get('architecture')}, whose code it does not hold. Pass that "
                "architecture: halka.load(path, model)."
            )
        model = rebuild(origin, trust=trust)
        if hasattr(model, "config") and (file.parent / "tokenizer.json").is_file():
            model.config.name_or_path = str(file.parent.resolve())  # type: ignore[union-attr]
    return guard_save_pretrained(load_checkpoint(file, model))


def export(
    model: nn.Module,
    path: str | os.PathLike[str],
    example: Any = None,
    *,
    forward: Forward | None = None,
    cache: bool | None = None,
    tokenizer: Any = None,
    max_batch: int | None = None,
    max_length: int | None = None,
) -> ExportInfo:
    """Write `model` for the runtime that the suffix names (.onnx, .xml, .gguf, .pte, .tflite), atomically.

    The file is first run in that runtime, on `example` (one batch) and at other sizes if it takes any,
    and must answer like `model`. Otherwise `ExportError` is raised and nothing is written.

    Args:
        example: a GGUF file, or one with a cache, needs none.
        cache: give a decoder's ONNX or OpenVINO file a KV cache. By default an ONNX file has one if the
            weights are in GGUF's types.
        tokenizer: for a GGUF file: one, or its name or folder. By default, where the model was loaded from.
        max_batch, max_length: for a .pte file, which sets memory aside for its largest input: the most rows
            and the longest sequence. By default 8 and 128, or the example's if those are more.
    """
    check_module(model)
    check_counts(max_batch=max_batch, max_length=max_length)
    path, backends = (
        Path(path),
        {Path(x.target.file_name).suffix: x for x in BACKENDS.values() if x.standalone},
    )
    if (backend := backends.get(suffix := path.suffix.lower())) is None:
        raise ExportError(f"Cannot tell the runtime from '{path.name}'. End it with {_either(backends)}.")
    backend.check_source(model)
    bounded = [key for key, each in backends.items() if each.bounded and not each.target.all_integer]
    if (max_batch or max_length) and suffix not in bounded:
        raise ExportError(f"max_batch and max_length are for {_either(bounded)} files.")
    if cache and not backend.kv_cache:
        cached = _either(key for key, each in backends.items() if each.kv_cache)
        raise ExportError(f"A {suffix} file has no KV cache. For one, export to {cached}.")
    with long_work(), unannounced():
        model = frozen(model)
        options = ExportOptions(
            extent=Extent(max_batch, max_length),
            forward=forward,
            cache=cache,
            title=task_for(model).name if backend.program else "",
            tokenizer=None if tokenizer is None else lambda: tokenizer,
        )
        info = backend.write(model, path, example, options)
    for note in info.notes:
        warn(note)
    return info


def _either(names: Iterable[str]) -> str:
    *others, last = names
    return f"{', '.join(others)} or {last}" if others else last
