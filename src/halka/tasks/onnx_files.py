"""The Task of an ONNX file: by its inputs alone, or by the hub folder that it lies in."""

from functools import partial
from pathlib import Path

from torch import nn

from halka.errors import ModelError
from halka.layers import name_some
from halka.lifting import Ports
from halka.lifting.examples import fillers
from halka.models import embedding, hub
from halka.tasks.generic import Generic
from halka.tasks.inputs import Modality, ModelInputs
from halka.tasks.processors import (
    TOKENS,
    AudioProcessor,
    ImageProcessor,
    Plain,
    Processor,
    Tokenizer,
    load_image_processor,
    load_tokenizer,
)
from halka.tasks.speech_recognition import SpeechRecognition
from halka.tasks.table import recognised
from halka.tasks.task import GENERATION_FILE, Task

_FROM_A_TOKENIZER = {TOKENS, "attention_mask", "token_type_ids"}
_USUAL_POSITIONS = 512


def file_in(folder: Path, name: str) -> Path | None:
    """The ONNX file of a folder that has no other weights."""
    names = [str(path.relative_to(folder).as_posix()) for path in (*folder.glob("*"), *folder.glob("onnx/*"))]
    if hub.weights_among(names) or not (found := sorted(x for x in names if x.endswith(".onnx"))):
        return None
    if (chosen := hub.onnx_among(found)) is None:
        raise ModelError(f"{name} holds several ONNX files: {name_some(found)}. Give one of them.")
    return folder / chosen


def folder_of(path: Path) -> Path:
    """Where a file's settings would be."""
    below = path.parent.name == "onnx" and not path.with_name("config.json").is_file()
    return path.parent.parent if below else path.parent


def plain_for(ports: Ports) -> Plain:
    first, port = next(iter(ports.items()))
    grey = len(shape := port.shape or []) == 4 and shape[1] == 1
    return Plain(first, integers=not all(each.is_float for each in ports.values()), grey=grey)


def onnx_task(model: nn.Module, ports: Ports, path: Path, trust: bool = False) -> Task:
    """`model` stands for the file at `path`."""
    found = ModelInputs(model, path.name, "array", plain_for(ports), list(ports), len(ports), ports=ports)
    folder = folder_of(path)
    config = hub.read_json(folder / "config.json")
    if not (isinstance(config, dict) and "model_type" in config):
        return Generic.of(found)
    classes = config.get("architectures") or [""]
    if (fed := _processor(folder, config, ports, trust)) is None:
        return Generic.of(found)
    (found.modality, found.processor), found.config = fed, config
    found.generation = hub.read_json(folder / GENERATION_FILE)
    modules = embedding.modules_of(folder)
    bare = classes[0].endswith("Model") and not classes[0].endswith("LMHeadModel")
    if found.modality == "text" and (len(modules) > 1 or bare):
        found.pooling = embedding.pooling_of(modules)
    return recognised(found, classes)


def _processor(folder: Path, config: dict, ports: Ports, trust: bool) -> tuple[Modality, Processor] | None:
    """If the folder has one, and it makes all the file's inputs."""
    has_tokenizer, has_extractor = (any(folder.glob(f"{x}*.json")) for x in ("tokenizer", "preprocessor"))
    classes = config.get("architectures") or ()
    if has_tokenizer and TOKENS in ports and ports.keys() <= _FROM_A_TOKENIZER | fillers(ports, 1, 1).keys():
        positions = config.get("max_position_embeddings") or config.get("n_positions") or _USUAL_POSITIONS
        positions = ports[TOKENS].fixed_length or positions
        return "text", Tokenizer(partial(load_tokenizer, folder, trust), positions, source=folder)
    if has_extractor and "pixel_values" in ports and ports.keys() <= {"pixel_values", "pixel_mask"}:
        return "image", ImageProcessor(partial(load_image_processor, folder, trust), folder)
    if has_extractor and SpeechRecognition.hears(classes, next(iter(ports)), generates=False):
        return "audio", AudioProcessor(folder, trust)
    return None
