"""Each layer's time in PyTorch, from hooks around its calls."""

import time
from collections import Counter, defaultdict
from collections.abc import Collection
from functools import partial
from statistics import median
from typing import Any

from torch import nn

from halka.backends.runner import OTHER, LayerRun
from halka.calibration import Batch
from halka.calibration.calling import timed_call
from halka.graph import named_outputs
from halka.layers import make_plain, working_copy

_WARM_UP, _RUNS = 2, 5


class _Stopwatch:
    """Time goes to the innermost layer that is running."""

    def __init__(self) -> None:
        self.runs: list[dict[str, float]] = []

    def start(self) -> None:
        self.runs.append(defaultdict(float))
        self.outputs, self._running, self._since = Counter[str](), [OTHER], time.perf_counter()

    def charge(self) -> None:
        now = time.perf_counter()
        self.runs[-1][self._running[-1]] += now - self._since
        self._since = now

    def enter(self, name: str, *_: object) -> None:
        self.charge()
        self._running.append(name)

    def leave(self, module: nn.Module, args: Any, output: Any) -> None:
        self.charge()
        self.outputs[self._running.pop()] += next((y.numel() for y in named_outputs(output).values()), 0)
        self._since = time.perf_counter()


def profile_layers(model: nn.Module, batch: Batch, layers: Collection[str]) -> dict[str, LayerRun]:
    model, watch = make_plain(working_copy(model)), _Stopwatch()
    for name, module in model.named_modules():
        if name in layers and (name or not any(layers)):  # the root would leave nothing outside the layers
            module.register_forward_pre_hook(partial(watch.enter, name))
            module.register_forward_hook(watch.leave)
    call = timed_call(model, batch)
    for _ in range(_WARM_UP + _RUNS):
        watch.start()
        call()
        watch.charge()
    return {
        name: LayerRun(1000 * median(run[name] for run in watch.runs[_WARM_UP:]), watch.outputs[name])
        for name in watch.runs[-1]
    }
