"""Users' batches, replayed from disk, and the statistics that are gathered from them."""

from halka.calibration.batches import Batch, Forward, iter_batches, raw_batches, to_batch
from halka.calibration.observe import Watcher, observe, run_checked, without_padding
from halka.calibration.spool import Spool
from halka.calibration.statistics import ChannelStatistics, Moments, input_rows

__all__ = [
    "Batch",
    "ChannelStatistics",
    "Forward",
    "Moments",
    "Spool",
    "Watcher",
    "input_rows",
    "iter_batches",
    "observe",
    "raw_batches",
    "run_checked",
    "to_batch",
    "without_padding",
]
