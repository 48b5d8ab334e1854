"""A model's architecture as plain data, so that a checkpoint can be loaded without the original."""

import json
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import nn

from halka.errors import ModelError
from halka.models import embedding, hf, timm_models
from halka.models.hub import loading, quiet

_LIBRARIES: dict[str, tuple[Callable[[nn.Module], bool], ModuleType]] = {
    "transformers": (hf.is_hf, hf),
    "timm": (timm_models.is_timm, timm_models),
    "embedding": (lambda model: isinstance(model, embedding.SentenceEmbedder), embedding),
}


def describe(model: nn.Module) -> dict[str, Any] | None:
    """What `rebuild` needs, as JSON data; None for a model that it could not build."""
    try:
        for recognises, library in _LIBRARIES.values():
            if recognises(model):
                with quiet(bars=True):
                    return json.loads(json.dumps(library.describe(model)))
    except Exception:  # an odd configuration must not stop the weights from being saved
        pass
    return None


def rebuild(description: dict[str, Any], *, trust: bool = False) -> nn.Module:
    """The architecture in eval mode, built offline. Its weights are arbitrary until they are loaded."""
    name = description.get("library") if isinstance(description, dict) else None
    if not isinstance(name, str) or name not in _LIBRARIES:
        raise ModelError(f"Cannot build a model of the library {name!r}. It may need a newer halka.")
    with loading("the saved architecture"), torch.random.fork_rng(devices=[]):
        return _LIBRARIES[name][1].rebuild(description, trust).eval()
