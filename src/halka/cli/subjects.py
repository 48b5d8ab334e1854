"""MODEL_OR_DIR: a float model, run by PyTorch; or an output folder, whose exported file is run."""

from contextlib import suppress
from functools import cache, partial
from pathlib import Path

from torch import Tensor, nn

from halka.api.models import load
from halka.backends.backend import Backend, Runner
from halka.backends.gguf import GGUF_FILE
from halka.backends.table import BACKENDS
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


class ExportedModel(nn.Module):
    """An exported file behind a module's interface."""

    def __init__(self, runtime: Backend, runner: Runner) -> None:
        super().__init__()
        self.runtime, self.runner = runtime, runner

    def forward(self, **inputs: Tensor) -> dict[str, Tensor]:
        return self.runner(Batch(inputs))


def output_folder(subject: str) -> Path | None:
    """The output folder that `subject` is, or whose exported file it is."""
    path = Path(subject).expanduser()
    named = path.is_file() and path.name in (_file_in(path.parent).name, GGUF_FILE)
    folder = path.parent if named else path
    return folder if subject and is_output_folder(folder) else None


def _target_of(folder: Path) -> str | None:
    """Every output has a checkpoint, so only the report tells which file is the one to run."""
    with suppress(HalkaError):
        return Report.load(folder).target
    return None


def _runtime_of(folder: Path) -> Backend:
    return BACKENDS.get(_target_of(folder) or "", BACKENDS["onnx"])


def _file_in(folder: Path) -> Path:
    runtime = _runtime_of(folder)
    return checkpoint_in(folder) if runtime.eager else folder / runtime.file_name


def gguf_file(subject: str) -> Path | None:
    """The GGUF file that `subject` is, or that its output folder holds."""
    folder = output_folder(subject)
    file = Path(subject).expanduser()
    if folder and file.is_dir() and _target_of(folder) not in BACKENDS:
        file = folder / GGUF_FILE
    return file if file.suffix.lower() == ".gguf" and file.is_file() else None


class Checkpointed(nn.Module):
    """A GGUF file's weights in PyTorch. They are loaded when they are first run."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.loaded = cache(partial(load, folder))

    def forward(self, **inputs: Tensor) -> dict[str, Tensor]:
        return {"logits": self.loaded()(**inputs, use_cache=False).logits}


def open_subject(subject: str, trust: bool, threads: int | None = None) -> Task:
    with stage(f"Loading {subject}"):
        folder = output_folder(subject)
        if folder is None and gguf_file(subject):
            raise ModelError(
                f"{subject} is a GGUF file without its halka folder, so only llama.cpp can run it."
            )
        if folder is None and is_output_folder(nearest := Path(subject, NEAREST).expanduser()):
            raise ModelError(f"The search in {subject} missed its budget. What came nearest is in {nearest}.")
        if folder is None:
            return load_task(subject, trust=trust)
        if gguf_file(subject):
            return with_literal_tokenizer(load_assets(folder, Checkpointed(folder), trust=trust))
        runtime = _runtime_of(folder)
        if not (file := _file_in(folder)).is_file():
            raise ModelError(f"{folder} has no {file.name} or {GGUF_FILE}. Run halka compress again.")
        runner = runtime.open(file, threads, _architecture(folder, trust) if runtime.eager else None)
        return load_assets(folder, ExportedModel(runtime, runner), trust=trust)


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
