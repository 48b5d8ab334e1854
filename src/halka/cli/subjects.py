"""MODEL_OR_DIR: a float model, run by PyTorch; or an output folder, whose exported file is run."""

from functools import cache, partial
from pathlib import Path

from torch import Tensor, nn

from halka.api.models import load
from halka.errors import ModelError
from halka.progress import stage
from halka.report.folder import GGUF_FILE, ONNX_FILE
from halka.targets.onnx import Runner
from halka.tasks import Task, is_output_folder, load_assets, load_task
from halka.tasks.decoders import with_literal_tokenizer


class ExportedModel(nn.Module):
    """An exported file behind a module's interface."""

    def __init__(self, path: Path, threads: int | None) -> None:
        super().__init__()
        self.path = path
        self.runner = Runner(path, threads)

    def forward(self, **inputs: Tensor) -> dict[str, Tensor]:
        return self.runner(inputs)


def output_folder(subject: str) -> Path | None:
    """The output folder that `subject` is, or whose exported file it is."""
    path = Path(subject).expanduser()
    folder = path.parent if path.name in (ONNX_FILE, GGUF_FILE) else path
    return folder if subject and is_output_folder(folder) else None


def gguf_file(subject: str) -> Path | None:
    """The GGUF file that `subject` is, or that its output folder holds."""
    folder = output_folder(subject)
    file = folder / GGUF_FILE if folder else Path(subject).expanduser()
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
        if folder is None:
            return load_task(subject, trust=trust)
        if gguf_file(subject):
            return with_literal_tokenizer(load_assets(folder, Checkpointed(folder), trust=trust), folder)
        if not (folder / ONNX_FILE).is_file():
            raise ModelError(f"{folder} has no {ONNX_FILE} or {GGUF_FILE}. Run halka compress again.")
        return load_assets(folder, ExportedModel(folder / ONNX_FILE, threads), trust=trust)
