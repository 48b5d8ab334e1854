"""The backend for LiteRT and TensorFlow Lite Micro."""

from contextlib import suppress
from dataclasses import replace
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from torch import nn

from halka.backends.backend import ExportInfo, ExportOptions, IntegerBackend
from halka.backends.inventory import Inventory
from halka.backends.litert.export import check_model, export_tflite, take_inventory
from halka.backends.litert.firmware import HEADER, SOURCE, write_firmware
from halka.backends.litert.flatbuffer import EXTRA
from halka.backends.litert.interpreters import has_micro
from halka.backends.litert.runner import IMPORT, LOAD, TfliteRunner
from halka.backends.litert.target import TARGET
from halka.backends.litert.trial import MICRO, oracle_name
from halka.backends.usage import script
from halka.calibration import Batch
from halka.errors import require
from halka.tasks import Task


class LiteRtBackend(IntegerBackend):
    target, usage = TARGET, script([IMPORT], LOAD)

    @property
    def label(self) -> str:
        return f"{oracle_name()} {self.versions.get('tflite-micro' if has_micro() else 'ai-edge-litert')}"

    @property
    def versions(self) -> dict[str, str]:
        found = {}
        for name in ("ai-edge-litert", "tflite-micro"):
            with suppress(PackageNotFoundError):
                found[name] = version(name)
        return found

    @property
    def unknown_memory(self) -> str | None:
        advice = f"That is {MICRO}, which halka's '{EXTRA}' extra installs on x86-64 Linux alone."
        return None if has_micro() else advice

    def start(self, threads: int) -> int:
        require("ai_edge_litert", EXTRA)
        return threads

    def write(self, model: nn.Module, path: Path, example: Any, options: ExportOptions) -> ExportInfo:
        return export_tflite(model, path, example, options.extent, options.forward)

    def load(self, path: Path, threads: int | None, original: nn.Module | None = None) -> TfliteRunner:
        return TfliteRunner(path, threads)

    def names_for(self, task: Task | None) -> list[str]:
        return [TARGET.file_name, HEADER, SOURCE]

    def export(
        self, task: Task, model: nn.Module, folder: Path, example: Batch, options: ExportOptions
    ) -> ExportInfo:
        info = self.write(model, path := self.path_in(folder), example, options)
        runner = self.load(path, None)
        if not runner.network.inputs[0].array.grid:
            return info
        files = write_firmware(
            folder, task.name, path.read_bytes(), runner.network, runner.arena, runner.opened
        )
        return replace(info, files=[*info.files, *files])

    def check(self, model: nn.Module, example: Batch) -> None:
        check_model(model, example)

    def inventory(self, model: nn.Module, example: Batch) -> Inventory:
        return take_inventory(model, example)
