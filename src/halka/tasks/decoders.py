"""A language model for GGUF's types: its Task, with the weights left in their files where possible."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import nn

from halka.decoders import Decoder, check_family
from halka.errors import ModelError, require
from halka.models import embedding, hf, hub
from halka.tasks.loading import hf_task, is_output_folder, load_task, locate, task_for, title_of
from halka.tasks.processors import Tokenizer
from halka.tasks.task import Task


def open_decoder(
    source: nn.Module | str | os.PathLike[str], trust: bool, device: torch.device | None, whole: bool = False
) -> tuple[Task, Decoder]:
    """Unless `whole`, the Task of a name or a folder of safetensors has a model on the meta device."""
    task, files = (task_for(source), None) if isinstance(source, nn.Module) else _open(source, trust, whole)
    decoder = Decoder(task.model, files, device)
    if not isinstance(task.processor, Tokenizer):
        raise ModelError(f"A GGUF file holds its tokenizer, so have {task.name} return (model, tokenizer).")
    return with_literal_tokenizer(task), decoder


def with_literal_tokenizer(task: Task) -> Task:
    """A GGUF file follows tokenizer.json to the letter, and so must all that is compared with one."""
    if isinstance(task.processor, Tokenizer):
        task.processor.literal = True
    return task


def _open(source: str | os.PathLike[str], trust: bool, whole: bool) -> tuple[Task, list[Path] | None]:
    """With the files of the weights, if they were left there."""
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
        if not whole and (files := _shards(folder)):
            model = _hollow(folder, name, architecture)
            task = hf_task(model, model, folder, trust)
            task.name = title_of(name)
            return task, files
    return load_task(name, trust=trust), None


def _shards(folder: Path) -> list[Path]:
    if (folder / "model.safetensors").is_file():
        return [folder / "model.safetensors"]
    index = hub.read_json(folder / "model.safetensors.index.json", {"weight_map": {}})
    if not isinstance(index, dict) or not isinstance(index.get("weight_map"), dict):
        raise ModelError(f"The model.safetensors.index.json in {folder} has no weight_map.")
    return [folder / Path(str(name)).name for name in sorted(set(index["weight_map"].values()))]


def _hollow(folder: Path, name: str, architecture: str) -> Any:
    transformers = require("transformers", "text")
    with hub.loading(name):
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        config.dtype = torch.float32
        with torch.device("meta"):
            model = hf.own_class(transformers, architecture)(config)
        if (folder / "generation_config.json").is_file():
            model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    hf.drop_cache(model)
    return model.float().eval()
