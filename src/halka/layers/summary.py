"""What each layer of a model holds, float or compressed."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType

import torch
from torch import Tensor, nn

from halka.layers.compressed import CompressedLayer
from halka.layers.kinds import weight_names
from halka.layers.store import WeightStore
from halka.layers.stored import StoredWeights

_FLOAT_NAMES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16", torch.float64: "fp64"}


@dataclass(frozen=True)
class LayerSummary:
    name: str
    kind: str
    parameters: int
    bytes: int
    weights: str
    activations: str
    sparsity: float = 0.0  # the share of its weights that are pruned or, in a float layer, zero
    flops: int | None = None  # for one sample


def stores_of(module: nn.Module) -> dict[str, WeightStore]:
    """A compressed layer's packed weights by name; nothing for any other module."""
    if isinstance(module, CompressedLayer):
        return {"weight": module.store}
    stores = module.stores.items() if isinstance(module, StoredWeights) else ()
    return {name: store for name, store in stores if isinstance(store, WeightStore)}


def summarize(model: nn.Module, flops: Mapping[str, int] = MappingProxyType({})) -> list[LayerSummary]:
    """Each module that has weights of its own. What is tied counts for its first user alone."""
    seen: set[int] = set()

    def first_use(item: object) -> bool:
        return id(item) not in seen and not seen.add(id(item))  # type: ignore[func-returns-value]

    rows = []
    for name, module in model.named_modules():
        stores, parameters = list(stores_of(module).values()), list(module.parameters(recurse=False))
        if not stores and not parameters:
            continue
        new_stores = list(filter(first_use, stores))
        new_parameters = list(filter(first_use, parameters))
        tensors: list[Tensor] = [*new_parameters, *filter(first_use, module.buffers(recurse=False))]
        quantizer = module.input_quantizer if isinstance(module, CompressedLayer) else None
        rows.append(
            LayerSummary(
                name=name,
                kind=getattr(module, "original_class", type(module)).__name__,
                parameters=sum(math.prod(item.shape) for item in [*new_stores, *new_parameters]),  # type: ignore[arg-type]
                bytes=sum(tensor.nbytes for tensor in tensors) + sum(s.nbytes for s in new_stores),
                weights=stores[0].extra_repr() if stores else _dtype_name(parameters[0]),
                activations=f"{quantizer.mode} {quantizer.format.name}" if quantizer else "float",
                sparsity=_sparsity(module),
                flops=flops.get(name),
            )
        )
    return rows


def _sparsity(module: nn.Module) -> float:
    stores = stores_of(module).values()
    if stores and all(store.mask is None for store in stores):
        return 0.0
    weights = [store.matrix.kept() for store in stores]
    weights += [module.get_parameter(name) for name in weight_names(module)]
    return (
        1 - sum(int(x.count_nonzero()) for x in weights) / sum(x.numel() for x in weights) if weights else 0.0
    )


def _dtype_name(tensor: Tensor) -> str:
    return _FLOAT_NAMES.get(tensor.dtype, str(tensor.dtype).removeprefix("torch."))
