"""What every kind of pruning wants to know about a model: its layers, their inputs, and their effect."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from halka.calibration import (
    Batch,
    CalibrationData,
    HessianAccumulator,
    Probe,
    Sensitivity,
    hessian_bytes,
    in_chunks,
    measure_sensitivity,
    observe,
    own_numbers,
    rows_wanted,
    sample_rows,
    sum_up,
)
from halka.calibration.sensitivity import LinearProbe
from halka.graph import StaticModel
from halka.layers import role_of, weight_matrix, weight_names

T = TypeVar("T")

REFIT_DAMPING = 0.05
NOT_REFITTABLE = "only a plain linear or convolution layer that runs once, with at most 16,384 inputs, can be"
_LARGEST_HESSIAN = 2**30  # bytes
# Work allowed for the gradients, and for all the trial cuts together. A large model gets fewer samples.
_GRADIENT_FLOPS, _PROBE_FLOPS = 2e12, 5e12
# Beyond so many layers, running all of them for a trial of each would take longer than all the other work.
_DEEP = 80
_PROBE_SHARE, _FEWEST_SAMPLES = 1 / 4, 8


class LayerStatistics:
    """`model` is plain and stays as it is. Most `batches` are to fit on, and a few to test trial cuts on."""

    def __init__(
        self,
        model: nn.Module,
        batches: CalibrationData,
        trials: int,
        generator: torch.Generator,
        thorough: bool = False,
    ) -> None:
        """If `thorough`, it takes gradients on all the batches, and compares `centred` answers."""
        self._thorough, self._seed = thorough, generator.initial_seed()
        self.model, self.batches, self.generator, self._trials = model, batches, generator, trials
        self.rows: dict[str, int] = {}  # input vectors, over all batches
        self.norm_after: dict[str, str] = {}  # the BatchNorm that reads a layer's output
        self._flops = 0.0
        # The batches' numbers in a random order, since a file may be sorted by class or by length.
        self._spread: list[int] = torch.randperm(len(batches), generator=generator).tolist()
        self.layers = self._refittable()

    def _refittable(self) -> dict[str, nn.Module]:
        """The linear and convolution layers that run, once each call and with a weight of their own."""
        named = {
            name: m for name, m in self.model.named_modules() if weight_names(m) and role_of(m) != "other"
        }
        users = Counter(layer.weight for layer in named.values())
        candidates = {
            name: layer
            for name, layer in named.items()
            if role_of(layer) != "embedding" and users[layer.weight] == 1
        }
        calls: Counter[str] = Counter()
        scale = self.batches.samples / self.batches[0].size

        def watch(name: str, x: Tensor, y: Tensor, real: Callable[[Tensor], Tensor]) -> None:
            weight = candidates[name].get_parameter("weight")
            calls[name] += 1
            self.rows[name] = round(real(y).numel() / len(weight) * scale)
            self._flops += 2 * y.numel() * weight[0].numel() * scale

        watchers = {layer: partial(watch, name) for name, layer in candidates.items()}
        observe(self.model, [self.batches[0]], watchers, "Finding the layers that run")
        if isinstance(self.model, StaticModel):
            self.norm_after = self.model.norms_after_layers()
        once = (name for name in calls if calls[name] == 1)
        return {
            name: candidates[name] for name in once if hessian_bytes(candidates[name]) <= _LARGEST_HESSIAN
        }

    def _samples_for(self, flops: float) -> float:
        return max(_FEWEST_SAMPLES, flops / max(self._flops, 1) * self.batches.samples)

    @cached_property
    def probe(self) -> Probe:
        """On batches that `gather` can hold out: a refit flatters the data that it was made on."""
        samples = min(
            self._samples_for(_PROBE_FLOPS / max(self._trials, 1)), _PROBE_SHARE * self.batches.samples
        )
        return Probe(self.model, (self.batches[index] for index in self._spread), samples, self._thorough)

    @cached_property
    def _linear_probe(self) -> LinearProbe | None:
        if len(self.layers) <= _DEEP:
            return None
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(self._seed)
            return LinearProbe(self.model, self.probe.batches, self.layers, self._thorough)

    @cached_property
    def sensitivity(self) -> dict[str, Sensitivity]:
        share = 1 if self._thorough else self._samples_for(_GRADIENT_FLOPS) / self.batches.samples
        numbers = self._spread[: max(1, round(share * len(self.batches)))]
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(self._seed)
            return measure_sensitivity(self.model, self.batches, numbers, self.layers, self._thorough)

    def importance(self, name: str) -> Tensor:
        """[outputs]: what an error in each of the layer's outputs costs, on one scale for all layers."""
        weight = self.layers[name].get_parameter("weight")
        found = self.sensitivity.get(name, Sensitivity()).outputs
        if not isinstance(found, Tensor) or not found.isfinite().all() or not found.any():
            return torch.ones(len(weight), device=weight.device)
        return found + 0.05 * found.mean()  # an output that happened not to matter still may

    def token_weights(self, name: str, number: int) -> Tensor | None:
        """How much each token of a batch counts. A classifier's last layers matter for one token alone."""
        tokens = self.sensitivity.get(name, Sensitivity()).tokens
        if len(tokens) < len(self.batches) or not tokens[number].mean() > 0:
            return None
        return 0.2 + (tokens[number] / tokens[number].mean()).clamp(max=20)

    def has_intercept(self, name: str) -> bool:
        return self.layers[name].bias is not None or name in self.norm_after

    def share(self, name: str) -> float:
        return rows_wanted(self.layers[name]) / max(self.rows[name], 1)

    def gather(self, names: Sequence[str], hold_out: bool) -> dict[str, HessianAccumulator]:
        """The statistics of these layers' inputs."""
        held = self._spread[: len(self.probe)] if hold_out and len(self.probe) < len(self.batches) else []
        numbers = own_numbers([n for n in range(len(self.batches)) if n not in held], self.generator)
        found = {name: HessianAccumulator() for name in names}
        current = 0

        def batches() -> Iterator[Batch]:
            nonlocal current
            for current in numbers:
                yield self.batches[current]

        def watch(name: str, x: Tensor, y: Tensor, real: Callable[[Tensor], Tensor]) -> None:
            layer = self.layers[name]
            rows, chosen = sample_rows(
                layer, real(x) if isinstance(layer, nn.Linear) else x, self.share(name), self.generator
            )
            weights = self.token_weights(name, current)
            found[name].update(rows, weights=None if weights is None else weights[chosen])

        self.sensitivity  # noqa: B018 (its own pass must not run inside this one)
        observe(
            self.model,
            batches(),
            {self.layers[n]: partial(watch, n) for n in names},
            "Gathering statistics",
            len(numbers),
        )
        sum_up(found.values(), next(self.model.parameters()).device)
        return {name: seen for name, seen in found.items() if seen.rows}

    def each(self, names: Iterable[str], hold_out: bool) -> Iterator[tuple[str, HessianAccumulator]]:
        """As `gather`, in as many passes as memory needs."""
        for chunk in in_chunks(names, self.hessian_bytes):
            found = self.gather(chunk, hold_out)
            for name in list(found):
                yield name, found.pop(name)

    def hessian_bytes(self, name: str) -> int:
        return hessian_bytes(self.layers[name])

    def error(self, matrices: Mapping[str, Tensor], seen: Mapping[str, HessianAccumulator]) -> float:
        """The squared error of the model's output if these layers had these weights, and biases to suit."""
        probe, linear = self.probe, self._linear_probe
        with _restoring([self.layers[name] for name in matrices]):
            for name, matrix in matrices.items():
                layer: Any = self.layers[name]
                if name in seen and self.has_intercept(name):
                    mean = seen[name].mean_x
                    shift = (
                        (weight_matrix(layer) - matrix).view(len(mean), -1, mean.shape[1]) @ mean
                    ).flatten()
                    layer.bias = nn.Parameter(
                        (shift if layer.bias is None else layer.bias + shift).to(layer.weight)
                    )
                layer.weight = nn.Parameter(matrix.reshape(layer.weight.shape).to(layer.weight))
            error = linear.error(matrices) if linear and linear.knows(matrices) else probe.error(self.model)
        return min(error, 1e3) ** 2


@contextmanager
def _restoring(layers: list[Any]) -> Iterator[None]:
    saved = [(layer, layer.weight, layer.bias) for layer in layers]
    try:
        yield
    finally:
        for layer, weight, bias in saved:
            layer.weight, layer.bias = weight, bias
