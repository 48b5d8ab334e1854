"""Models by name, with their own preprocessing, and the data files that feed them."""

from halka.data.options import ReadOptions
from halka.models.architecture import describe, rebuild
from halka.tasks.dataset import Dataset
from halka.tasks.loading import is_output_folder, load_assets, load_task, task_for
from halka.tasks.task import Task

__all__ = [
    "Dataset",
    "ReadOptions",
    "Task",
    "describe",
    "is_output_folder",
    "load_assets",
    "load_task",
    "rebuild",
    "task_for",
]
