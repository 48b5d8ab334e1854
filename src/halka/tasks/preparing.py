"""From what a user passes as data to batches for calibration and, apart from them, for evaluation."""

import copy
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from itertools import compress, islice
from typing import Any

import numpy as np
from torch import Tensor, nn

from halka.calibration import Batch, CalibrationData, Forward, iter_batches, raw_batches, to_batch
from halka.data.calls import calls_in
from halka.data.options import ReadOptions
from halka.data.tables import Table
from halka.spec import Draw
from halka.tasks.dataset import Dataset
from halka.tasks.tally import label_of
from halka.tasks.task import Task

# At most one sample, or one batch, in this many is held out.
_HOLD_ONE_IN = 5
_BATCHES_FOR_A_MEAN = 100


@dataclass
class EvalData:
    """`source` is the data as a user's metric receives it; `batches()` starts a pass over it."""

    source: Any
    batches: Callable[[], Iterable[Batch]]
    length: int | None
    side_data: Any = None
    held_out: bool = False
    places: Sequence[str] = ()  # of each sample in the user's files, if it is from one


@dataclass
class Data:
    calibration: CalibrationData | None = None
    evaluation: EvalData | None = None
    training: Any = None  # all that is not held out; an iterator goes on where calibration stopped
    whole: Dataset | None = None  # what they were drawn from, if they were
    cut_to: int | None = None  # the tokens that texts from a path were cut to, if the user said
    notes: list[str] = field(default_factory=list)
    seconds: float = 0  # that reading took


def is_path(data: Any) -> bool:
    return isinstance(data, str | os.PathLike)


def is_raw(data: Any) -> bool:
    """Whether the model's own preprocessing is to make its batches."""
    return is_path(data) or isinstance(data, Table)


def prepare_data(
    task: Task,
    data: Any,
    eval_data: Any,
    options: ReadOptions,
    *,
    eval_samples: int | None,
    for_metric: bool,
    forward: Forward | None,
    stack: ExitStack,
    training: bool = False,
    with_labels: bool = False,
    draw: Draw | None = None,
) -> Data:
    """Read `data`, holding part of it out if there is no `eval_data`. `stack` owns what is cached."""
    prepared, whole = Data(), bool(training or draw)
    if forward is None:
        data, eval_data = in_calls(task, data), eval_data if for_metric else in_calls(task, eval_data)
    prepared.cut_to = options.seq_len if is_raw(data) or is_raw(eval_data) else None
    hold = 0 if eval_data is not None else eval_samples or task.default_samples.held_out
    if draw and not options.samples:
        options = replace(options, samples=draw.calibration)
    wanted = options.samples or task.default_samples.calibration
    if is_raw(data):  # first, since its columns and classes say what the evaluation data's mean
        labelled = bool(hold) or with_labels
        dataset = task.read(
            data, replace(options, samples=None if whole else wanted + hold, labelled=labelled)
        )
    if is_raw(eval_data):
        tests = read_evaluation(task, eval_data, replace(options, samples=eval_samples))
        prepared.evaluation = _from_dataset(task, tests)
        prepared.notes += [f"Evaluation data: {note}" for note in tests.notes]
    elif eval_data is not None:
        prepared.evaluation = _from_iterable(task, eval_data, eval_samples, for_metric, forward, stack)
    if data is None:
        return prepared

    if is_raw(data):
        prepared.notes += [f"Data: {note}" for note in dataset.notes]
        if hold and len(dataset.items) > 1:
            spare = max(0 if whole else dataset.samples - wanted, dataset.samples // _HOLD_ONE_IN, 1)
            dataset, held = dataset.split(min(hold, spare), options.seed)
            prepared.evaluation = replace(_from_dataset(task, held), held_out=True)
        prepared.training = dataset
        if draw:
            prepared.whole = dataset
            prepared.training, dataset = (dataset.drawn(n, options.seed) for n in (draw.training, wanted))
        elif training and dataset.samples > wanted + 1:
            dataset = dataset.split(wanted, options.seed)[1]
        prepared.training = task.taught(prepared.training)
        prepared.calibration = stack.enter_context(
            CalibrationData(task.model, task.taught(dataset.excerpts()), samples=math.inf)
        )
    elif not hold:
        prepared.training = data
        prepared.calibration = stack.enter_context(
            CalibrationData(task.model, data, forward, options.samples)
        )
    else:
        splitter = _Splitter(task.model, data, hold, forward)
        prepared.training = splitter.rest()
        prepared.calibration = stack.enter_context(
            CalibrationData(task.model, prepared.training, forward, options.samples)
        )
        if held_batches := splitter.held_out():
            evaluation = _from_iterable(task, held_batches, None, for_metric, forward, stack)
            prepared.evaluation = replace(evaluation, held_out=True)
    return prepared


def in_calls(task: Task, data: Any) -> Any:
    """For an ONNX file: a whole data set, or batches of another size than it takes, as calls that it does."""
    ports, whole = task.ports, isinstance(data, Mapping | np.ndarray | Tensor)
    if not ports or data is None or is_raw(data) or not (whole or task.fixed_rows):
        return data

    def batches() -> Iterator[Batch]:
        for batch in iter_batches(task.model, [data] if whole else data):
            calls, label = calls_in(batch.inputs, ports, by_row=whole), label_of(batch)
            labels = label.chunk(len(calls)) if label is not None and len(label) % len(calls) == 0 else None
            yield from (Batch(calls[at], labels[at] if labels else None) for at in range(len(calls)))

    return batches()


def usual_length(task: Task, data: Data) -> int | None:
    """The mean number of tokens in a sample of a text file."""
    if data.whole is None or task.modality != "text":
        return None
    masks = [batch.mask for batch in islice(iter_batches(task.model, data.whole), _BATCHES_FOR_A_MEAN)]
    rows = [mask.sum(1) for mask in masks if mask is not None]
    if not rows:
        return next(iter(next(iter(data.whole)).values())).shape[1]
    return max(2, round(sum(int(each.sum()) for each in rows) / sum(map(len, rows))))


def read_evaluation(task: Task, path: Any, options: ReadOptions) -> Dataset:
    samples = options.samples or task.default_samples.evaluation
    return task.read(path, replace(options, samples=samples, labelled=True, evaluating=True))


def _from_dataset(task: Task, dataset: Dataset) -> EvalData:
    return EvalData(
        dataset,
        lambda: iter_batches(task.model, dataset),
        len(dataset),
        dataset.side_data,
        places=dataset.places_in_order,
    )


def _from_iterable(
    task: Task, data: Any, samples: int | None, for_metric: bool, forward: Forward | None, stack: ExitStack
) -> EvalData:
    if for_metric and isinstance(data, Iterator):  # the metric reads it once for each model
        data = list(data)
    if for_metric or (samples is None and (length := _length(data))):
        return EvalData(data, lambda: iter_batches(task.model, data, forward), None if for_metric else length)
    batches = CalibrationData(task.model, data, forward, samples or task.default_samples.evaluation)
    stack.enter_context(batches)
    return EvalData(data, lambda: batches, len(batches))


def _length(data: Any) -> int | None:
    """The number of batches, if `data` can tell it and can be read again."""
    try:
        return None if isinstance(data, Iterator) else len(raw_batches(data))  # type: ignore[arg-type]
    except TypeError:
        return None


class _Splitter:
    """Splits a stream in one pass. Batches are held out as the user gave them, up to `wanted` samples."""

    def __init__(self, model: nn.Module, data: Any, wanted: int, forward: Forward | None) -> None:
        self._wanted = wanted
        self._held: list[Any] = []
        self._stream = _with_originals(model, data, forward)
        head = [(copy.deepcopy(raw), batch.map(Tensor.clone)) for raw, batch in islice(self._stream, 2)]
        if len(head) == 1 and (size := head[0][1].size) > 1:
            held = np.arange(size) % _HOLD_ONE_IN == 1
            parts = (_select_rows(head[0][0], rows) for rows in (~held, held))
            head = [(raw, to_batch(model, raw, forward)) for raw in parts]
        self._first = [batch for _, batch in head[:1]]
        for pair in head[1:]:
            self._hold(*pair)

    def rest(self) -> Iterator[Batch]:
        yield from self._first
        for index, (raw, batch) in enumerate(self._stream, start=1):
            if index % _HOLD_ONE_IN == 0 and self._wanted > 0:
                self._hold(raw, batch)
            else:
                yield batch

    def held_out(self) -> list[Any]:
        """What `rest` passed over, filled up from what it did not reach."""
        while self._wanted > 0 and (pair := next(self._stream, None)):
            self._hold(*pair)
        return self._held

    def _hold(self, raw: Any, batch: Batch) -> None:
        self._held.append(copy.deepcopy(raw))
        self._wanted -= batch.size


def _with_originals(model: nn.Module, data: Any, forward: Forward | None) -> Iterator[tuple[Any, Batch]]:
    """Each batch as it was given, and as it was understood."""
    latest = None

    def tapped() -> Iterator[Any]:
        nonlocal latest
        for raw in raw_batches(data):
            latest = raw
            yield raw

    for batch in iter_batches(model, tapped(), forward):
        yield latest, batch


def _select_rows(raw: Any, rows: np.ndarray) -> Any:
    """The rows of a batch where the mask `rows` is true."""
    if isinstance(raw, Tensor | np.ndarray):
        return raw[rows] if raw.ndim and len(raw) == len(rows) else raw
    if isinstance(raw, Mapping):
        return {name: _select_rows(value, rows) for name, value in raw.items()}
    if isinstance(raw, list | tuple):
        if len(raw) == len(rows) and all(isinstance(item, int | float | str) for item in raw):
            return list(compress(raw, rows))
        items = [_select_rows(item, rows) for item in raw]
        return type(raw)(*items) if hasattr(raw, "_fields") else type(raw)(items)
    return raw
