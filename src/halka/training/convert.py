"""Making a compressed model trainable, and freezing it again."""

from collections.abc import Collection, Sequence
from typing import Any

from torch import Tensor, nn

from halka.errors import ModelError
from halka.graph import matching
from halka.graph.integer import whole_placement
from halka.layers import (
    ActivationQuantizer,
    BlockStore,
    CompressedConv,
    check_finite,
    detach_from,
    manifest_of,
    stores_of,
    uncompiled,
    working_copy,
)
from halka.layers.surgery import check_unscripted
from halka.training.modules import TRAINABLE, TrainableConv, TrainableQuantizer, TrainableStore

_FLAGS = "_halka_requires_grad"


def frozen(model: nn.Module) -> nn.Module:
    """The model as halka's steps take it: itself, or a copy that is frozen and has no compiled parts."""
    modules = list((model := uncompiled(model)).modules())
    check_unscripted(model)
    if any(isinstance(module, TRAINABLE) for module in modules):
        return freeze_model(model)
    return working_copy(model) if any(uncompiled(module) is not module for module in modules) else model


def freeze_model(model: nn.Module) -> nn.Module:
    """A copy in eval mode that stores the codes which `model` computes with."""
    work = working_copy(model)
    check_finite(work)
    for module in list(work.modules()):
        if isinstance(module, TRAINABLE):
            module.freeze()
    for key in [key for key, hook in work._state_dict_hooks.items() if isinstance(hook, _Untie)]:
        del work._state_dict_hooks[key]
    flags = vars(work).pop(_FLAGS, {})
    for name, parameter in work.named_parameters():
        parameter.requires_grad_(flags.get(name, parameter.requires_grad))
    detach_from(work, model)
    return work


def layers_in(model: nn.Module, layers: Sequence[str] | None, skip: Sequence[str]) -> set[str]:
    """The selected ones of the modules that have parameters or stores."""
    names = [n for n, m in model.named_modules() if stores_of(m) or list(m.parameters(recurse=False))]
    selected = set(names) if layers is None else matching(layers, names, [model], "layers")
    return selected - matching(skip, names, [model], "skip")


def thaw(model: nn.Module, selected: Collection[str]) -> None:
    """Make these layers trainable in place, and nothing that another layer uses too."""
    modules, zeros = dict(model.named_modules()), manifest_of(model).with_zeros
    if any(isinstance(module, BlockStore) for module in modules.values()):
        raise ModelError("Weights in GGUF's types cannot be trained. Train first, and quantize afterwards.")
    vars(model)[_FLAGS] = {name: parameter.requires_grad for name, parameter in model.named_parameters()}
    if not any(vars(model)[_FLAGS].values()):  # it was loaded for inference, which says nothing of any layer
        model.requires_grad_()
    fixed = _pinned_quantizers(model)
    for name in layers_in(model, None, []) - set(selected):
        fixed |= {*stores_of(modules[name]).values(), *modules[name].children()}
        for parameter in modules[name].parameters(recurse=False):
            parameter.requires_grad_(False)
    for name, module in modules.items():
        for store in stores_of(module).values():
            if store not in fixed and not isinstance(store, TrainableStore):
                TrainableStore.thaw(store, pruned=name in zeros)
        if isinstance(module, CompressedConv) and name in selected:
            TrainableConv.thaw(module)
        elif isinstance(module, ActivationQuantizer) and module.mode == "static" and module not in fixed:
            TrainableQuantizer.thaw(module)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise ModelError("Nothing to train: no selected layer has a weight that may change.")


def _pinned_quantizers(model: nn.Module) -> set[nn.Module]:
    """Of an all-integer model: those of its inputs and outputs, and those whose grid a kernel prescribes."""
    placement = whole_placement(model)
    return (
        {model.get_submodule("edge_quantizers").get_submodule(x) for x in placement.ranges}
        if placement
        else set()
    )


def trainable_copy(model: nn.Module, layers: Sequence[str] | None, skip: Sequence[str]) -> nn.Module:
    work = freeze_model(model)
    thaw(work, layers_in(work, layers, skip))
    work.register_state_dict_post_hook(_Untie())
    work.train()
    return work


class _Untie:
    """Layers share stores, quantizers and gains, and Hugging Face refuses to save unknown ties."""

    def __call__(self, model: nn.Module, state: dict[str, Any], *_: Any) -> None:
        seen = set()
        for name, value in state.items():
            if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
                if value.data_ptr() in seen:
                    state[name] = value.clone()
                seen.add(value.data_ptr())
