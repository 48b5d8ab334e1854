"""Reading a checkpoint: replay its plan on the original architecture, then fill in the tensors."""

import json
import math
import os
import re
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor, nn

from halka.checkpoint.write import CHECKPOINT, METADATA_KEY, VERSION, named_tensors
from halka.errors import CheckpointError, HalkaError, brief
from halka.graph import Interface, StaticModel
from halka.layers import (
    ActivationQuantizer,
    BlockStore,
    Manifest,
    WeightStore,
    apply_edit,
    attach_manifest,
    compress_layer,
    hooked,
    make_plain,
    manifest_of,
    name_some,
    replace_modules,
    unpack_sparse,
    weight_names,
    working_copy,
)
from halka.lifting import OnnxModel
from halka.numerics import CompressedTensor, Format, Grid
from halka.numerics.blocks import BLOCK_TYPES

# In a path or an address: the wrapper of `torch.compile`, which halka takes off and some checkpoints name.
_COMPILED = re.compile(r"[./]_orig_mod\b|\b_orig_mod\b[./]?")


class _Mismatch(Exception):
    """The model is not the architecture that was saved."""


def checkpoint_in(folder: Path) -> Path:
    """Folders of version 1 have it under transformers' name."""
    older = folder / "model.safetensors"
    return older if older.is_file() and not (folder / CHECKPOINT).is_file() else folder / CHECKPOINT


def read_plan(path: str | os.PathLike[str]) -> dict[str, Any]:
    if not Path(path).is_file():
        beside = f" Its folder has one, {CHECKPOINT}." if (Path(path).parent / CHECKPOINT).is_file() else ""
        raise CheckpointError(f"There is no checkpoint at {path}.{beside}")
    try:
        with safe_open(path, "pt") as file:
            text = (file.metadata() or {}).get(METADATA_KEY)
        if text is None:
            raise CheckpointError(f"{path} is a safetensors file, but halka.save did not write it.")
        plan = json.loads(_COMPILED.sub("", text))
        newer = plan["version"] > VERSION
    except (SafetensorError, OSError, ValueError, LookupError, TypeError) as error:
        raise CheckpointError(
            f"{path} is truncated or damaged, or is no checkpoint ({brief(error)})."
        ) from error
    if newer:
        raise CheckpointError(
            f"{path} has format version {plan['version']}, newer than the {VERSION} that this halka reads. "
            "Upgrade halka."
        )
    return plan


def load_checkpoint(path: str | os.PathLike[str], architecture: nn.Module) -> nn.Module:
    """The saved model, built on a copy of `architecture`, on the CPU. That may be pruned part of the way."""
    plan = read_plan(path)
    # Copies, so that the model does not depend on a mapped file that may later be rewritten.
    tensors = {_COMPILED.sub("", name): tensor.clone() for name, tensor in load_file(path).items()}
    model = unpack_sparse(working_copy(architecture).cpu())[0]
    try:
        tensors |= {name: tensors[first] for name, first in plan["ties"].items()}
        manifest = Manifest(**plan["ledger"])
        model = _rebuild(_edited(model, manifest), plan, tensors)
        _fill(model, tensors)
        attach_manifest(model, manifest)
    except _Mismatch as error:
        raise CheckpointError(
            f"{path} was saved from another architecture (a {plan['architecture']}) than this "
            f"{type(architecture).__name__}: {error}."
        ) from None
    except (HalkaError, AttributeError, LookupError, TypeError, ValueError, RuntimeError) as error:
        raise CheckpointError(
            f"{path} is damaged: its plan and tensors disagree ({brief(error)})."
        ) from error
    model.eval()
    return model


def _edited(model: nn.Module, manifest: Manifest) -> nn.Module:
    """Each edit was made after the rewrites that it names, and may change the paths of later ones."""
    done, edits = json.loads(json.dumps(manifest_of(model).edits)), manifest.edits
    if edits[: len(done)] == done:
        edits = edits[len(done) :]
    for edit in edits:
        model = make_plain(model, edit["made_plain"])
        try:
            apply_edit(model, edit)
        except (AttributeError, LookupError, ValueError) as error:
            raise _Mismatch(f"it cannot be pruned in the same way ({brief(error)})") from error
    return make_plain(model, manifest.made_plain)


def _rebuild(model: nn.Module, plan: dict[str, Any], tensors: dict[str, Tensor]) -> nn.Module:
    quantizers = {}
    for path, spec in plan["quantizers"].items():
        grid = _grid(path, spec, tensors)
        quantizers[path] = ActivationQuantizer(grid.format, grid if spec["mode"] == "static" else None)
    if plan["graph"]:
        model = _recapture(model, plan["graph"], quantizers)
    modules, stores, replacements = dict(model.named_modules()), dict[str, WeightStore](), {}
    for name, entry in plan["layers"].items():
        layer = modules.get(name)
        if layer is None or set(weight_names(layer)) != set(entry["weights"]):
            raise _Mismatch(f"it has no layer '{name}' of the saved kind")
        for weight, path in entry["weights"].items():
            spec, shape = plan["stores"][path], list(getattr(layer, weight).shape)
            if shape != spec["shape"]:
                raise _Mismatch(f"the weight of '{name}' is {shape}, not {spec['shape']}")
            if path not in stores:
                stores[path] = _store(path, spec, tensors, layer, weight)
        parts = {slot: quantizers[path] for slot, path in entry.items() if slot != "weights"}
        own = {weight: stores[path] for weight, path in entry["weights"].items()}
        gain = tensors.get(f"{name}.gain".lstrip("."))
        replacements[layer] = compress_layer(layer, own, gain=gain, **parts)
    return replace_modules(model, replacements)


def _grid(path: str, spec: dict[str, Any], tensors: dict[str, Tensor]) -> Grid:
    parts = (tensors.get(f"{path}.{name}") for name in ("scale", "zero_point", "codebook"))
    return Grid(Format.from_dict(spec["format"]), *parts)


def _store(
    path: str, spec: dict[str, Any], tensors: dict[str, Tensor], layer: nn.Module, weight: str
) -> WeightStore:
    data, mask = tensors[f"{path}.data"], tensors.get(f"{path}.mask")
    store: WeightStore
    if "blocks" in spec:
        store = BlockStore(data, BLOCK_TYPES[spec["blocks"]], layer, weight)
    else:
        rows = len(data if mask is None else mask)
        shape = rows, math.prod(spec["shape"]) // rows
        matrix = CompressedTensor(data, _grid(path, spec, tensors), shape, mask)
        matrix.check()
        store = WeightStore(matrix, layer, weight)
    store.like = store.like.to(getattr(torch, spec["dtype"]))
    store.rows(torch.tensor([0]))  # fails if the parts do not fit
    return store


def _recapture(
    model: nn.Module, graph: dict[str, Any], quantizers: dict[str, ActivationQuantizer]
) -> StaticModel:
    try:
        # A graph that was saved without its gains was traced through its model's hooks.
        marked = "gains" in graph or not hooked(model)
        interface = Interface(graph["tensors"], graph["constants"])
        static = (
            model.as_static()
            if isinstance(model, OnnxModel) and not interface.tensors
            else StaticModel(model, interface, marked).lift().fold_affine(graph.get("folded", ()))
        )
    except Exception as error:
        raise _Mismatch(f"it cannot be captured on the saved inputs ({brief(error)})") from error
    known = {node.meta["address"] for node in static.captured_graph.nodes}
    for address, path in graph["edges"].items():
        if address not in known and not address.startswith("output:"):
            raise _Mismatch(f"its graph has no operator at '{address}'")
        static.edge_quantizers[address] = quantizers[path]
    static.io_dtype, static.stream_gains = graph["io"], graph.get("gains", [])
    return static


def _fill(model: nn.Module, tensors: dict[str, Tensor]) -> None:
    """Replace each of the model's tensors by the saved one. Names that were tied get one object."""
    wanted = named_tensors(model)
    for names, problem in ((wanted.keys() - tensors, "lacks"), (tensors.keys() - wanted, "also has")):
        if names:
            raise _Mismatch(f"the checkpoint {problem} {name_some(sorted(names))}")
    parameters: dict[Tensor, nn.Parameter] = {}
    for name, current in wanted.items():
        saved = tensors[name]
        if saved.shape != current.shape:
            raise _Mismatch(f"'{name}' is {list(current.shape)}, not {list(saved.shape)}")
        if isinstance(current, nn.Parameter):
            saved = parameters.setdefault(saved, nn.Parameter(saved, current.requires_grad))
        path, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(path), attribute, saved)
