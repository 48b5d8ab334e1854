"""A language model for GGUF's types: its Task, with the weights left in their files where possible."""

import os

import torch
from torch import nn

from halka.decoders import Decoder, check_family
from halka.errors import ModelError
from halka.models import embedding, hf, hub
from halka.models.shards import streamed
from halka.tasks.loading import hf_task, is_output_folder, load_task, locate, task_for, title_of
from halka.tasks.processors import Tokenizer
from halka.tasks.task import Task


def open_decoder(
    source: nn.Module | str | os.PathLike[str], trust: bool, device: torch.device | None, whole: bool = False
) -> tuple[Task, Decoder]:
    """Unless `whole`, the Task of a name or a folder of safetensors has a model on the meta device."""
    task = task_for(source) if isinstance(source, nn.Module) else _open(source, trust, whole)
    decoder = Decoder(task.model, device)
    if not isinstance(task.processor, Tokenizer):
        raise ModelError(f"A GGUF file holds its tokenizer, so have {task.name} return (model, tokenizer).")
    return with_literal_tokenizer(task), decoder


def with_literal_tokenizer(task: Task) -> Task:
    """A GGUF file follows tokenizer.json to the letter, and so must all that is compared with one."""
    if isinstance(task.processor, Tokenizer):
        task.processor.literal = True
    return task


def _open(source: str | os.PathLike[str], trust: bool, whole: bool) -> Task:
    name = os.fspath(source)
    folder = locate(name, trust, weights=False)
    settings = folder and hub.read_json(folder / "config.json")
    plain = folder and not is_output_folder(folder) and not (folder / "adapter_config.json").is_file()
    if folder and plain and isinstance(settings, dict):
        hf.check_settings(settings, name, trust)
        if modules := [kind for kind, _ in embedding.modules_of(folder)]:
            raise ModelError(
                f"{name} is a sentence-transformers model ({', '.join(modules)}). A GGUF file from halka "
                "would hold only its language model, which answers otherwise. Use a target such as onnx."
            )
        architecture = (settings.get("architectures") or [settings.get("architecture")])[0]
        if not architecture:
            raise ModelError(
                f'The config.json of {name} names no class. Add one: "architectures": ["LlamaForCausalLM"].'
            )
        check_family(str(architecture), settings)
        folder = locate(name, trust) or folder
        if not whole and (model := streamed(folder, name, architecture)):
            task = hf_task(model, model, folder, trust)
            task.name = title_of(name)
            return task
    return load_task(name, trust=trust)
