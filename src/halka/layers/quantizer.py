"""The activation quantizer."""

from torch import Tensor, nn

from halka.kernels import fake_quantize
from halka.layers.store import GridHolder
from halka.numerics import Format, Grid, fit_grid


class ActivationQuantizer(GridHolder):
    """Rounds what passes through it: to `grid` (static), or to a grid fitted on each call (dynamic)."""

    def __init__(self, format: Format, grid: Grid | None = None) -> None:
        super().__init__(format, grid)
        self.mode = "dynamic" if grid is None else "static"

    def forward(self, x: Tensor) -> Tensor:
        if x.numel() == 0:
            return x
        if type(self) is ActivationQuantizer:
            rounded = fake_quantize(x, self.format, self.scale, self.zero_point)
            if rounded is not None:
                return rounded
        grid = self.grid if self.mode == "static" else fit_grid(x.detach(), self.format)
        return grid.fake_quantize(x)

    def extra_repr(self) -> str:
        return f"{self.mode} {self.format}"


def activation_quantizers(model: nn.Module) -> list[ActivationQuantizer]:
    return [module for module in model.modules() if isinstance(module, ActivationQuantizer)]
