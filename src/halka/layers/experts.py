"""A mixture's experts, which transformers stacks in 3-D parameters, as `nn.Linear` modules."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from halka.layers.attention import linear_from
from halka.layers.surgery import carry_hooks, recast

ROLES = "gate_proj", "up_proj", "down_proj"
_STACKS = {"gate_up_proj", "down_proj"}


class Place(NamedTuple):
    """Of one expert's weight or bias in a stacked parameter."""

    stack: str
    at: tuple[int | slice, ...]
    transposed: bool

    def take(self, stack: Any) -> Tensor:
        """From a tensor, or from anything that is sliced like one."""
        return stack[self.at].T if self.transposed else stack[self.at]


def is_stacked(module: nn.Module) -> bool:
    """Whether it has transformers' interface for experts, and nothing beside their weights and biases."""
    if not hasattr(module, "is_transposed"):
        return False
    own = {name for name, _ in module.named_parameters()}
    return _STACKS <= own <= _STACKS | {f"{x}_bias" for x in _STACKS}


def places_in(stacked: Any) -> dict[str, Place]:
    """By the parameters' paths in `Experts`."""
    transposed, whole = stacked.is_transposed, slice(None)
    count, width = len(stacked.down_proj), stacked.down_proj.shape[1 if transposed else 2]
    halves = (slice(0, width), slice(width, None))
    if not getattr(stacked, "is_concatenated", True):
        halves = (slice(0, None, 2), slice(1, None, 2))
    places = {}
    for expert in range(count):
        for role, stack, rows in zip(
            ROLES, ("gate_up_proj",) * 2 + ("down_proj",), (*halves, whole), strict=True
        ):
            index = (expert, whole, rows) if transposed else (expert, rows)
            places[f"{expert}.{role}.weight"] = Place(stack, index, transposed)
            if f"{stack}_bias" in stacked._parameters:
                places[f"{expert}.{role}.bias"] = Place(f"{stack}_bias", (expert, rows), False)
    return places


def expert_places(model: nn.Module) -> dict[str, Place]:
    """As `places_in`, for all of a model's stacks and by their paths in it."""
    return {
        f"{path}.{name}": place._replace(stack=f"{path}.{place.stack}")
        for path, module in model.named_modules()
        if is_stacked(module)
        for name, place in places_in(module).items()
    }


class _Gating(nn.Module):
    """The gate's activation, times the up-projection; or whatever the stack does in its place."""

    def __init__(self, stacked: Any) -> None:
        super().__init__()
        self.is_usual = type(stacked)._apply_gate.__name__ == "_default_apply_gate"
        self.axis = -2 if getattr(stacked, "is_concatenated", True) else -1
        self.owner = recast(stacked, type(stacked))
        self.owner._parameters.clear()

    def forward(self, gate: Tensor, up: Tensor) -> Tensor:
        if self.is_usual:
            return self.owner.act_fn(gate) * up
        return self.owner._apply_gate(torch.stack([gate, up], self.axis).flatten(-2))


class Expert(nn.Module):
    gate_proj: nn.Linear
    up_proj: nn.Linear
    down_proj: nn.Linear
    gating: _Gating

    def neurons(self, x: Tensor) -> Tensor:
        return self.gating(self.gate_proj(x), self.up_proj(x))

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.neurons(x))


class Experts(nn.Module):
    """Called like the stack. It is no `nn.ModuleList`, whose items pruning would take for blocks."""

    every_token = False  # whether each expert answers all tokens, for a runtime whose shapes ignore the data

    def __init__(self, stacked: Any) -> None:
        super().__init__()
        parts = {
            name: place.take(getattr(stacked, place.stack)) for name, place in places_in(stacked).items()
        }
        gating = _Gating(stacked)
        for index in range(len(stacked.down_proj)):
            self.add_module(str(index), expert := Expert())
            for role in ROLES:
                weight, bias = (parts.get(f"{index}.{role}.{part}") for part in ("weight", "bias"))
                assert weight is not None
                expert.add_module(role, linear_from(weight, bias))
            expert.gating = gating
        self.train(stacked.training)
        carry_hooks(stacked, self)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """hidden_states: [tokens, features]. The others: [tokens, the experts that each is sent to]."""
        result = torch.zeros_like(hidden_states)
        for index, expert in enumerate(self.children()):
            if self.every_token:
                shares = (top_k_weights * (top_k_index == index)).sum(1, keepdim=True)
                result = result + expert(hidden_states) * shares
                continue
            tokens, weights = routed_to(index, top_k_index, top_k_weights)
            if torch.compiler.is_compiling() or len(tokens):
                result = result.index_add(
                    0, tokens, (expert(hidden_states[tokens]) * weights).to(result.dtype)
                )
        return result


def routed_to(expert: int, top_k_index: Tensor, top_k_weights: Tensor) -> tuple[Tensor, Tensor]:
    """The positions of an expert's tokens, and [those tokens, 1], what its answers are multiplied by."""
    chosen = top_k_index == expert
    tokens = chosen.any(1).nonzero()[:, 0]
    return tokens, (top_k_weights * chosen).sum(1, keepdim=True)[tokens]
