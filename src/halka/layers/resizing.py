"""A model that shrinks its input images before it reads them."""

import inspect
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F


class ResizingForward:
    """Stands in for a model's `forward`. Each side of `argument` shrinks by the factor `size` ÷ `of`.

    It is bilinear: in ONNX Runtime and in OpenVINO, a bicubic resize takes longer than a small network.
    With `crop`, the middle is cut out instead, which takes no time.
    """

    def __init__(
        self, inner: Callable[..., Any], argument: str, size: int, of: int, crop: bool = False
    ) -> None:
        self.inner, self.argument, self.size, self.of, self.crop = inner, argument, size, of, crop

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.inner)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given = self.__signature__.bind(*args, **kwargs)
        x = given.arguments[self.argument]
        sides = [(side * self.size + self.of - 1) // self.of for side in x.shape[2:]]
        if self.crop:
            for dim, side in enumerate(sides, 2):
                x = x.narrow(dim, (x.shape[dim] - side) // 2, side)
        given.arguments[self.argument] = x if self.crop else F.interpolate(x, sides, mode="bilinear")
        return self.inner(*given.args, **given.kwargs)
