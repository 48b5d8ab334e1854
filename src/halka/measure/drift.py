"""Following the original's layers through pruning, and how far their outputs have drifted."""

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from halka.calibration import Batch, run_checked, without_padding
from halka.graph import named_outputs
from halka.layers import CONVS, TRANSPOSED_CONVS, Edit, renamed, stores_of, weight_names

_MOST_ROWS, _MOST_CHANNELS, _FEWEST_ROWS = 256, 512, 4


@dataclass
class Origin:
    """Where a layer comes from: its name in the original, and which of its outputs are left."""

    name: str
    kept: Tensor | None = None


def weighted_layers(model: nn.Module) -> dict[str, nn.Module]:
    return {name: layer for name, layer in model.named_modules() if weight_names(layer) or stores_of(layer)}


def follow(original: nn.Module, edits: Sequence[Edit]) -> tuple[dict[str, Origin], list[str]]:
    """The origin of each layer that is left, by its present name; and the original names of what went."""
    layers = weighted_layers(original)
    origins = {name: Origin(name) for name, _ in original.named_modules()}
    removed = []
    for edit in edits:
        for name, origin in origins.items():
            axis = int(isinstance(layers.get(origin.name), (nn.Embedding, *TRANSPOSED_CONVS)))
            for dim, index in edit.get("tensors", {}).get(f"{name}.weight".lstrip("."), ()):
                if dim == axis:
                    positions = torch.tensor(edit["kept"][index]["positions"])
                    origin.kept = positions if origin.kept is None else origin.kept[positions]
        deleted = edit.get("deleted", {})
        gone = [
            *edit.get("bypassed", {}),
            *(f"{path}.{n}".lstrip(".") for path in deleted for n in deleted[path]),
        ]
        removed += [origins[path].name for path in gone if path in origins]
        origins = {new: origins[old] for old, new in renamed(origins, [edit]).items()}
    return {name: origin for name, origin in origins.items() if origin.name in layers}, removed


def measure_drift(
    original: nn.Module, small: nn.Module, origins: dict[str, Origin], samples: Sequence[Batch]
) -> dict[str, float]:
    """The share of the spread of each original layer's outputs that the new layer's do not explain.

    Each channel gets its best scale and shift first, since folding and equalization change those harmlessly.
    """
    before, places = _outputs(original, {origin.name: origin.kept for origin in origins.values()}, samples)
    after, new_places = _outputs(
        small, dict.fromkeys(origins.keys() & weighted_layers(small).keys()), samples
    )
    drifts = {}
    for name, ours in after.items():
        exact = before.get(origins[name].name)
        paired = places.get(origins[name].name) == new_places[name]  # which fewer tokens or pixels are not
        if exact is not None and paired and exact.shape == ours.shape and len(ours) >= _FEWEST_ROWS:
            drifts[name] = _unexplained(ours.double(), exact.double())
    return {name: drift for name, drift in drifts.items() if math.isfinite(drift)}


def _unexplained(ours: Tensor, exact: Tensor) -> float:
    """Both are [rows, channels]."""
    ours, exact, rows = ours - ours.mean(0), exact - exact.mean(0), len(ours)
    slope = (ours * exact).sum(0) / ours.square().sum(0).clamp(min=1e-300)
    share = (exact - slope * ours).square().sum() / exact.square().sum()
    return float((share * (rows - 1) / (rows - 2)).sqrt().clamp(max=1))  # the fit uses up a row


def _outputs(
    model: nn.Module, layers: dict[str, Tensor | None], samples: Sequence[Batch]
) -> tuple[dict[str, Tensor], dict[str, int]]:
    """[rows, channels] from each layer's first call in each batch, and how many rows they were taken from.

    Equal shapes get the same selection.
    """
    places: Counter[str] = Counter()
    found: dict[str, dict[int, Tensor]] = {name: {} for name in layers}

    def record(name: str, layer: nn.Module, args: Any, output: Any) -> None:
        y = next(iter(named_outputs(output).values()))
        if number in found[name] or not y.numel():
            return
        if issubclass(getattr(layer, "original_class", type(layer)), (*CONVS, *TRANSPOSED_CONVS)):
            y = y.movedim(-1 - len(layer.kernel_size), -1)  # type: ignore[arg-type]
        else:
            y = torch.atleast_2d(without_padding(y, mask))
        rows = _some(math.prod(y.shape[:-1]), _MOST_ROWS // len(samples))
        kept, places[name] = layers[name], places[name] + math.prod(y.shape[:-1])
        channels = torch.arange(y.shape[-1]) if kept is None else kept
        y = y[torch.unravel_index(rows, y.shape[:-1])][:, channels[_some(len(channels), _MOST_CHANNELS)]]
        found[name][number] = y.float().cpu()

    with ExitStack() as stack:
        for name in layers:
            stack.enter_context(model.get_submodule(name).register_forward_hook(partial(record, name)))
        for number, batch in enumerate(samples, 1):
            mask = batch.mask
            with torch.random.fork_rng(devices=[]):  # a model that samples draws the same each time
                run_checked(model, batch, number)
    return {name: torch.cat(list(parts.values())) for name, parts in found.items() if parts}, places


def _some(count: int, most: int) -> Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(0))[:most]
