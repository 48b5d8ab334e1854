"""Packed weights for any other layer: recurrent ones, transposed convolutions, and users' subclasses.

The layer keeps its class and its `forward`, and reading a weight decodes it.
"""

from functools import cache
from typing import Any

from torch import Tensor, nn

from halka.layers.store import WeightStore
from halka.layers.surgery import recast


class StoredWeights(nn.Module):
    """Mixed into a layer's class. `stores` stands in for the parameters of the same names."""

    stores: nn.ModuleDict
    original_class: type[nn.Module]

    def __getattr__(self, name: str) -> Any:
        stores = vars(self).get("_modules", {}).get("stores", ())
        return stores[name]() if name in stores else super().__getattr__(name)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank, (self.original_class,), vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


class _StoredRecurrent(StoredWeights):
    """PyTorch's recurrent layers read a cached list of their weights, and this one is never cached."""

    _flat_weights_names: list[str]
    input_size: int

    @property
    def _flat_weights(self) -> list[Tensor]:
        return [getattr(self, name) for name in self._flat_weights_names]

    def check_input(self, input: Tensor, batch_sizes: Tensor | None) -> None:
        """PyTorch's check decodes every weight to read one's dtype, so it gets only what it may refuse."""
        store: Any = next(iter(self.stores.values()))
        expected = store.like.dtype, 3 if batch_sizes is None else 2, self.input_size
        if (input.dtype, input.ndim, input.shape[-1]) != expected:
            super().check_input(input, batch_sizes)  # type: ignore[misc]

    def _init_flat_weights(self) -> None:
        pass

    _update_flat_weights = flatten_parameters = _init_flat_weights


@cache
def _stored_class(kind: type[nn.Module]) -> type[StoredWeights]:
    mixin = _StoredRecurrent if issubclass(kind, nn.RNNBase) else StoredWeights
    return type(f"Compressed{kind.__name__}", (mixin, kind), {"original_class": kind})


def _blank(kind: type[nn.Module]) -> StoredWeights:
    return object.__new__(_stored_class(kind))  # type: ignore[arg-type]


def with_stored_weights(layer: nn.Module, stores: dict[str, WeightStore]) -> StoredWeights:
    """A copy of `layer` that reads the named weights from `stores`."""
    module = recast(layer, _stored_class(type(layer)))  # type: ignore[arg-type]
    for cached in ("_flat_weights", "_flat_weight_refs"):
        vars(module).pop(cached, None)
    for name in stores:
        del module._parameters[name]
    module.stores = nn.ModuleDict(stores)
    return module
