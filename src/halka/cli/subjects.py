"""MODEL_OR_DIR: a float model, run by PyTorch; or an output folder, whose exported file is run."""

from collections.abc import Collection
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

from torch import Tensor, nn

from halka.api.models import load
from halka.backends.backend import Backend
from halka.backends.runner import LibraryRunner
from halka.backends.table import BACKENDS, DEFAULT_BACKEND, get_backend
from halka.calibration import Batch
from halka.checkpoint import checkpoint_in, read_plan
from halka.errors import HalkaError, ModelError, warn
from halka.models.hub import needs_trust
from halka.models.own import FUNCTION, with_place
from halka.pipeline.output import NEAREST
from halka.progress import stage
from halka.report import Report
from halka.tasks import Task, is_output_folder, load_assets, load_task, rebuild
from halka.tasks.decoders import with_literal_tokenizer
from halka.tasks.processors import Tokenizer
from halka.tasks.task import Served


class ExportedModel(nn.Module):
    """An output folder's files behind a module's interface."""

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


class _InPyTorch:
    longest = None

    def __init__(self, task: Task) -> None:
        self._predictor = task.predictor(task.model)

    def __call__(self, batch: Batch) -> dict[str, Tensor]:
        return self._predictor(batch)

    def generate(self, prompt: list[int], tokens: int, stop: Collection[int]) -> None:
        return None


def served(task: Task) -> Served:
    return task.model.runner if isinstance(task.model, ExportedModel) else _InPyTorch(task)


def output_folder(subject: str) -> Path | None:
    """The output folder that `subject` is, or whose exported file it is."""
    path = Path(subject).expanduser()
    named = path.is_file() and path.name == _backend_of(path.parent).path_in(path.parent).name
    folder = path.parent if named else path
    return folder if subject and is_output_folder(folder) else None


def _backend_of(folder: Path) -> Backend:
    """Every output has a checkpoint, so the report tells best which file is the one to run."""
    with suppress(HalkaError):
        return get_backend(Report.load(folder).target)
    present = (each for each in BACKENDS.values() if not each.eager and each.path_in(folder).is_file())
    return next(present, DEFAULT_BACKEND)


def program_file(subject: str) -> tuple[Backend, Path] | None:
    """The file that `subject` is, or that its output folder holds, if a program runs it."""
    file, folder = Path(subject).expanduser(), output_folder(subject)
    if folder and file.is_dir():
        file = _backend_of(folder).path_in(folder)
    for backend in BACKENDS.values():
        if (
            backend.program
            and file.suffix.lower() == Path(backend.target.file_name).suffix
            and file.is_file()
        ):
            return backend, file
    return None


def open_subject(subject: str, trust: bool, threads: int | None = None) -> Task:
    with stage(f"Loading {subject}"):
        folder, program = output_folder(subject), program_file(subject)
        if folder is None and program:
            kernels = program[0].target.kernels
            raise ModelError(f"{subject} is a file without its halka folder, so only {kernels} can run it.")
        if folder is None and is_output_folder(nearest := Path(subject, NEAREST).expanduser()):
            raise ModelError(f"The search in {subject} missed its budget. What came nearest is in {nearest}.")
        if folder is None:
            return load_task(subject, trust=trust)
        if program:
            return with_literal_tokenizer(load_assets(folder, Checkpointed(folder), trust=trust))
        backend = _backend_of(folder)
        if not (file := backend.path_in(folder)).is_file():
            raise ModelError(f"{folder} has no {file.name}. Run halka compress again.")
        original, model = _architecture(folder, trust) if backend.eager else None, ExportedModel(backend)
        task = load_assets(folder, model, trust=trust)
        runner = backend.open(task, folder, threads, original)
        assert isinstance(runner, LibraryRunner)
        model.runner = runner
        return task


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
