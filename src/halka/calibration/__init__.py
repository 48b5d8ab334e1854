"""Users' batches, the activation cache, sequential calibration, statistics and sensitivity."""

from halka.calibration.batches import Batch, Forward, iter_batches, raw_batches, to_batch
from halka.calibration.cache import ActivationCache, BatchCache
from halka.calibration.data import CalibrationData
from halka.calibration.observe import Watcher, count_flops, observe, run_checked, without_padding
from halka.calibration.probe import Probe
from halka.calibration.sensitivity import BackwardPass, Sensitivity, measure_sensitivity
from halka.calibration.shards import check_same_data, own_batches, own_numbers, sum_up
from halka.calibration.statistics import (
    HESSIAN_BYTES,
    ChannelStatistics,
    HessianAccumulator,
    hessian_bytes,
    in_chunks,
    rows_wanted,
    sample_rows,
)

__all__ = [
    "HESSIAN_BYTES",
    "ActivationCache",
    "BackwardPass",
    "Batch",
    "BatchCache",
    "CalibrationData",
    "ChannelStatistics",
    "Forward",
    "HessianAccumulator",
    "Probe",
    "Sensitivity",
    "Watcher",
    "check_same_data",
    "count_flops",
    "hessian_bytes",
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
