"""The task of a language model that is to get block types."""

import os
from collections.abc import Callable
from typing import Any

from halka.errors import ModelError
from halka.models import adapters, embedding, hf, hub
from halka.models.shards import language_model_in, language_model_of, streamed
from halka.tasks.loading import hf_task, is_output_folder, load_task, locate, title_of
from halka.tasks.processors import Tokenizer
from halka.tasks.task import Task


def with_literal_tokenizer(task: Task) -> Task:
    """A GGUF file follows tokenizer.json to the letter, and so must all that is compared with one."""
    if isinstance(task.processor, Tokenizer):
        task.processor.literal = True
    return task


def load_decoder(
    source: str | os.PathLike[str],
    trust: bool,
    whole: bool = False,
    check: Callable[[str, dict[str, Any]], None] = lambda name, settings: None,
) -> Task:
    """`check` gets its class and settings before its weights are fetched.

    Unless `whole`, those stay in their files.
    """
    name = os.fspath(source)
    folder = locate(name, trust, weights=False)
    settings = folder and hub.read_json(folder / "config.json")
    plain = folder and not is_output_folder(folder) and not adapters.is_adapter(folder)
    if folder and plain and isinstance(settings, dict):
        hf.check_settings(settings, name, trust)
        if modules := [kind for kind, _ in embedding.modules_of(folder)]:
            raise ModelError(
                f"{name} is a sentence-transformers model ({', '.join(modules)}). This target's file "
                "would hold only its language model, which answers otherwise. Use a target such as onnx."
            )
        architecture = (settings.get("architectures") or [settings.get("architecture")])[0]
        if not architecture:
            raise ModelError(
                f'The config.json of {name} names no class. Add one: "architectures": ["LlamaForCausalLM"].'
            )
        architecture, settings = language_model_in(str(architecture), settings)
        check(architecture, settings)
        folder = locate(name, trust) or folder
        if not whole and (model := streamed(folder, name, architecture)):
            task = hf_task(model, model, folder, trust)
            task.name = title_of(name)
            return task
    return text_only(load_task(name, trust=trust), trust)


def text_only(task: Task, trust: bool) -> Task:
    """Of a model that takes images too, the language model's task."""
    if not (hf.is_hf(task.model) and isinstance(task.processor, Tokenizer)):
        return task
    if (model := language_model_of(task.model)) is task.model:
        return task
    found = hf_task(model, model, model.config.name_or_path, trust)
    found.name, found.processor = task.name, task.processor
    return found
