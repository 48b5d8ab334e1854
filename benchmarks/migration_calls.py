"""The calls of PyTorch's tutorials, each followed by the calls of halka's that replace it."""

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial

import torch
from pages.migration import BASELINE
from torch import nn
from torch.nn.utils import prune

import halka


@dataclass(frozen=True)
class Call:
    """`peer` is the PyTorch call that this one of halka's replaces. `make` leaves its model as it was."""

    text: str
    make: Callable[..., nn.Module]
    peer: str | None = None
    calibrates: bool = False  # `make` then takes batches too


def _quantize_dynamic(dtype: torch.dtype) -> Callable[[nn.Module], nn.Module]:
    return lambda model: torch.ao.quantization.quantize_dynamic(model, {nn.Linear}, dtype)


def _masked(glob: str, mask: Callable[[list[nn.Module]], None]) -> Callable[[nn.Module], nn.Module]:
    """`mask` gets the layers whose names match, and `prune.remove` follows."""

    def make(original: nn.Module) -> nn.Module:
        model = copy.deepcopy(original)
        layers = [layer for name, layer in model.named_modules() if fnmatchcase(name, glob)]
        mask(layers)
        for layer in layers:
            prune.remove(layer, "weight")
        return model

    return make


def _each(method: Callable, **options: float) -> Callable[[Iterable[nn.Module]], None]:
    def mask(layers: Iterable[nn.Module]) -> None:
        for layer in layers:
            method(layer, "weight", **options)

    return mask


def _together(layers: Iterable[nn.Module], amount: float) -> None:
    prune.global_unstructured([(layer, "weight") for layer in layers], prune.L1Unstructured, amount=amount)


_quantize, _prune = partial(halka.quantize, target="torch"), partial(halka.prune, target="torch")
_ENCODER, _HIDDEN, _CONVOLUTIONS = "*.layer.*lin*", "*.lin1", "layer*.conv?"

_BOTH = {
    BASELINE: Call("none", lambda model: model),
    "qint8": Call("`quantize_dynamic`, `qint8`", _quantize_dynamic(torch.qint8)),
    "halka-dynamic": Call(
        '`activations="dynamic"`, linear layers',
        partial(_quantize, layers=[nn.Linear], activations="dynamic"),
        "qint8",
    ),
}
CALLS = {
    "distilbert": {
        **_BOTH,
        "halka-whole": Call(
            '`activations="dynamic"`, all layers', partial(_quantize, activations="dynamic"), "qint8"
        ),
        "float16": Call("`quantize_dynamic`, `float16`", _quantize_dynamic(torch.float16)),
        "halka-fp16": Call(
            '`weights="fp16"`, linear layers',
            partial(_quantize, layers=[nn.Linear], weights="fp16"),
            "float16",
        ),
        "l1": Call(
            "`l1_unstructured`, 60% of the encoder",
            _masked(_ENCODER, _each(prune.l1_unstructured, amount=0.6)),
        ),
        "halka-l1": Call(
            '`structure="weights"`', partial(_prune, layers=_ENCODER, structure="weights", amount=0.6), "l1"
        ),
        "ln": Call(
            "`ln_structured`, 25% of the hidden neurons",
            _masked(_HIDDEN, _each(prune.ln_structured, amount=0.25, n=2, dim=0)),
        ),
        "halka-ln": Call(
            '`structure="neurons"`', partial(_prune, layers=_HIDDEN, structure="neurons", amount=0.25), "ln"
        ),
    },
    "resnet18": {
        **_BOTH,
        "halka-static": Call(
            '`activations="static"`, all layers, with data',
            partial(_quantize, activations="static"),
            "qint8",
            calibrates=True,
        ),
        "random": Call(
            "`random_unstructured`, 30% of `fc`", _masked("fc", _each(prune.random_unstructured, amount=0.3))
        ),
        "halka-random": Call(
            '`method="random"`',
            partial(_prune, layers="fc", structure="weights", amount=0.3, method="random"),
            "random",
        ),
        "global": Call(
            "`global_unstructured`, 30% of the blocks' convolutions",
            _masked(_CONVOLUTIONS, partial(_together, amount=0.3)),
        ),
        "halka-global": Call(
            '`spread="global"`',
            partial(_prune, layers=_CONVOLUTIONS, structure="weights", amount=0.3, spread="global"),
            "global",
        ),
    },
}
