"""Users' batches, replayed from disk, and the statistics that are gathered from them."""

from halka.calibration.batches import Batch, Forward, iter_batches, raw_batches, to_batch
from halka.calibration.chunks import HESSIAN_BYTES, in_chunks
from halka.calibration.data import CalibrationData
from halka.calibration.observe import Watcher, count_flops, observe, run_checked, without_padding
from halka.calibration.probe import Probe
from halka.calibration.replay import Replay
from halka.calibration.sensitivity import Sensitivity, measure_sensitivity
from halka.calibration.shards import check_same_data, own_batches, own_numbers, sum_up
from halka.calibration.statistics import (
    ChannelStatistics,
    HessianAccumulator,
    Moments,
    rows_wanted,
    sample_rows,
)

__all__ = [
    "HESSIAN_BYTES",
    "Batch",
    "CalibrationData",
    "ChannelStatistics",
    "Forward",
    "HessianAccumulator",
    "Moments",
    "Probe",
    "Replay",
    "Sensitivity",
    "Watcher",
    "check_same_data",
    "count_flops",
    "in_chunks",
    "iter_batches",
    "measure_sensitivity",
    "observe",
    "own_batches",
    "own_numbers",
    "raw_batches",
    "rows_wanted",
    "run_checked",
    "sample_rows",
    "sum_up",
    "to_batch",
    "without_padding",
]
