"""What is measured: a model, which PyTorch runs; or a result or output folder, whose exported file is run."""

import os
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path

from torch import Tensor, nn

from halka.api.models import load
from halka.backends.backend import Backend
from halka.backends.onnx.runner import OnnxRunner
from halka.backends.runner import LibraryRunner
from halka.backends.table import BACKENDS, DEFAULT_BACKEND, get_backend
from halka.calibration import Batch
from halka.checkpoint import checkpoint_in, read_plan
from halka.errors import HalkaError, ModelError, warn
from halka.lifting import Ports, is_onnx, lift, ports_of, read_onnx
from halka.models.embedding import is_sentence_transformer, save_sentence_transformer
from halka.models.hub import needs_trust
from halka.models.own import FUNCTION, with_place
from halka.pipeline.destination import Result
from halka.pipeline.output import NEAREST
from halka.progress import stage
from halka.report import Report
from halka.scratch import Scratch
from halka.tasks import Task, is_output_folder, load_assets, load_task, rebuild, task_for
from halka.tasks.decoders import with_literal_tokenizer
from halka.tasks.loading import OpenOnnx
from halka.tasks.preparing import is_path
from halka.tasks.processors import Tokenizer
from halka.tasks.task import InPyTorch, Served
from halka.training import frozen

Model = nn.Module | Result | str | os.PathLike[str]


class ExportedModel(nn.Module):
    """An ONNX file, or an output folder's files, behind a module's interface."""

    runner: LibraryRunner

    def __init__(self, backend: Backend) -> None:
        super().__init__()
        self.backend = backend

    def forward(self, **inputs: Tensor) -> dict[str, Tensor]:
        return self.runner(Batch(inputs))


class Checkpointed(nn.Module):
    """The weights of a program's file, in PyTorch. They are loaded when they are first run."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.loaded = cache(partial(load, folder))

    def forward(self, **inputs: Tensor) -> dict[str, Tensor]:
        return {"logits": self.loaded()(**inputs, use_cache=False).logits}


def served(task: Task) -> Served:
    return task.model.runner if isinstance(task.model, ExportedModel) else InPyTorch(task.model)


@dataclass(frozen=True, eq=False)
class Subject:
    """`source` is a module, or a name or path. `owner` keeps a temporary folder from being removed."""

    name: str
    source: nn.Module | str
    owner: object = None

    @classmethod
    def of(cls, model: Model) -> "Subject":
        if isinstance(model, Result):
            name, eager = f"{model.report.model}, compressed", get_backend(model.report.target).eager
            return cls(name, model.model if eager else str(model._files.path), model)
        if is_sentence_transformer(model):
            scratch = Scratch()
            return cls(save_sentence_transformer(model, scratch.path), str(scratch.path), scratch)
        if isinstance(model, nn.Module):
            return cls(task_for(model).name, model)
        if not is_path(model):
            raise ModelError(
                f"Expected a torch.nn.Module, a Result, a name or a folder, got {type(model).__name__}."
            )
        return cls(os.fspath(model), os.fspath(model))

    def __str__(self) -> str:
        return self.name

    @cached_property
    def folder(self) -> Path | None:
        """The output folder that it is, or whose exported file it is."""
        if not (isinstance(self.source, str) and self.source):
            return None
        path = Path(self.source).expanduser()
        named = path.is_file() and path in _backend_of(path.parent).paths_in(path.parent)
        folder = path.parent if named else path
        return folder if is_output_folder(folder) else None

    @cached_property
    def program(self) -> tuple[Backend, Path] | None:
        """The file that it is, or that its output folder holds, if a program runs it."""
        if not isinstance(self.source, str):
            return None
        file = Path(self.source).expanduser()
        if self.folder:
            backend = _backend_of(self.folder)
            return (
                (backend, backend.path_in(self.folder))
                if backend.program and backend.paths_in(self.folder)
                else None
            )
        for backend in (each for each in BACKENDS.values() if each.program and each.standalone):
            if file.suffix.lower() == Path(backend.target.file_name).suffix and file.is_file():
                return backend, file
        return None

    def open(self, trust: bool, threads: int | None = None, open_onnx: OpenOnnx | None = None) -> Task:
        """An ONNX file runs in ONNX Runtime, unless `open_onnx` does something else with it."""
        if isinstance(self.source, nn.Module):
            return task_for(frozen(self.source))
        with stage(f"Loading {self}"):
            if self.folder:
                return self._open_output(self.folder, trust, threads)
            if self.program:
                kernels = self.program[0].target.kernels
                raise ModelError(f"{self} is a file without its halka folder, so only {kernels} can run it.")
            if is_output_folder(nearest := Path(self.source, NEAREST).expanduser()):
                raise ModelError(
                    f"The search in {self} missed its budget. What came nearest is in {nearest}."
                )
            return load_task(self.source, trust=trust, open_onnx=open_onnx or partial(_in_runtime, threads))

    def _open_output(self, folder: Path, trust: bool, threads: int | None) -> Task:
        if self.program:
            return with_literal_tokenizer(load_assets(folder, Checkpointed(folder), trust=trust))
        backend = _backend_of(folder)
        if not backend.paths_in(folder):
            halves = any((folder / name).exists() for name in backend.halves)
            names = backend.halves if halves else [backend.path_in(folder).name]
            absent = next(name for name in names if not (folder / name).is_file())
            raise ModelError(f"{folder} has no {absent}. Run halka compress again.")
        original, model = _architecture(folder, trust) if backend.eager else None, ExportedModel(backend)
        task = load_assets(folder, model, trust=trust)
        runner = backend.open(folder, threads, original)
        assert isinstance(runner, LibraryRunner)
        model.runner = runner
        return task


def _in_runtime(threads: int | None, path: Path) -> tuple[nn.Module, Ports]:
    ports, model = ports_of(read_onnx(path).graph), ExportedModel(get_backend("onnx"))
    model.runner = OnnxRunner(path, threads)
    return model, ports


def hold_alike(tasks: list[Task]) -> list[str]:
    """Give two files the noise and the decisions of the second, if that is an ONNX file. Returns a note."""
    files = [task.model.runner for task in tasks if isinstance(task.model, ExportedModel) and task.ports]
    if len(files) < 2 or not is_onnx(files[1].path) or not (held := lift(files[1].path, True).lifted.held):
        return []
    for runner in files:
        runner.held = held
    return [held.note]


def _backend_of(folder: Path) -> Backend:
    """Every output has a checkpoint, so the report tells best which file is the one to run."""
    with suppress(HalkaError):
        return get_backend(Report.load(folder).target)
    present = (each for each in BACKENDS.values() if not each.eager and each.paths_in(folder))
    return next(present, DEFAULT_BACKEND)


def share_length(tasks: list[Task], seq_len: int | None) -> None:
    """Models are compared on the same texts, so a file's bound on their length holds for all."""
    bounds = [task.model.runner.longest for task in tasks if isinstance(task.model, ExportedModel)]
    if longest := min(filter(None, bounds), default=None):
        for processor in (task.processor for task in tasks if isinstance(task.processor, Tokenizer)):
            processor.max_length = min(processor.max_length, longest)
        if seq_len is None or seq_len > longest:
            warn(f"Texts are cut to {longest} tokens, the most that the .pte file takes.")


def _architecture(folder: Path, trust: bool) -> nn.Module:
    """The code that a folder's checkpoint runs on."""
    plan, source = read_plan(checkpoint_in(folder)), Report.load(folder).model
    if (origin := plan.get("ledger", {}).get("origin")) is not None:
        return rebuild(origin, trust=trust)
    if not FUNCTION.fullmatch(source):
        raise ModelError(
            f"{folder} holds the weights of a {plan.get('architecture')}, but not its code. Open it in "
            "Python with halka.load(folder, model), or compress the model as package.module:function."
        )
    if not trust:
        raise needs_trust(f"Opening {folder} imports and runs {source}")
    return load_task(with_place(source, load_assets(folder, nn.Module()).origin)).model
