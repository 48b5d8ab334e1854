"""Changes of a model's structure, as plain data. Pruning makes them, and loading replays them."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from halka.layers.factored import factored
from halka.layers.kinds import CONVS, TRANSPOSED_CONVS
from halka.layers.merging import merge_between
from halka.layers.resizing import ResizingForward
from halka.layers.surgery import replace_modules

Edit = dict[str, Any]  # docs/formats.md has the fields


class Bypassed(nn.Module):
    """Stands where a layer was removed. Gives back its input, or zeros, alone or at the head of a tuple."""

    def __init__(self, zeros: bool = False, outputs: int | None = None) -> None:
        super().__init__()
        self.zeros, self.outputs = zeros, outputs

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        x = next(value for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
        x = torch.zeros_like(x) if self.zeros else x.clone()  # what follows may write to it
        return x if self.outputs is None else (x, *[None] * (self.outputs - 1))


def apply_edit(model: nn.Module, edit: Edit) -> None:
    """Change a working copy. Tensors are replaced, never written to."""
    _cut(model, edit.get("tensors", {}), edit.get("kept", []))
    for path, options in edit.get("bypassed", {}).items():
        model.set_submodule(path, Bypassed(**options).eval(), strict=True)
    for path, positions in edit.get("deleted", {}).items():
        for position in sorted(positions, reverse=True):
            del model.get_submodule(path)[position]  # type: ignore[operator]
    for path, attributes in edit.get("attributes", {}).items():
        for name, value in attributes.items():
            owner, (holder, _, last) = model.get_submodule(path), name.rpartition(".")
            setattr(getattr(owner, holder) if holder else owner, last, value)
    if layers := {model.get_submodule(path): sizes for path, sizes in edit.get("factored", {}).items()}:
        replace_modules(model, {layer: factored(layer, **sizes) for layer, sizes in layers.items()})
    if "merged" in edit:
        merge_between(model, **edit["merged"])
    if "resized" in edit:
        model.forward = ResizingForward(model.forward, **edit["resized"])


def renamed(paths: Iterable[str], edits: Iterable[Edit]) -> dict[str, str]:
    """What these modules are called after the edits. Those that were removed are left out."""
    names = {path: path for path in paths}
    for edit in edits:
        bypassed = tuple(f"{path}." for path in edit.get("bypassed", ()))
        names = {old: path for old, path in names.items() if not f"{path}.".startswith(bypassed)}
        names = _renumbered(names, edit.get("deleted", {}))
    return names


def _renumbered(paths: Mapping[str, str], deleted: Mapping[str, list[int]]) -> dict[str, str]:
    """`paths`, with each value as it is after these positions have left their lists."""
    result = {}
    for old, path in paths.items():
        parts, new = path.split("."), []
        for depth, part in enumerate(parts):
            gone = deleted.get(".".join(parts[:depth]), []) if part.isdigit() else []
            if gone and int(part) in gone:
                break
            new.append(str(int(part) - sum(each < int(part) for each in gone)) if gone else part)
        else:
            result[old] = ".".join(new)
    return result


def _cut(model: nn.Module, tensors: dict[str, list[list[int]]], kept: list[dict[str, Any]]) -> None:
    replacements: dict[Tensor, Tensor] = {}
    for name, cuts in tensors.items():
        path, _, attribute = name.rpartition(".")
        old = getattr(model.get_submodule(path), attribute)
        new = old.detach()
        for dim, index in cuts:
            if new.shape[dim] != kept[index]["of"]:
                raise ValueError(f"'{name}' is {list(old.shape)}, not {kept[index]['of']} in dimension {dim}")
            new = new.index_select(dim, torch.tensor(kept[index]["positions"], device=new.device))
        replacements[old] = nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new
    for module in model.modules() if replacements else ():
        own = [(name, x) for name, x in _own_tensors(module) if x in replacements]
        for name, tensor in own:
            setattr(module, name, replacements[tensor])
        if own:
            _update_sizes(module, replacements[own[0][1]])


def _own_tensors(module: nn.Module) -> Iterable[tuple[str, Tensor]]:
    return [(name, x) for name, x in (*module._parameters.items(), *module._buffers.items()) if x is not None]


def _update_sizes(module: Any, changed: Tensor) -> None:
    """Make a standard layer's attributes agree with its tensors."""
    if isinstance(module, nn.Linear):
        module.out_features, module.in_features = module.weight.shape
    elif isinstance(module, (*CONVS, *TRANSPOSED_CONVS)):
        whole, part = module.weight.shape[:2]
        if module.groups == module.in_channels > 1:  # depthwise
            module.groups = whole if module.transposed else whole * module.groups // module.out_channels
        sizes = (whole, part * module.groups)
        module.in_channels, module.out_channels = sizes if module.transposed else sizes[::-1]
    elif isinstance(module, nn.Embedding):
        module.embedding_dim = module.weight.shape[1]
    elif isinstance(module, nn.LayerNorm | nn.RMSNorm):
        module.normalized_shape = tuple(changed.shape)
    elif isinstance(module, nn.modules.batchnorm._NormBase | nn.GroupNorm | nn.PReLU):
        for name in ("num_features", "num_channels", "num_parameters"):
            if hasattr(module, name):
                setattr(module, name, len(changed))
