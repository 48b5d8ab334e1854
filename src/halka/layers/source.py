"""Where a model came from, if there is more to that than its module."""

from typing import Self

from torch import Tensor, nn

from halka.errors import ModelError

_ATTRIBUTE = "_halka_source"


class Source:
    """It goes with the model's copies."""

    def read(self, parameter: str) -> Tensor:
        """The values of a parameter that was left on the meta device, by its path."""
        raise ModelError(f"{parameter} has no values yet. Load or run the model first.")

    def __deepcopy__(self, memo: object) -> Self:
        return self


def source_of(model: nn.Module) -> Source:
    return vars(model).get(_ATTRIBUTE) or Source()


def attach_source(model: nn.Module, source: Source | None) -> None:
    vars(model)[_ATTRIBUTE] = source
