"""The first pass over the data: which layers run, which share an input, and what that input is like."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from halka.calibration import Batch, ChannelStatistics, observe
from halka.errors import DataError
from halka.progress import track
from halka.quantization.equalize import smooth_linear
from halka.quantization.jobs import Job

Group = list[Job]  # layers that always get the same input, and treat it alike


def group_by_input(
    model: torch.nn.Module, batches: Iterable[Batch], jobs: list[Job], generator: torch.Generator
) -> list[Group]:
    """Count each job's rows and choose its gain. Returns the jobs that ran, grouped, in running order."""
    first_reader = WeakTensorKeyDictionary()
    leaders: dict[Job, list[Job]] = defaultdict(list)  # for each call: who first read its input
    statistics: dict[Job, ChannelStatistics] = defaultdict(lambda: ChannelStatistics(generator))

    def watch(job: Job, x: Tensor, y: Tensor, real: Callable[[Tensor], Tensor]) -> None:
        rows = real(x) if job.role == "linear" else x
        if not all(end.isfinite() for end in rows.aminmax()):
            raise DataError(f"NaN or inf reaches the layer '{job.name}'.")
        treatment = (0 if x.is_inference() else x._version, job.role, job.settings, job.weights)
        leader = job if job.tied else first_reader.setdefault(x, {}).setdefault(treatment, job)
        leaders[job].append(leader)
        outputs = len(job.layer.get_parameter("weight"))
        job.rows += rows.numel() // x.shape[-1] if job.role == "linear" else y.numel() // outputs
        if leader is job and job.role == "linear" and job.may_equalize:
            statistics[job].update(rows.reshape(-1, x.shape[-1]))

    watched = [job for job in jobs if job.role not in ("embedding", "other")]
    observe(
        model, batches, {job.layer: partial(watch, job) for job in watched}, "Finding the layers that run"
    )

    groups: dict[Job, Group] = defaultdict(list)
    for job, calls in leaders.items():
        groups[calls[0] if calls == leaders[calls[0]] == [calls[0]] * len(calls) else job].append(job)
    for leader in track([job for job in groups if job in statistics], "Equalizing"):
        smooth_linear(groups[leader], statistics.pop(leader))
    return list(groups.values())
