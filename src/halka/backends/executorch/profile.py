"""Each layer's time in ExecuTorch, from the runtime's own record of events."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from statistics import median
from typing import Any

from torch import Tensor

from halka.backends.executorch import library
from halka.backends.executorch.program import Program
from halka.backends.runner import OTHER, LayerRun, owner_of
from halka.errors import ExportError
from halka.graph import quietly
from halka.scratch import scratch_folder

_PRODUCT = re.compile("Fully Connected|Convolution|Deconvolution")


def profile_layers(
    path: Path, inputs: Mapping[str, Tensor], threads: int | None, layers: Collection[str], runs: int = 5
) -> dict[str, LayerRun]:
    """The median time of the products of each of `layers` in one call, and the rest as `OTHER`."""
    program, wanted = Program(path, threads, traced=True), set(layers)
    for _ in range(1 + runs):  # the first warms up
        program(inputs)
    times: dict[str, list[float]] = defaultdict(lambda: [0.0] * runs)
    for index, events in enumerate(_events(program)[-runs:]):
        times[OTHER][index] = sum(_ms(event) for event in events if event.name == "Method::execute")
        for names, products in zip(program.interface.layers, _products(events), strict=False):
            # Events have no names but their kinds, so they are told apart by their order.
            for name, ms in zip(names, products, strict=True) if len(names) == len(products) else ():
                times[owner_of(name, wanted)][index] += ms
                times[OTHER][index] -= ms
    given = program.interface.inputs.items()
    rows = next((inputs[name].shape[x.batch] for name, x in given if x.batch is not None), 0)
    widths = program.interface.one_token
    return {name: LayerRun(median(ms), rows * widths.get(name, 0)) for name, ms in times.items()}


def _events(program: Program) -> list[list[Any]]:
    """For each run, in the order in which they ended."""
    if not program.loaded.has_etdump():
        raise ExportError("This build of ExecuTorch records no events, so layers cannot be timed in it.")
    with scratch_folder() as folder, library.captured_log(), quietly():
        program.loaded.write_etdump_result_to_file(str(record := folder / "events"))
        read = library.module("devtools.etdump.serialize").deserialize_from_etdump_flatcc
        runs = read(record.read_bytes()).run_data
    return [[each.profile_event for each in run.events or () if each.profile_event] for run in runs]


def _products(events: list[Any]) -> Iterator[list[float]]:
    """For each call of the delegate, the times of its products."""
    found: list[float] = []
    for event in events:
        if event.name == "DELEGATE_CALL":
            yield found
            found = []
        elif _PRODUCT.match(event.delegate_debug_id_str or ""):
            found.append(_ms(event))


def _ms(event: Any) -> float:
    return (event.end_time - event.start_time) / 1e6
