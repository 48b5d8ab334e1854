"""MODEL_OR_DIR: a float model, run by PyTorch; or an output folder, whose exported file is run."""

from pathlib import Path

from torch import Tensor, nn

from halka.errors import ModelError
from halka.progress import stage
from halka.report.folder import ONNX_FILE
from halka.targets.onnx import Runner
from halka.tasks import Task, is_output_folder, load_assets, load_task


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
    folder = path.parent if path.name == ONNX_FILE else path
    return folder if subject and is_output_folder(folder) else None


def open_subject(subject: str, trust: bool, threads: int | None = None) -> Task:
    with stage(f"Loading {subject}"):
        folder = output_folder(subject)
        if folder is None:
            return load_task(subject, trust=trust)
        if not (folder / ONNX_FILE).is_file():
            raise ModelError(f"{folder} has no {ONNX_FILE}. Run halka compress again.")
        return load_assets(folder, ExportedModel(folder / ONNX_FILE, threads), trust=trust)
