"""Rewriting layers that hide their matrices into plain `nn.Linear` and `nn.Conv` modules."""

from collections.abc import Collection
from typing import Any

from torch import nn
from torch.nn.utils import parametrize, prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from halka.layers.attention import MultiheadAttention, as_parameter, linear_from
from halka.layers.experts import Experts, is_stacked
from halka.layers.kinds import CONVS, TRANSPOSED_CONVS
from halka.layers.surgery import carry_hooks, is_frozen, recast, replace_modules

_WEIGHTED = (nn.Linear, nn.Embedding, *CONVS, *TRANSPOSED_CONVS)


def make_plain(model: nn.Module, paths: Collection[str] | None = None) -> nn.Module:
    """Rewrite a working copy's attention, experts, `Conv1D` and reparametrized layers. Returns the root.

    With `paths`, only the modules at those paths are rewritten.
    """
    if "captured_graph" in vars(model):  # it reads the layers that it does not call by their own names
        return model
    replacements = {}
    for name, module in model.named_modules():
        if paths is not None and name not in paths:
            continue
        if (plain := _plain(module)) is not None:
            replacements[module] = plain.requires_grad_(False) if is_frozen(module) else plain
        # These fused paths read the weights in float instead of calling the layers.
        elif isinstance(module, nn.TransformerEncoderLayer):
            module.activation_relu_or_gelu = 0
        elif isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False
    return replace_modules(model, replacements)


def hiding(model: nn.Module, layers: Collection[str]) -> list[str]:
    """The paths that `make_plain` must rewrite for `layers` to be plain and really called."""
    return [
        path
        for path, module in model.named_modules()
        if (
            isinstance(module, nn.TransformerEncoderLayer | nn.TransformerEncoder)
            or _plain(module) is not None
        )
        and any(not path or f"{name}.".startswith(f"{path}.") for name in layers)
    ]


def _plain(module: nn.Module) -> nn.Module | None:
    if isinstance(module, nn.MultiheadAttention):
        return MultiheadAttention(module) if type(module).forward is nn.MultiheadAttention.forward else None
    if is_stacked(module):
        return Experts(module)
    if type(module).__name__ == "Conv1D" and hasattr(module, "nf"):
        layer = linear_from(module.get_parameter("weight").T, module.get_parameter("bias"))
        carry_hooks(module, layer)
        return layer
    return _baked(module) if isinstance(module, _WEIGHTED) else None


def _baked(module: nn.Module) -> nn.Module | None:
    """The layer with weights that are recomputed on each call (norms, masks) as parameters."""
    hooks = {
        key: hook
        for key, hook in module._forward_pre_hooks.items()
        if isinstance(hook, prune.BasePruningMethod | WeightNorm | SpectralNorm)
    }
    if not hooks and not parametrize.is_parametrized(module):
        return None
    # A new object, because removing a parametrization edits a class that the original shares.
    baked: nn.Module = recast(module, parametrize.type_before_parametrizations(module))
    computed: Any = baked._modules.pop("parametrizations", None)
    for name in computed or ():
        baked.register_parameter(name, as_parameter(getattr(module, name)))
    for key, hook in hooks.items():
        if isinstance(hook, prune.BasePruningMethod):  # its `remove` writes to the unmasked weight
            name = f"{hook._tensor_name}_orig"
            baked._parameters[name] = nn.Parameter(baked.get_parameter(name).detach().clone())
        hook.remove(baked)
        del baked._forward_pre_hooks[key]
    baked._state_dict_hooks.clear()
    baked._load_state_dict_pre_hooks.clear()
    return baked
