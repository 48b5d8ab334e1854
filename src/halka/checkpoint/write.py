"""Writing a checkpoint. docs/formats.md describes the format."""

import json
import os
from dataclasses import asdict
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn

from halka.errors import CheckpointError, brief, without_paths
from halka.files import staged_file
from halka.graph import StaticModel
from halka.layers import (
    ActivationQuantizer,
    BlockStore,
    CompressedLayer,
    WeightStore,
    manifest_of,
    rounds_windows,
    stores_of,
)
from halka.layers.experts import Experts
from halka.lifting import OnnxModel

VERSION = 2
_EDITS_OF_VERSION_2 = {"factored", "merged", "resized"}  # which an older reader would pass over
_UNSAVED = "diagnosis", "settled"  # fields of the manifest
METADATA_KEY = "halka"
# Its name in a folder. transformers would open a model.safetensors, and fill in at random what it lacks.
CHECKPOINT = "halka.safetensors"


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    """What `state_dict` holds, as the model's own objects and untouched by its hooks."""
    tensors: dict[str, Tensor] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None and name not in module._non_persistent_buffers_set:
                tensors[f"{path}.{name}".lstrip(".")] = tensor
    return tensors


def save_checkpoint(
    model: nn.Module, path: str | os.PathLike[str], origin: dict[str, Any] | None = None
) -> None:
    """`origin` describes the architecture of a model whose manifest does not."""
    tensors: dict[str, Tensor] = {}
    first_names: dict[Tensor, str] = {}
    ties, storages = {}, set()
    for name, tensor in named_tensors(model).items():
        if first_names.setdefault(tensor, name) != name:
            ties[name] = first_names[tensor]
            continue
        tensor = tensor.detach().cpu().contiguous()
        storage = tensor.untyped_storage().data_ptr()
        tensors[name] = tensor.clone() if storage in storages else tensor  # safetensors refuses views
        storages.add(storage)
    plan = _plan(model)
    plan["ties"] = ties
    plan["ledger"]["origin"] = plan["ledger"]["origin"] or origin
    plan["ledger"]["notes"] = list(map(without_paths, plan["ledger"]["notes"]))
    for table in ("frozen", "left_in_float"):
        plan["ledger"][table] = {name: without_paths(why) for name, why in plan["ledger"][table].items()}
    try:
        with staged_file(path) as scratch:
            save_file(tensors, scratch, {METADATA_KEY: json.dumps(plan, separators=(",", ":"))})
            scratch.chmod(scratch.parent.stat().st_mode & 0o666)  # safetensors ignores the umask
    except SafetensorError as error:
        raise CheckpointError(f"Cannot write {path}: {brief(error)}") from error


def _version_for(model: nn.Module) -> int:
    """The oldest that can hold the model, so that an earlier release opens all that it can."""
    if any(_EDITS_OF_VERSION_2 & edit.keys() for edit in manifest_of(model).edits):
        return 2
    return 2 if any(map(_needs_version_2, model.modules())) else 1


def _needs_version_2(module: nn.Module) -> bool:
    if isinstance(module, BlockStore):
        padded = module.shape[1] % module.kind.block
        return bool(module.kind.lattice or module.kind.bits < 3 or padded)
    if isinstance(module, StaticModel):
        return bool(module.folded_affine)
    return isinstance(module, Experts) or rounds_windows(module)


def _plan(model: nn.Module) -> dict[str, Any]:
    """Stores and quantizers are described once, at their first path, and layers refer to them by it."""
    paths = {module: name for name, module in model.named_modules()}
    plan: dict[str, Any] = {
        "version": _version_for(model),
        "architecture": model.original_name if isinstance(model, StaticModel) else type(model).__name__,
        "graph": None,
        "layers": {},
        "stores": {},
        "quantizers": {},
        "ledger": {key: value for key, value in asdict(manifest_of(model)).items() if key not in _UNSAVED},
    }
    for module, name in paths.items():
        if isinstance(module, WeightStore):
            dtype = str(module.like.dtype).removeprefix("torch.")
            plan["stores"][name] = {"format": module.format.to_dict(), "shape": module.shape, "dtype": dtype}
            if isinstance(module, BlockStore):
                plan["stores"][name]["blocks"] = module.kind.name
        elif isinstance(module, ActivationQuantizer):
            plan["quantizers"][name] = {"format": module.format.to_dict(), "mode": module.mode}
        elif stores := stores_of(module):
            layer: dict[str, Any] = {"weights": {weight: paths[store] for weight, store in stores.items()}}
            if isinstance(module, CompressedLayer):
                for slot in ("input_quantizer", "output_quantizer"):
                    if (quantizer := getattr(module, slot)) is not None:
                        layer[slot] = paths[quantizer]
            plan["layers"][name] = layer
    if isinstance(model, StaticModel):
        plan["graph"] = {
            "tensors": model.call_interface.tensors,
            "constants": model.call_interface.constants,
            "gains": model.stream_gains,
            "folded": model.folded_affine,
            "edges": {address: paths[quantizer] for address, quantizer in model.edge_quantizers.items()},
            "io": model.io_dtype,
        }
        if not (model.stream_gains or isinstance(model, OnnxModel) or model.module_marks.value):
            del plan["graph"]["gains"]  # which tells the reader to trace through hooks, as this graph was
    return plan
