"""The lines of Python that open an output folder in the library that the model came from."""

from torch import nn

from halka.backends.backend import Backend
from halka.backends.runner import LibraryRunner
from halka.models.embedding import SentenceEmbedder
from halka.tasks import Task
from halka.tasks.processors import Plain, TimmTransform
from halka.tasks.task import Library

_READERS = {"text": ["tokenizer"], "image": ["image_processor"], "audio": ["tokenizer", "feature_extractor"]}
_IN_SENTENCE_TRANSFORMERS = {
    "SentenceTransformer": "vectors = model.encode([{}])",
    "CrossEncoder": "scores = model.predict([({})])",
}


def library_lines(task: Task, small: nn.Module, backend: Backend, file: LibraryRunner) -> str | None:
    """None if no library has a class for the file."""
    library, optimum = task.library, backend.optimum
    if library is None or optimum is None or not _takes_the_usual(task, library, small, file):
        return None
    if call := _IN_SENTENCE_TRANSFORMERS.get(library.model):
        more = f", model_kwargs={optimum.arguments!r}" * bool(optimum.arguments)
        opened = f"model = {library.model}('.', backend={backend.target.name!r}{more})"
        lines = [opened, call.format(library.example)]
        return "\n".join([f"from sentence_transformers import {library.model}", "", *lines, ""])
    name = f"{optimum.prefix}ModelFor{library.model}"
    more = "".join(f", {key}={value!r}" for key, value in optimum.arguments.items())
    readers = ", ".join(f"{reader}='.'" for reader in _READERS[task.modality])
    lines = [
        f"from {optimum.module} import {name}",
        "from transformers import pipeline",
        "",
        f"model = {name}.from_pretrained('.'{more})",
        *[f"model.main_input_name = {task.arguments[0]!r}"] * (library.model == "CTC"),  # which it lacks
        f"run = pipeline({library.pipeline!r}, model, {readers}, device='cpu')",
        f"answer = run({library.example})",
    ]
    return "\n".join([*lines, ""])


def _takes_the_usual(task: Task, library: Library, small: nn.Module, file: LibraryRunner) -> bool:
    if isinstance(task.processor, Plain | TimmTransform) or getattr(small, "io_dtype", None):
        return False
    if library.model == "SentenceTransformer":  # a captured graph gives no vectors of tokens
        return isinstance(small, SentenceEmbedder)
    return file.caches or not getattr(task.model, "can_generate", bool)()
