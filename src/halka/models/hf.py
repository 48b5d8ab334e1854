"""transformers models: loading, recognising, describing and rebuilding them."""

import copy
import inspect
import json
import pickle
import re
import sys
from collections.abc import Collection
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
import torch
from torch import nn

from halka.errors import ModelError, is_absolute_path, require
from halka.models.hub import loading, needs_trust, read_json
from halka.models.weights import check_trained, find_weights

_PROJECTION = re.compile(r"(linear|proj|dense|classifier|head|fc)\w*\.weight")
_LOCAL_KEYS = {"_name_or_path", "name_or_path", "transformers_version", "_commit_hash", "_from_model_config"}
_LOCAL_KEYS |= {"use_pretrained_backbone"}  # building the model would download it


def is_hf(model: nn.Module) -> bool:
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(model, modeling.PreTrainedModel)


def check_settings(settings: dict[str, Any], name: str, trust: bool) -> None:
    if "quantization_config" in settings:
        raise ModelError(f"{name} is already quantized. Start from the float model that it was made from.")
    if not trust and _without_code(settings, keep={"auto_map"}) != settings:
        raise needs_trust(f"The config.json of {name} asks for code from the hub")


def load(folder: Path, name: str, trust: bool, encoder_only: bool = False) -> Any:
    """The model that the checkpoint was saved from, in float32; or only its encoder."""
    transformers = require("transformers", _extra_for(folder))
    check_settings(read_json(folder / "config.json", {}), name, trust)
    find_weights(folder)
    with loading(name):
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust)
        model_class = _model_class(transformers, config, name, trust, encoder_only)
        try:
            model, report = model_class.from_pretrained(
                folder,
                config=config,
                dtype=torch.float32,
                trust_remote_code=trust,
                weights_only=not trust,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
        except pickle.UnpicklingError as error:
            raise needs_trust(f"The weights of {name} are a pickle that can run code") from error
    absent = {*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])}
    pooler = {key for key in absent if key.startswith("pooler.")}
    if _has_optional_pooler(model) and (encoder_only or pooler):
        model.pooler, absent = None, absent - pooler
    for key in [key for key in absent if key.endswith("masked_spec_embed")]:  # which only training reads
        model.get_parameter(key).data.zero_()
        absent.remove(key)
    check_trained(name, absent)
    heads = sorted(filter(_PROJECTION.fullmatch, report["unexpected_keys"]))
    if heads and not encoder_only and model.base_model is model:  # as ColBERT's
        raise ModelError(
            f"{name} has the weights {heads[0]}, for which a {type(model).__name__} has no layer. Load the "
            "whole model in a function, and give package.module:function."
        )
    drop_cache(model)
    return model.eval()


def _extra_for(folder: Path) -> str:
    """Three extras bring transformers; this one also brings what reads the model's data."""
    if not (processors := b"".join(file.read_bytes() for file in folder.glob("*processor_config.json"))):
        return "text"
    return "audio" if b'"sampling_rate"' in processors else "vision"


def _model_class(transformers: Any, config: Any, name: str, trust: bool, encoder_only: bool) -> Any:
    architecture = (config.architectures or [""])[0]
    remote = {auto: target for auto, target in getattr(config, "auto_map", {}).items() if "AutoModel" in auto}
    if encoder_only:
        text_encoder = config.is_encoder_decoder or architecture.endswith("EncoderModel")
        return transformers.AutoModelForTextEncoding if text_encoder else transformers.AutoModel
    autos = [auto for auto, target in remote.items() if target.endswith(f".{architecture}")]
    if trust and autos:
        return getattr(transformers, autos[-1])
    if architecture and hasattr(transformers, architecture):
        return own_class(transformers, architecture)
    if remote and not trust:
        raise needs_trust(f"Loading {name} runs code that comes with the model")
    if architecture:
        raise ModelError(
            f"{name} is a {architecture}, which transformers {transformers.__version__} does not have. "
            "Upgrade transformers, or load the model in a function and give package.module:function."
        )
    return transformers.AutoModel


def own_class(transformers: Any, name: str) -> Any:
    """The model class of that name in transformers, and nothing else that the package exports."""
    found = getattr(transformers, name, None)
    if not (isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)):
        raise ModelError(f"transformers {transformers.__version__} has no model class {name!r}.")
    return found


def _has_optional_pooler(model: Any) -> bool:
    return "add_pooling_layer" in inspect.signature(type(model).__init__).parameters and hasattr(
        model, "pooler"
    )


def drop_cache(model: Any) -> None:
    """A cache among the outputs cannot be exported. `generate()` has its own setting, and keeps its cache."""
    for module in model.modules():
        if is_hf(module) and getattr(module.config, "use_cache", False):
            module.config.use_cache = False


def lineage(model: nn.Module) -> list[str]:
    return [cls.__name__ for cls in type(model).__mro__]


def max_length(model: Any) -> int:
    """The most tokens that the model has positions for."""
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if not positions or positions < 0:
        return 512
    # RoBERTa and its kin count positions from just past the padding token.
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    return positions if padding is None else positions - padding - 1


def decoder_start(model: Any) -> int:
    places = model.config, getattr(model, "generation_config", None), getattr(model.config, "decoder", None)
    names = "decoder_start_token_id", "bos_token_id", "pad_token_id"
    tokens = (getattr(place, name, None) for name in names for place in places)
    return next((token for token in tokens if isinstance(token, int)), 0)


def plain_config(config: Any) -> dict[str, Any]:
    """All settings, so that a later default cannot change them, without what names this machine."""

    def named(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(named, value))
        return PureWindowsPath(value).name if is_absolute_path(value) else value  # it splits at / and \

    def clean(entries: dict[str, Any]) -> dict[str, Any]:
        # Training scripts leave their folders among the settings. Labels, under their numbers, are no paths.
        return {k: named(v) if k.isidentifier() else v for k, v in entries.items() if k not in _LOCAL_KEYS}

    return json.loads(config.to_json_string(use_diff=False), object_hook=clean)


def describe(model: Any) -> dict[str, Any]:
    cls = type(model)
    config = {name: value for name, value in plain_config(model.config).items() if name != "label2id"}
    description: dict[str, Any] = {"library": "transformers", "class": cls.__name__, "config": config}
    if not cls.__module__.startswith("transformers.models."):
        description["module"] = cls.__module__
    if _has_optional_pooler(model) and model.pooler is None:
        description["pooler"] = False
    # A checkpoint with weights of its own for the head overrides the tie that its configuration asks for.
    untied = model.get_expanded_tied_weights_keys(all_submodels=True).keys() - model.all_tied_weights_keys
    if untied:
        description["untied"] = sorted(untied)
    if (settings := generation_settings(model)) is not None:
        description["generation"] = settings
    return description


def generation_settings(model: Any) -> dict[str, Any] | None:
    if getattr(model, "generation_config", None) is None:
        return None
    settings = json.loads(model.generation_config.to_json_string())
    return {name: value for name, value in settings.items() if name not in _LOCAL_KEYS}


def rebuild(description: dict[str, Any], trust: bool) -> Any:
    transformers = require("transformers", "text")
    name = description["class"]
    if "module" not in description:
        model_class = own_class(transformers, name)
    elif trust:
        if description["module"].startswith("transformers_modules"):  # where remote code is kept
            require("transformers.dynamic_module_utils", "text").init_hf_modules()
        model_class = getattr(__import__(description["module"], fromlist=[name]), name)
    else:
        raise needs_trust(f"Building this model imports {description['module']}, which is not transformers'")
    config = model_class.config_class.from_dict(
        copy.deepcopy(description["config"]) if trust else _without_code(description["config"])
    )
    if getattr(config, "id2label", None):
        config.label2id = {label: index for index, label in config.id2label.items()}
    options = {} if description.get("pooler", True) else {"add_pooling_layer": False}
    with require("transformers.initialization", "text").no_init_weights():
        model = model_class(config, **options)
    for parameter in model.parameters():
        # Untouched memory may hold NaN. NumPy's zeros take no memory until they are written to.
        parameter.data = torch.from_numpy(np.zeros(parameter.shape, np.float32))
    for target in description.get("untied", []):
        model.all_tied_weights_keys.pop(target, None)
    model.tie_weights(recompute_mapping=False)
    if "generation" in description:
        model.generation_config = transformers.GenerationConfig(**description["generation"])
    return model.float()


def _without_code(config: Any, keep: Collection[str] = ()) -> Any:
    """A copy without the settings that make transformers fetch code: remote classes and hub kernels."""
    if not isinstance(config, dict):
        return config

    def fetches(name: str, value: Any) -> bool:
        remote = name in ("auto_map", "trust_remote_code") and bool(value)
        return remote or ("_implementation" in name and "/" in str(value))

    kept = {name: value for name, value in config.items() if name in keep or not fetches(name, value)}
    return {name: _without_code(value, keep) for name, value in kept.items()}
