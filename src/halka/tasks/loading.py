"""The three ways to a Task: from a name or path, from a module, and from an output folder."""

import copy
import inspect
import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from halka.checkpoint import checkpoint_in, read_plan
from halka.errors import ModelError
from halka.lifting import OnnxModel, Ports, is_onnx, lift
from halka.models import adapters, embedding, hf, hub, own, timm_models
from halka.tasks.classification import ImageClassification
from halka.tasks.generating import Generating
from halka.tasks.generic import Generic
from halka.tasks.inputs import Modality, ModelInputs
from halka.tasks.onnx_files import file_in, folder_of, onnx_task, plain_for
from halka.tasks.processors import (
    AudioProcessor,
    ImageProcessor,
    Plain,
    Processor,
    TimmTransform,
    Tokenizer,
    load_image_processor,
    load_tokenizer,
)
from halka.tasks.speech_recognition import SpeechRecognition
from halka.tasks.table import TASKS, recognised
from halka.tasks.task import GENERATION_FILE, OPTIONAL_FIELDS, SAVED_FIELDS, TASK_FILE, VERSION, Task

_MODALITIES: dict[str, Modality] = {"input_ids": "text", "pixel_values": "image"}
_PREPROCESSING = "tokenizer_config.json", "preprocessor_config.json", "processor_config.json"
_FILE_SUFFIXES = {".pt", ".pth", ".pt2", ".bin", ".ckpt", ".onnx", ".safetensors", ".gguf", ".py", ".pkl"}


OpenOnnx = Callable[[Path], tuple[nn.Module, Ports]]


def lifted(path: Path) -> tuple[nn.Module, Ports]:
    model = lift(path)
    return model, model.lifted.ports


def load_task(source: str | os.PathLike[str], *, trust: bool = False, open_onnx: OpenOnnx = lifted) -> Task:
    """Load a hub name, a folder, a `package.module:function` or a file, in float32 and eval mode.

    `open_onnx` gives the module that stands for an ONNX file.
    """
    name = os.fspath(source)
    path = Path(os.path.expanduser(name))
    if folder := locate(name, trust):
        task = _from_folder(folder, name, trust, open_onnx)
        task.name = title_of(name)
    elif os.path.isfile(path) and is_onnx(path):
        task = _from_onnx(path, trust, open_onnx)
    elif os.path.isfile(path):
        task = task_for(own.load_file(path, trust))
        task.name = path.name
    else:
        task = _from_function(name, open_onnx)
    return task


def title_of(name: str) -> str:
    """What a report calls a hub model or a folder."""
    path = Path(os.path.expanduser(name))
    return path.resolve().name if os.path.isdir(path) else name


def locate(name: str, trust: bool, weights: bool = True) -> Path | None:
    """The folder that `name` is, or that a hub model is fetched into. None for a file or a function."""
    path = Path(os.path.expanduser(name))
    if name and os.path.isdir(path):
        return path
    if os.path.isfile(path) or (own.FUNCTION.fullmatch(name) and not name.startswith("hf_hub:")):
        return None
    return _from_hub(name, trust, weights)


def task_for(model: nn.Module) -> Task:
    """The Task of a module, which is left as it is. A tokenizer is looked for only when it is needed."""
    if isinstance(model, OnnxModel):
        return _from_onnx(model.lifted.path, False, lambda _: (model, model.lifted.ports))
    if timm_models.is_timm(model):
        return _timm_task(model)
    encoder: Any = model.encoder if isinstance(model, embedding.SentenceEmbedder) else model
    if hf.is_hf(encoder):
        task = hf_task(model, encoder, source := encoder.config.name_or_path, trust=False)
        return _with_text_settings(task, Path(source)) if source and encoder is not model else task
    arguments, required = _arguments(model)
    return Generic(model, type(model).__name__, "array", _plain(model), arguments, required)


def is_output_folder(folder: str | os.PathLike[str]) -> bool:
    """Whether `save_assets` wrote to this folder."""
    return os.path.isfile(Path(folder, TASK_FILE))


def load_assets(folder: str | os.PathLike[str], model: nn.Module, *, trust: bool = False) -> Task:
    """The Task that `save_assets` wrote to `folder`, around `model`. Nothing is downloaded."""
    path = Path(folder, TASK_FILE)
    saved = hub.read_json(path)
    if saved is None:
        raise ModelError(f"{folder} is not an output of halka compress: it has no {TASK_FILE}.")
    with hub.loading(str(path)):
        if saved["version"] > VERSION:
            raise ModelError(f"{folder} was written by a newer halka. Upgrade halka to open it.")
        processor = _restore(saved["processor"], saved["modality"], Path(folder), trust)
        fields = {name: saved[name] for name in SAVED_FIELDS}
        fields |= {name: saved.get(name) for name in OPTIONAL_FIELDS}
        if (kind := TASKS.get(fields.pop("kind"))) is None:
            raise ModelError(f"{folder} is for a task that this halka does not know. Upgrade halka.")
        task = kind(model, processor=processor, config=hub.read_json(Path(folder, "config.json")), **fields)
        task.generation = _generation_in(Path(folder)) if task.decoder_start is not None else None
    if isinstance(processor, Plain) and processor.source:
        processor.load = partial(_saved_function, own.with_place(processor.source, task.origin), trust)
    if kind is Generic:  # its own task may be newer than the folder
        task = recognised(task, ())
    return task


def _generation_in(folder: Path) -> dict[str, Any] | None:
    """An older folder has the settings only in its checkpoint."""
    if (folder / GENERATION_FILE).is_file() or not checkpoint_in(folder).is_file():
        return hub.read_json(folder / GENERATION_FILE)
    return (read_plan(checkpoint_in(folder)).get("ledger", {}).get("origin") or {}).get("generation")


def _restore(saved: dict[str, Any] | None, modality: str, folder: Path, trust: bool) -> Processor:
    source: str | Path = folder if saved else ""
    settings = dict(saved or ({"type": "tokenizer", "max_length": 512} if modality == "text" else {}))
    builders: dict[str, Callable[..., Processor]] = {
        "tokenizer": partial(Tokenizer, partial(load_tokenizer, source, trust)),
        "image-processor": partial(ImageProcessor, partial(load_image_processor, source, trust)),
        "audio-processor": partial(AudioProcessor, source, trust),
        "timm": TimmTransform,
        "plain": Plain,
    }
    return builders[settings.pop("type", f"{modality}-processor")](**settings)


def _saved_function(source: str, trust: bool) -> Callable[[Any], Any]:
    if not trust:
        raise hub.needs_trust(f"This folder's preprocessing imports and runs {source}")
    _, preprocess = own.call(source)
    if preprocess is None:
        raise ModelError(f"{source} no longer returns the preprocessing that this model was made with.")
    return preprocess


def _from_hub(name: str, trust: bool, weights: bool) -> Path:
    for prefix in ("hf-hub:", "hf_hub:", "https://huggingface.co/"):
        name = name.removeprefix(prefix)
    if not hub.NAME.fullmatch(name) or Path(name).suffix.lower() in _FILE_SUFFIXES:
        raise ModelError(f"There is no file or folder {name!r}, and it is not a model's name on the hub.")
    try:
        return hub.fetch(name, weights, trust)
    except ModelError:
        if "/" in name or not (full_name := timm_models.hub_name(name)):
            raise
    return hub.fetch(full_name, weights, trust)


def _from_folder(folder: Path, name: str, trust: bool, open_onnx: OpenOnnx) -> Task:
    if is_output_folder(folder):
        raise ModelError(f"{name} is an output of halka compress. Start from the original model.")
    if file := file_in(folder, name):
        return _from_onnx(file, trust, open_onnx)
    config = hub.read_json(folder / "config.json")
    if adapters.is_adapter(folder):
        return _from_adapter(folder, name, trust)
    if embedding.is_embedder(folder, name):
        embedder = embedding.load(folder, name, trust)
        task = hf_task(embedder, embedder.encoder, embedding.modules_of(folder)[0][1], trust)
    elif isinstance(config, dict) and "architecture" in config:
        task = _timm_task(timm_models.load(folder, name, config, trust))
    elif isinstance(config, dict) and "model_type" in config:
        model = hf.load(folder, name, trust)
        if {"input_ids", "pixel_values"} <= set(_arguments(model)[0]) and not model.can_generate():
            raise ModelError(
                f"{name} takes text and images together. Return the tower that you want from a function, "
                "and give package.module:function."
            )
        task = hf_task(model, model, folder, trust)
    else:
        raise ModelError(
            f"{name} has no config.json of a transformers or timm model. "
            "For a model of your own, give package.module:function."
        )
    return _with_text_settings(task, folder)


def _from_adapter(folder: Path, name: str, trust: bool) -> Task:
    """Its tokenizer or processor is its own if it has one, or else its base's."""
    if embedding.modules_of(folder):
        raise ModelError(
            f"{name} is a sentence-transformers adapter. Merge it into its model, and save that."
        )
    try:
        base = locate(base_name := adapters.base_of(folder, name), trust)
    except ModelError as error:
        raise ModelError(f"{name} is an adapter, and needs its base model. {error}") from error
    if base is None or adapters.is_adapter(base) or not (base / "config.json").is_file():
        raise ModelError(f"{name} is an adapter, and its base {base_name} is no whole transformers model.")
    model = adapters.load(folder, base, name, trust)
    source = folder if any((folder / file).is_file() for file in _PREPROCESSING) else base
    model.config.name_or_path = str(source)
    return hf_task(model, model, source, trust)


def _from_onnx(path: Path, trust: bool, open_onnx: OpenOnnx) -> Task:
    task = onnx_task(*open_onnx(path), path, trust)
    return _with_text_settings(task, folder_of(path)) if task.config else task


def _with_text_settings(task: Task, folder: Path) -> Task:
    if isinstance(task.processor, Tokenizer) and embedding.modules_of(folder):
        settings = embedding.text_settings(folder)
        own = settings.pop("max_length")
        longest = own or task.processor.max_length
        task.processor = replace(task.processor, max_length=longest, own_length=bool(own), **settings)
    pools = isinstance(task.model, embedding.SentenceEmbedder)
    task.library_files = embedding.library_files(folder, pools)
    if not pools:
        task.activation = embedding.activation_of(folder, task.config or {}, task.name)
    return task


def _from_function(source: str, open_onnx: OpenOnnx) -> Task:
    given, preprocess = own.call(source)
    task = _from_onnx(given, False, open_onnx) if isinstance(given, Path) else task_for(given)
    hf.drop_cache(model := task.model)
    task.name, task.origin = own.without_place(source)
    if preprocess is None:
        return task
    from_transformers = type(preprocess).__module__.startswith("transformers.")
    if from_transformers and hasattr(preprocess, "model_max_length"):
        length = task.processor.max_length if isinstance(task.processor, Tokenizer) else 512
        task.processor, task.modality = Tokenizer(lambda _: copy.deepcopy(preprocess), length), "text"
    elif from_transformers:
        task.processor, task.modality = ImageProcessor(lambda: preprocess), "image"
    else:
        plain = plain_for(task.ports) if task.ports else _plain(model)
        task.processor = replace(plain, source=task.name, load=lambda: preprocess)
        if hf.is_hf(model):  # its task may need a tokenizer
            task = recognised(task, hf.lineage(model))
    return task


def _timm_task(model: nn.Module) -> Task:
    labels = timm_models.class_names(model)
    description = timm_models.describe(model)
    name, transform = description["architecture"], TimmTransform(timm_models.data_config(model))
    config = {"architecture": name, "model_args": description["arguments"]}
    config["pretrained_cfg"] = description["settings"] | transform.config
    kind = ImageClassification if labels else Generic
    return kind(model, name, "image", transform, ["x"], labels=labels, config=config)


def hf_task(model: nn.Module, core: Any, source: str | Path, trust: bool) -> Task:
    """`core` is the transformers model: `model` itself, or the encoder inside an embedding model."""
    main = core.main_input_name
    taken = _arguments(core)[0]
    arguments = [main, *(n for n in _arguments(model)[0] if n in taken and n not in (main, "labels"))]
    modality = _MODALITIES.get(main, "array")
    processor: Processor = Plain(main, integers=True)
    if modality == "text":
        processor = Tokenizer(partial(load_tokenizer, source, trust), hf.max_length(core), source=source)
    elif modality == "image":
        processor = ImageProcessor(partial(load_image_processor, source, trust), source)
    elif SpeechRecognition.hears(hf.lineage(core), main, core.can_generate()):
        processor, modality = AudioProcessor(source, trust), "audio"
    name = str(source) if hub.NAME.fullmatch(str(source)) and not os.path.isdir(source) else Path(source).name
    found = ModelInputs(model, name or type(model).__name__, modality, processor, arguments)
    found.config, found.generation = hf.plain_config(core.config), hf.generation_settings(core)
    task = recognised(found, hf.lineage(core))
    if isinstance(task, Generic | Generating) and "decoder_input_ids" in arguments:
        task.decoder_start = hf.decoder_start(core)
    return task


def _plain(model: nn.Module) -> Plain:
    layers = list(model.modules())
    convolution = next((layer for layer in layers if isinstance(layer, nn.Conv2d)), None)
    return Plain(
        _arguments(model)[0][0],
        integers=any(isinstance(layer, nn.Embedding | nn.EmbeddingBag) for layer in layers),
        grey=convolution is not None and convolution.in_channels == 1,
    )


def _arguments(model: nn.Module) -> tuple[list[str], int]:
    """The names that `forward` takes, and how many of them it needs."""
    try:
        parameters = list(inspect.signature(model.forward).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    packed = [f"{p.name}_0" for p in parameters if p.kind is p.VAR_POSITIONAL]
    return [p.name for p in named] or packed or ["x"], max(1, sum(p.default is p.empty for p in named))
