"""timm models: loading, recognising, describing and rebuilding them."""

import json
import statistics
import sys
from pathlib import Path
from typing import Any

from torch import nn

from halka.errors import ModelError, require
from halka.models.hub import loading
from halka.models.weights import check_trained, read_weights

# What a model's settings may say. The others name files and addresses, or only document the model.
_SETTINGS = {"input_size", "fixed_input_size", "interpolation", "crop_pct", "crop_mode", "mean", "std"}
_SETTINGS |= {"num_classes", "label_names", "label_descriptions", "first_conv", "classifier", "tag"}
_LOADER_ARGUMENTS = ("pretrained", "checkpoint", "cache_dir", "device", "dtype", "model_name")


def is_timm(model: nn.Module) -> bool:
    return "timm" in sys.modules and type(model).__module__.startswith("timm.") and bool(_settings(model))


def hub_name(name: str) -> str | None:
    """The hub's name for one of timm's, such as "resnet18"."""
    try:
        return require("timm", "vision").models.get_pretrained_cfg(name).hf_hub_id or None
    except Exception:
        return None


def load(folder: Path, name: str, config: dict[str, Any], trust: bool) -> nn.Module:
    require("timm", "vision")
    settings = config.get("pretrained_cfg", config) | {n: v for n, v in config.items() if n in _SETTINGS}
    arguments = config.get("model_args") or {}
    arguments = {name: config[name] for name in ("num_classes", "global_pool") if name in config} | arguments
    with loading(name):
        description = {"architecture": config["architecture"], "arguments": arguments, "settings": settings}
        model = rebuild(description, trust)
        weights = read_weights(folder, trust)
        own = model.state_dict()
        if own.keys() - weights.keys():  # older checkpoints have older names, which timm translates
            translate = getattr(sys.modules[type(model).__module__], "checkpoint_filter_fn", None)
            weights = translate(weights, model) if translate else weights
        fitting = {
            key: value for key, value in weights.items() if key in own and own[key].shape == value.shape
        }
        check_trained(name, model.load_state_dict(fitting, strict=False).missing_keys)
    return model.eval()


def data_config(model: nn.Module) -> dict[str, Any]:
    """The checkpoint's preprocessing, adapted to a model made with another size or number of channels."""
    config = require("timm.data", "vision").resolve_model_data_config(model)
    arguments = describe(model)["arguments"]
    channels, *size = config["input_size"]
    size = arguments.get("img_size") or size
    channels = arguments.get("in_chans", channels)
    config["input_size"] = [channels, *([size, size] if isinstance(size, int) else size)]
    for name in ("mean", "std"):
        if len(config[name]) != channels:
            config[name] = [statistics.fmean(config[name])] * channels
    return json.loads(json.dumps(config))


def class_names(model: Any) -> list[str] | None:
    """None for a model without a classifier."""
    count, settings = getattr(model, "num_classes", 0), _settings(model)
    if count < 2:
        return None
    names = settings.get("label_names")
    if names and len(names) == count:
        return [str(names[str(i)] if isinstance(names, dict) else names[i]) for i in range(count)]
    data = require("timm.data", "vision")
    subset = data.infer_imagenet_subset({"num_classes": count})
    if subset:
        info = data.ImageNetInfo(subset)
        return [info.index_to_description(index, detailed=False) for index in range(count)]
    return [f"LABEL_{index}" for index in range(count)]


def describe(model: Any) -> dict[str, Any]:
    settings = _settings(model)
    # Recent versions of timm remember `create_model`'s arguments; older ones show only these two.
    recorded = getattr(sys.modules.get("timm.models._input"), "get_model_args", None)
    visible = {name: getattr(model, name) for name in ("num_classes", "in_chans") if hasattr(model, name)}
    arguments = dict(recorded(model)) if recorded else visible
    head = model.get_classifier() if hasattr(model, "get_classifier") else None
    if isinstance(head, nn.Linear):  # it may have been replaced since
        arguments["num_classes"] = head.out_features
    return {
        "library": "timm",
        "architecture": settings["architecture"],
        "arguments": {name: value for name, value in arguments.items() if _is_plain(value)},
        "settings": {name: value for name, value in settings.items() if name in _SETTINGS},
    }


def rebuild(description: dict[str, Any], trust: bool) -> nn.Module:
    timm = require("timm", "vision")
    architecture = description["architecture"]
    if ":" in architecture or not timm.is_model(architecture):
        raise ModelError(f"timm {timm.__version__} has no architecture {architecture!r}. Try a newer timm.")
    settings = {
        name: tuple(value) if isinstance(value, list) and name != "label_names" else value
        for name, value in description["settings"].items()
        if name in _SETTINGS
    }
    arguments = {n: v for n, v in description["arguments"].items() if not n.startswith(_LOADER_ARGUMENTS)}
    return timm.create_model(architecture, pretrained=False, pretrained_cfg=settings or None, **arguments)


def _settings(model: nn.Module) -> dict[str, Any]:
    settings = getattr(model, "pretrained_cfg", None)
    return settings if isinstance(settings, dict) and "architecture" in settings else {}


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple | dict):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return value is None or isinstance(value, bool | int | float | str)
