"""Keeping transformers from opening a compressed model as a random one.

`from_pretrained` builds the architecture afresh, and fills what it cannot match at random, with only a log
line to say so. So no folder may hold both a config.json and compressed weights under transformers' names.
"""

import json
import os
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from halka.checkpoint.write import CHECKPOINT, save_checkpoint
from halka.errors import CheckpointError
from halka.layers import manifest_of, stores_of

HUB_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
# transformers takes this setting for the name of a file, and quotes it when it refuses.
_REFUSAL = {"transformers_weights": "none: this model is compressed. Use halka.save, and halka.load"}


def guard_save_pretrained(model: nn.Module, trainable: bool = False) -> nn.Module:
    """Give a compressed model, and the transformers models inside it, a `save_pretrained` that is safe."""
    manifest = manifest_of(model)
    if not (manifest.edits or manifest.made_plain or any(map(stores_of, model.modules()))):
        return model
    for module in model.modules():
        vars(module).pop("save_pretrained", None)
        if hasattr(type(module), "save_pretrained") and hasattr(module, "config"):
            # `Trainer` resumes from transformers' own files, and a part of a model has no checkpoint.
            save = _save_marked if trainable or module is not model else _save_checkpoint
            vars(module)["save_pretrained"] = partial(save, module)
    return model


def _save_checkpoint(model: Any, save_directory: str | os.PathLike[str], **options: Any) -> None:
    if options.get("push_to_hub"):
        raise CheckpointError("A compressed model is saved to a folder. Upload that, or use push_to_hub().")
    folder = Path(save_directory)
    if taken := next((name for name in HUB_WEIGHTS if (folder / name).exists()), None):
        raise CheckpointError(
            f"{folder} holds {taken}, which from_pretrained would take for this model. Use another folder."
        )
    save_checkpoint(model, folder / CHECKPOINT)
    model.config.save_pretrained(folder)


def _save_marked(model: Any, save_directory: str | os.PathLike[str], **options: Any) -> None:
    type(model).save_pretrained(model, save_directory, **options)
    if (config := Path(save_directory, "config.json")).is_file():  # only the main process writes it
        config.write_text(json.dumps(json.loads(config.read_bytes()) | _REFUSAL, indent=2), encoding="utf-8")
