"""Copying a model cheaply, and replacing its modules."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.jit import ScriptModule

from halka.errors import ModelError, brief
from halka.layers.functions import rebind_attributes, rebind_functions, shared_hooks, uncompiled
from halka.layers.store import WeightStore

_HOOK_TABLES = (
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
)


def working_copy(model: nn.Module, temporary: bool = False) -> nn.Module:
    """A copy in eval mode whose parameters are new objects on the original's memory.

    It costs no memory, and may be restructured or moved, but its parameters must not be written to
    until `detach_from` has been called. A `temporary` copy shares the packed weights too.
    """
    if not isinstance(model, nn.Module):
        raise ModelError(f"Expected a torch.nn.Module, got {type(model).__name__}.")
    memo = shared_hooks(model := uncompiled(model))
    for module in model.modules():
        writes_in_forward = getattr(module, "max_norm", None) is not None
        for name, parameter in module.named_parameters(recurse=False):
            if isinstance(parameter, nn.UninitializedParameter) or parameter.is_meta:
                raise ModelError(
                    f"{type(module).__name__}.{name} has no values yet. Load or run the model first."
                )
            values = parameter.detach().clone() if writes_in_forward else parameter.detach()
            memo.setdefault(id(parameter), nn.Parameter(values, parameter.requires_grad))
        if temporary and isinstance(module, WeightStore):
            memo |= {id(x): x for x in module.buffers(recurse=False)}
        for value in (*vars(module).values(), *module._buffers.values()):
            if isinstance(value, Tensor) and not value.is_leaf:  # deepcopy refuses these
                memo[id(value)] = value.detach().clone()
    return _copy(model, memo)


def hollow_copy(model: nn.Module, replacements: Mapping[nn.Module, nn.Module]) -> nn.Module:
    """A copy in eval mode whose parameters are float32 on the meta device, with some modules replaced."""
    memo = shared_hooks(model := uncompiled(model)) | {id(old): new for old, new in replacements.items()}
    for parameter in model.parameters():
        memo[id(parameter)] = nn.Parameter(torch.empty(parameter.shape, dtype=torch.float32, device="meta"))
    return _copy(model, memo)


def _copy(model: nn.Module, memo: dict[int, Any]) -> nn.Module:
    try:
        twin = copy.deepcopy(model, memo)
    except Exception as error:
        raise ModelError(f"The model cannot be copied with copy.deepcopy: {brief(error)}") from error
    for module in twin.modules():
        for name, child in list(module._modules.items()):
            if uncompiled(child) is not child:
                module._modules[name] = uncompiled(child)
    rebind_functions(twin, memo)
    twin.eval()  # an override of train() may return nothing
    return twin


def recast(module: nn.Module, kind: type[nn.Module]) -> Any:
    """A module of another class with the same contents, whose tables of them are its own."""
    other = object.__new__(kind)
    vars(other).update({k: copy.copy(v) if isinstance(v, dict | set) else v for k, v in vars(module).items()})
    return other


def check_unscripted(model: nn.Module) -> None:
    """Refuse a model whose weights all lie in TorchScript modules."""
    scripted = {
        x for module in model.modules() if isinstance(module, ScriptModule) for x in module.parameters()
    }
    if isinstance(model, ScriptModule) or (scripted and scripted >= set(model.parameters())):
        raise ModelError(
            "This is a TorchScript module, whose layers cannot be replaced. halka needs the unscripted "
            "model: the nn.Module that torch.jit.script or torch.jit.trace was given."
        )


def check_finite(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if not parameter.isfinite().all():
            raise ModelError(f"{name} holds NaN or inf. Repair the model first.")


def detach_from(model: nn.Module, original: nn.Module) -> None:
    """Give `model` its own memory for each parameter that it still shares with `original`."""
    shared = {parameter.untyped_storage().data_ptr() for parameter in original.parameters()}
    for parameter in model.parameters():
        if parameter.untyped_storage().data_ptr() in shared:
            parameter.data = parameter.data.clone()


def replace_modules(root: nn.Module, replacements: Mapping[nn.Module, nn.Module]) -> nn.Module:
    """Replace modules wherever they are registered or referred to. Returns the root, or what replaces it."""
    parents = list(root.modules())
    for parent in parents:
        for name, child in parent._modules.items():
            if child is not None and child in replacements:
                parent._modules[name] = replacements[child]
    kept = [parent for parent in parents if parent not in replacements]
    rebind_attributes(kept, {id(old): new for old, new in replacements.items()})
    return replacements.get(root, root)


def is_frozen(module: nn.Module) -> bool:
    """Whether none of its parameters is to train. Those that are made in their place must not either."""
    return not any(parameter.requires_grad for parameter in module.parameters())


def carry_hooks(source: nn.Module, target: nn.Module) -> None:
    """Give `target` the forward hooks of `source`."""
    for table in _HOOK_TABLES:
        setattr(target, table, copy.copy(getattr(source, table)))
