"""Adam with a learning rate for each tensor, so that one default suits any model and format."""

from typing import Any

import torch
from torch import Tensor, nn

from halka import processes
from halka.layers import stores_of
from halka.training.modules import LearnedGrid, TrainableStore

# A step of Adam moves every weight by about the rate. These shares keep its effect on a layer's output alike.
_OF_WEIGHTS, _OF_GRID_STEP, _OF_VECTORS = 0.035, 0.02, 2e-4
_FOR_GRIDS, _FOR_COARSE_BIAS = 1e-3, 2.5e-3


class Optimizer:
    """Keeps float32 copies of parameters in half precision, whose steps would be rounded away."""

    def __init__(self, model: nn.Module, lr: float | None, boldness: float) -> None:
        """`boldness` scales the default rates."""
        groups: list[dict[str, Any]] = []
        self._pairs: dict[str, tuple[Tensor, Tensor]] = {}
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                owner = model.get_submodule(name.rpartition(".")[0])
                is_grid = isinstance(owner, LearnedGrid) and not name.endswith("master")
                rate = boldness * _FOR_GRIDS if is_grid else lr or boldness * _rate(parameter, owner)
                exact = parameter if parameter.element_size() >= 4 else parameter.detach().float()
                self._pairs[name] = parameter, exact
                groups.append({"params": [exact], "peak": rate})
        fused = all(x.device.type in ("cpu", "cuda") and x.is_contiguous() for _, x in self._pairs.values())
        self._adam = torch.optim.Adam(groups, betas=(0.9, 0.99), eps=1e-10, fused=fused)

    def step(self, share: float) -> None:
        """Follow the gradients, summed over the processes, at this share of the peak rates."""
        for parameter, exact in self._pairs.values():
            if parameter.grad is None and processes.count() > 1:
                parameter.grad = torch.zeros_like(parameter)
            if exact is not parameter:
                exact.grad = None if parameter.grad is None else parameter.grad.float()
        processes.sum_([exact.grad for _, exact in self._pairs.values() if exact.grad is not None])
        for group in self._adam.param_groups:
            group["lr"] = share * group["peak"]
        self._adam.step()
        for parameter, exact in self._pairs.values():
            parameter.grad = None
            if exact is not parameter:
                parameter.data.copy_(exact)

    def follow_model(self) -> None:
        """Go on from the parameters as they are now, after something else has written to them."""
        for parameter, exact in self._pairs.values():
            if exact is not parameter:
                exact.copy_(parameter.detach())

    def state(self) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for name, (parameter, exact) in self._pairs.items():
            tensors |= {f"{key}/{name}": value for key, value in self._adam.state.get(exact, {}).items()}
            if exact is not parameter:
                tensors[f"exact/{name}"] = exact
        return tensors

    def restore(self, tensors: dict[str, Tensor]) -> None:
        saved = self._adam.state_dict()
        for index, (name, (parameter, exact)) in enumerate(self._pairs.items()):
            if f"step/{name}" in tensors:
                saved["state"][index] = {k: tensors[f"{k}/{name}"] for k in ("step", "exp_avg", "exp_avg_sq")}
            if exact is not parameter:
                exact.copy_(tensors[f"exact/{name}"])
        self._adam.load_state_dict(saved)


def _rate(parameter: Tensor, owner: nn.Module) -> float:
    size = _typical(parameter)
    if parameter.squeeze().ndim < 2 or not size:
        # A change of code shifts the layer's mean output, and its bias must keep up.
        coarseness = max(map(_coarseness, stores_of(owner).values()), default=0.0)
        return max(_OF_VECTORS, _FOR_COARSE_BIAS * coarseness) * max(1.0, size)
    share = _OF_WEIGHTS * (len(parameter) / int(parameter.count_nonzero())) ** 0.5
    # On a coarse grid, a master must be able to reach the next code.
    return size * max(share, _OF_GRID_STEP * _coarseness(owner))


def _typical(parameter: Tensor) -> float:
    """The root mean square of the values that are not zero."""
    values = parameter.detach().float()
    return float(values.square().sum() / values.count_nonzero().clamp(min=1)) ** 0.5


def _coarseness(store: nn.Module) -> float:
    """A grid's step as a share of its typical weight, up to 2. Float weights have none."""
    if not isinstance(store, TrainableStore) or store.scale is None:
        return 0.0
    step = float(store.scale.float().median()) / (1 if store.format.kind == "int" else 2**store.format.bits)
    return min(2.0, step / max(_typical(store.master), 1e-30))
