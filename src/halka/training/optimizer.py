"""Adam with a learning rate for each tensor, so that one default suits any model and format."""

from typing import Any

import torch
from torch import Tensor, nn

from halka import processes
from halka.training.modules import LearnedGrid, TrainableStore

# A step of Adam moves every weight by about the rate. These shares keep its effect on a layer's output alike.
_OF_WEIGHTS, _OF_GRID_STEP, _OF_VECTORS = 0.055, 0.02, 2e-4
_FOR_GRIDS = 1e-3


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
    values = parameter.detach().float()
    size = float(values.square().sum() / values.count_nonzero().clamp(min=1)) ** 0.5
    if values.squeeze().ndim < 2 or not size:
        return _OF_VECTORS * max(1.0, size)
    rate = _OF_WEIGHTS * size * (len(values) / int(values.count_nonzero())) ** 0.5
    if isinstance(owner, TrainableStore) and owner.scale is not None:
        # On a coarse grid, a master must be able to reach the next code.
        step = float(owner.scale.float().median()) / (
            1 if owner.format.kind == "int" else 2**owner.format.bits
        )
        return max(rate, _OF_GRID_STEP * min(step, 2 * size))
    return rate
