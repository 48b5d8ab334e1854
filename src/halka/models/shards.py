"""A transformers model whose weights stay in their safetensors files, to be read one layer at a time."""

import copy
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from halka.errors import ModelError, brief, require
from halka.layers import Manifest, attach_manifest, name_some
from halka.layers.experts import Place, expert_places
from halka.layers.source import Source, attach_source
from halka.models import hf, hub
from halka.models.stored_keys import stored_keys

_ONLY_TEXT = "The model also takes images or sound. The file has only its language model."


class _Stored(NamedTuple):
    file: Path
    key: str
    place: Place | None = None  # in a stack of experts


class _Renamed(ModelError):
    """The files may have the weights, in a form that only transformers can read."""


class Shards(Source):
    """Making one checks that `files` have every parameter of `model`, which is on the meta device."""

    def __init__(self, model: Any, files: Iterable[Path]) -> None:
        model.tie_weights()  # transformers 5.0 leaves a model untied that is made on the meta device
        self._stored: dict[str, tuple[Path, tuple[int, ...]]] = {}
        for file in files:
            try:
                with safe_open(file, "pt") as opened:
                    for key in opened.keys():  # noqa: SIM118
                        self._stored[key] = file, tuple(opened.get_slice(key).get_shape())
            except (SafetensorError, OSError) as error:
                raise ModelError(f"{file} is missing, truncated or damaged ({brief(error)}).") from error
        self._keys, self._places = stored_keys(model), dict[str, _Stored]()
        first_names, experts = dict[Tensor, str](), expert_places(model)
        for path, parameter in model.named_parameters(remove_duplicate=False):
            first = first_names.setdefault(parameter, path)
            if found := self._find(path, parameter) or self._places.get(first):
                self._places[path] = found
        for path, place in experts.items():
            stack = self._places.get(place.stack)
            if (
                found := stack._replace(place=place)
                if stack
                else self._find(path, place.take(model.get_parameter(place.stack)))
            ):
                self._places[path] = found
        stacks = {place.stack for place in experts.values()}
        if absent := [
            x for x in (*first_names.values(), *experts) if x not in self._places and x not in stacks
        ]:
            unused = self._stored.keys() - {each.key for each in self._places.values()} - set(absent)
            raise (_Renamed if unused else ModelError)(
                f"The model's files have no weights that fit {name_some(absent)}."
            )
        for path, parameter in model.named_parameters(remove_duplicate=False):
            first = first_names[parameter]
            if self._places.get(path) != self._places.get(first) and not torch.equal(
                *map(self.read, (path, first))
            ):
                layer, _, name = path.rpartition(".")  # tied by its configuration, but not in the files
                setattr(model.get_submodule(layer), name, nn.Parameter(torch.empty_like(parameter)))
        saved = model.state_dict(keep_vars=True)
        for path, buffer in model.named_buffers():
            if path in saved and (found := self._find(path, buffer)):
                buffer.copy_(_read(found))

    def read(self, parameter: str) -> Tensor:
        return _read(self._places[parameter])

    def _find(self, path: str, like: Tensor) -> _Stored | None:
        fits = (
            key for key in self._spellings(path) if key in self._stored and self._stored[key][1] == like.shape
        )
        return next((_Stored(self._stored[key][0], key) for key in fits), None)

    def _spellings(self, path: str) -> Iterator[str]:
        """A bare body's keys lack its prefix, and those of a model that also sees have another."""
        for key in dict.fromkeys([path, self._keys.get(path, path)]):
            body, _, rest = key.partition(".")
            yield from (key, rest, f"language_model.{key}", f"{body}.language_model.{rest}")


def _read(stored: _Stored) -> Tensor:
    with safe_open(stored.file, "pt") as opened:  # a file that stayed mapped would count as memory in use
        tensor = (
            stored.place.take(opened.get_slice(stored.key)) if stored.place else opened.get_tensor(stored.key)
        )
        return tensor.to(torch.float32, copy=True)


def language_model_in(architecture: str, settings: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The class and the settings of the part that reads text, in a model that takes images too."""
    text = settings.get("text_config")
    if not isinstance(text, dict):
        return architecture, settings
    classes = require("transformers.models.auto.modeling_auto", "text").MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    return classes.get(text.get("model_type") or f"{settings.get('model_type')}_text", architecture), text


def streamed(folder: Path, name: str, architecture: str) -> Any:
    """The model with `Shards` as its source; None if only transformers can load its weights."""
    transformers = require("transformers", "text")
    if not (files := _files(folder)) or not hasattr(transformers, architecture):
        return None
    with hub.loading(name):
        whole = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        config = whole.get_text_config() if hasattr(whole, "text_config") else whole
        config.dtype, config.architectures, config.name_or_path = (
            torch.float32,
            [architecture],
            whole.name_or_path,
        )
        model = _without_weights(hf.own_class(transformers, architecture), config)
        if (folder / "generation_config.json").is_file():
            model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
        elif config is not whole and getattr(whole, "eos_token_id", None) is not None:
            model.generation_config.eos_token_id = whole.eos_token_id
    hf.drop_cache(model)
    try:
        attach_source(model.float().eval(), Shards(model, files))
    except _Renamed:
        if config is not whole:
            raise
        return None
    if config is not whole:
        attach_manifest(model, Manifest(notes=[_ONLY_TEXT]))
    return model


def language_model_of(whole: Any) -> Any:
    """Of a loaded model that takes images too, the part that reads text. Else `whole` itself."""
    own, transformers = type(whole).__name__, require("transformers", "text")
    architecture, _ = language_model_in(own, whole.config.to_dict())
    if architecture == own or whole.get_output_embeddings() is None:
        return whole
    config = copy.deepcopy(whole.config.get_text_config())
    config.architectures, config.name_or_path = [architecture], whole.config.name_or_path
    model = _without_weights(hf.own_class(transformers, architecture), config)
    setattr(model, model.base_model_prefix, whole.get_decoder())
    model.set_output_embeddings(whole.get_output_embeddings())
    model.generation_config = whole.generation_config
    hf.drop_cache(model)
    attach_manifest(model, Manifest(notes=[_ONLY_TEXT]))
    return model.eval()


def _without_weights(model_class: Any, config: Any) -> Any:
    """Its buffers, such as the scale of Gemma's embedding, are computed and in no file, so they stay real."""

    def on_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        return None if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    unset = require("transformers.initialization", "text").no_init_weights()
    with unset, nn.modules.module.register_module_parameter_registration_hook(on_meta):
        return model_class(config)


def _files(folder: Path) -> list[Path]:
    if (folder / "model.safetensors").is_file():
        return [folder / "model.safetensors"]
    index = hub.read_json(folder / "model.safetensors.index.json", {"weight_map": {}})
    if not isinstance(index, dict) or not isinstance(index.get("weight_map"), dict):
        raise ModelError(f"The model.safetensors.index.json in {folder} has no weight_map.")
    return [folder / Path(str(name)).name for name in sorted(set(index["weight_map"].values()))]
