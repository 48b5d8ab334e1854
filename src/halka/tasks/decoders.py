"""A language model for GGUF's types: its Task, with the weights left in their files where possible."""

import os
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from halka.decoders import Decoder, check_family
from halka.errors import ModelError, require
from halka.tasks.loading import hf_task, is_output_folder, load_task, locate, task_for, title_of
from halka.tasks.models import hf, hub
from halka.tasks.processors import Tokenizer, load_tokenizer
from halka.tasks.task import Task


def open_decoder(
    source: nn.Module | str | os.PathLike[str], trust: bool, device: torch.device | None, whole: bool = False
) -> tuple[Task, Decoder]:
    """Unless `whole`, the Task of a name or a folder of safetensors has a model on the meta device."""
    if isinstance(source, nn.Module):
        decoder = Decoder(source, None, device)
        return with_literal_tokenizer(task_for(source), decoder.config.name_or_path), decoder
    name = os.fspath(source)
    folder = locate(name, trust, weights=False)
    settings = folder and hub.read_json(folder / "config.json")
    if folder and isinstance(settings, dict) and not is_output_folder(folder):
        hf.check_settings(settings, name, trust)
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
            return with_literal_tokenizer(task, folder), Decoder(model, files, device)
    task = load_task(name, trust=trust)
    return with_literal_tokenizer(task, folder or ""), Decoder(task.model, None, device)


def with_literal_tokenizer(task: Task, source: str | Path) -> Task:
    if isinstance(task.processor, Tokenizer) and source:
        task.processor.load = partial(load_tokenizer, source, literal=True)
    return task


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
