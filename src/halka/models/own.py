"""The user's own models: a function that returns one, or a file that holds one."""

import hashlib
import importlib
import os
import pickle
import re
import sys
import zipfile
from collections.abc import Callable
from contextlib import suppress
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

from halka.errors import HalkaError, ModelError, brief
from halka.files import cache_folder, staged_file
from halka.layers import uncompiled
from halka.layers.surgery import check_unscripted
from halka.lifting import is_onnx
from halka.models.hub import loading, needs_trust

FUNCTION = re.compile(r"(?P<module>.+\.py|[\w.]{2,}|[a-z]):(?P<function>[^\W\d][\w.]*)")
_WRITE_A_FUNCTION = (
    "Write a function that builds the model, loads these weights and returns it, say build() in "
    "my_model.py, and give my_model:build."
)
_FROM_PYTORCH = (
    "halka starts from a PyTorch or ONNX model: give its hub name, folder, file or package.module:function."
)
_DIRECTIONS = {
    ".gguf": f"is a GGUF file. {_FROM_PYTORCH}",
    ".tflite": f"is a TensorFlow Lite file. {_FROM_PYTORCH}",
    ".safetensors": f"holds weights without an architecture. {_WRITE_A_FUNCTION}",
    ".py": "is a Python file. Add the name of the function that returns the model, as in my_model:build.",
}
_PLACES = "functions"  # in the cache
_PICKLES = {".pt", ".pth", ".pt2", ".bin", ".ckpt", ".pkl", ".tar"}


def call(source: str) -> tuple[nn.Module | Path, Callable[[Any], Any] | None]:
    """The model or ONNX file that `package.module:function` returns, and any preprocessing beside it."""
    module, function = source.rsplit(":", 1)
    folder, file = Path.cwd(), Path(os.path.expanduser(module)).resolve() if module.endswith(".py") else None
    if file:
        folder, module = file.parent, file.stem
    _make_importable(folder)
    try:
        imported = importlib.import_module(module)
        if file:
            _check_origin(imported, file)
        result = reduce(getattr, function.split("."), imported)
        result = result if isinstance(result, nn.Module) else result()  # type: ignore[operator]
    except HalkaError:
        raise
    except Exception as error:
        raise ModelError(f"Cannot get a model from {source} in {folder}: {brief(error)}") from error
    model, preprocess = result if isinstance(result, tuple) and len(result) == 2 else (result, None)
    if not (isinstance(model, nn.Module) or is_onnx(model)) or not (
        preprocess is None or callable(preprocess)
    ):
        raise ModelError(
            f"{source} must return an nn.Module or the path of an ONNX file, alone or in a pair (model, "
            f"preprocess), not {type(result).__name__}."
        )
    if not isinstance(model, nn.Module):
        return Path(model).expanduser(), preprocess
    check_unscripted(model := uncompiled(model))
    model.float().eval()
    return model, preprocess


def without_place(source: str) -> tuple[str, str | None]:
    """What an output folder may say of a function; and, if that lacks its file's place, the key to it.

    The place stays in this user's cache, so the folder works as before here, and tells nothing elsewhere.
    """
    module, function = source.rsplit(":", 1)
    file = Path(os.path.expanduser(module))
    if not module.endswith(".py") or not (file.anchor or ".." in file.parts):
        return source.replace(os.sep, "/"), None
    key = hashlib.sha256(os.fsencode(file.resolve()) + file.read_bytes()).hexdigest()[:32]
    with suppress(HalkaError), staged_file(cache_folder() / _PLACES / key) as scratch:
        scratch.write_bytes(os.fsencode(file.resolve()))
    return f"{file.name}:{function}", key


def with_place(source: str, key: str | None) -> str:
    """Undo `without_place`. Where the key is not known, the file is looked for in the current folder."""
    with suppress(OSError):
        if key and key.isalnum() and os.path.isfile(file := (cache_folder() / _PLACES / key).read_bytes()):
            return f"{os.fsdecode(file)}:{source.rsplit(':', 1)[1]}"
    return source


def _check_origin(module: ModuleType, file: Path) -> None:
    """Python imports by name, and would pass another folder's file off as this one."""
    if not file.is_file():
        raise ModelError(f"There is no file {file}.")
    if not ((found := getattr(module, "__file__", None)) and file.samefile(found)):
        raise ModelError(
            f"Cannot import {file}: the name '{module.__name__}' is taken by {found or 'Python'}. "
            "Rename the file."
        )


def load_file(path: Path, trust: bool) -> nn.Module:
    """A whole model from `torch.save` or `torch.export.save`; directions for any other file."""
    suffix = path.suffix.lower()
    if suffix in (".safetensors", ".bin", ".json") and (path.parent / "config.json").is_file():
        raise ModelError(f"{path} is one file of a model. Give its folder: {path.parent}")
    if suffix not in _PICKLES:
        raise ModelError(f"{path} {_DIRECTIONS.get(suffix, f'is not a model. {_FROM_PYTORCH}')}")
    if _is_torchscript(path):
        raise ModelError(f"{path} is TorchScript, whose layers cannot be replaced. {_FROM_PYTORCH}")
    if not trust and (suffix == ".pt2" or not _holds_only_tensors(path)):
        raise needs_trust(f"Loading {path} unpickles it, which can run any code")
    content = None
    if trust:
        _make_importable(Path.cwd())  # a pickled module names its class, which must be importable
        with loading(str(path)):
            if suffix == ".pt2":
                return _as_module(torch.export.load(path))
            content = torch.load(path, map_location="cpu", weights_only=False)
    if isinstance(content, dict):
        content = content.get("model")
    if not isinstance(content, nn.Module):
        raise ModelError(f"{path} is a state dict: weights without an architecture. {_WRITE_A_FUNCTION}")
    content.float().eval()
    return content


def _as_module(program: torch.export.ExportedProgram) -> nn.Module:
    """The program without the wrapping that refuses `eval()`, keyword arguments and other batch sizes."""
    module = program.module(check_guards=False)
    module.graph.set_codegen(torch.fx.graph.CodeGen())
    return torch.fx.GraphModule(module, module.graph).eval()


def _make_importable(folder: Path) -> None:
    if os.fspath(folder) not in sys.path:
        sys.path.insert(0, os.fspath(folder))
    importlib.invalidate_caches()


def _is_torchscript(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with loading(str(path)), zipfile.ZipFile(path) as archive:
        return any(re.fullmatch(r"[^/]+/constants\.pkl", name) for name in archive.namelist())


def _holds_only_tensors(path: Path) -> bool:
    """Ask PyTorch's restricted unpickler, which builds tensors and containers and nothing else."""
    with loading(str(path)):
        try:
            torch.load(path, map_location="meta", weights_only=True)
        except pickle.UnpicklingError:
            return False
    return True
