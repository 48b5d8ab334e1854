"""A transformers model whose weights stay in their safetensors files, to be read one layer at a time."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from halka.errors import ModelError, brief, require
from halka.layers import name_some
from halka.layers.source import Source, attach_source
from halka.models import hf, hub


class Shards(Source):
    """Making one checks that `files` have every parameter of `model`, which is on the meta device."""

    def __init__(self, model: Any, files: Iterable[Path]) -> None:
        model.tie_weights()  # transformers 5.0 leaves a model untied that is made on the meta device
        stored: dict[str, tuple[Path, tuple[int, ...]]] = {}
        for file in files:
            try:
                with safe_open(file, "pt") as opened:
                    stored |= {key: (file, tuple(opened.get_slice(key).get_shape())) for key in opened.keys()}  # noqa: SIM118
            except (SafetensorError, OSError) as error:
                raise ModelError(f"{file} is missing, truncated or damaged ({brief(error)}).") from error
        self._places: dict[str, tuple[Path, str]] = {}
        first_names, absent = dict[Tensor, str](), []
        for path, parameter in model.named_parameters(remove_duplicate=False):
            key = path if path in stored else path.partition(".")[2]  # a bare body's keys lack its prefix
            first = first_names.setdefault(parameter, path)
            if key in stored and stored[key][1] == tuple(parameter.shape):
                self._places[path] = stored[key][0], key
            elif first != path and first in self._places and path not in stored:
                self._places[path] = self._places[first]
            else:
                absent.append(path)
        if absent:
            raise ModelError(f"The model's files have no weights that fit {name_some(absent)}.")
        for path, parameter in model.named_parameters(remove_duplicate=False):
            first = first_names[parameter]
            if self._places[path] != self._places[first] and not torch.equal(*map(self.read, (path, first))):
                layer, _, name = path.rpartition(".")  # tied by its configuration, but not in the files
                setattr(model.get_submodule(layer), name, nn.Parameter(torch.empty_like(parameter)))

    def read(self, parameter: str) -> Tensor:
        file, key = self._places[parameter]
        with safe_open(file, "pt") as opened:  # a file that stayed mapped would count as memory in use
            return opened.get_tensor(key).to(torch.float32, copy=True)


def streamed(folder: Path, name: str, architecture: str) -> Any:
    """The model with `Shards` as its source; None if its weights are not in safetensors files."""
    if not (files := _files(folder)):
        return None
    transformers = require("transformers", "text")
    with hub.loading(name):
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        config.dtype = torch.float32
        with torch.device("meta"):
            model = hf.own_class(transformers, architecture)(config)
        if (folder / "generation_config.json").is_file():
            model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    hf.drop_cache(model)
    attach_source(model.float().eval(), Shards(model, files))
    return model


def _files(folder: Path) -> list[Path]:
    if (folder / "model.safetensors").is_file():
        return [folder / "model.safetensors"]
    index = hub.read_json(folder / "model.safetensors.index.json", {"weight_map": {}})
    if not isinstance(index, dict) or not isinstance(index.get("weight_map"), dict):
        raise ModelError(f"The model.safetensors.index.json in {folder} has no weight_map.")
    return [folder / Path(str(name)).name for name in sorted(set(index["weight_map"].values()))]
