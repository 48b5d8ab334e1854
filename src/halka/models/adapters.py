"""A LoRA adapter's folder as a model: its base, with the adapter merged in by PEFT."""

from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from halka.errors import ModelError, brief, require
from halka.models import hf
from halka.models.hub import ADAPTER_CONFIG, ADAPTER_WEIGHTS, loading, read_json
from halka.models.weights import check_trained

_CLASSES = {  # by PEFT's name for a task
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}
_PREFIX = "base_model.model."
_HEADS = "classifier.weight", "classifier.out_proj.weight", "score.weight"


def is_adapter(folder: Path) -> bool:
    return (folder / ADAPTER_CONFIG).is_file()


def base_of(folder: Path, name: str) -> str:
    """The name or path of the model that the adapter was trained on."""
    settings = read_json(folder / ADAPTER_CONFIG)
    base = settings.get("base_model_name_or_path") if isinstance(settings, dict) else None
    if not base or not isinstance(base, str):
        raise ModelError(
            f'The {ADAPTER_CONFIG} of {name} names no base model. Set "base_model_name_or_path".'
        )
    return str(folder / base) if (folder / base).is_dir() else base


def load(folder: Path, base: Path, name: str, trust: bool) -> Any:
    """In float32. The adapter may bring a head of its own, and more tokens."""
    peft, transformers = require("peft", "text"), require("transformers", "text")
    settings, shapes = read_json(folder / ADAPTER_CONFIG), _shapes(folder, name)
    hf.check_settings(read_json(base / "config.json", {}), f"The base of {name}", trust)
    with loading(name):
        own = folder if (folder / "config.json").is_file() else base  # which then has the labels' names
        config = transformers.AutoConfig.from_pretrained(base, trust_remote_code=trust)
        config.id2label = (
            transformers.AutoConfig.from_pretrained(own, trust_remote_code=False).id2label
            if own != base
            else config.id2label
        )
        if (labels := next((shapes[key][0] for key in _HEADS if key in shapes), None)) not in (
            None,
            config.num_labels,
        ):
            config.num_labels = labels
        kind = _CLASSES.get(settings.get("task_type") or "")
        named = (settings.get("auto_mapping") or {}).get("base_model_class") or (
            config.architectures or [""]
        )[0]
        model_class = getattr(transformers, kind) if kind else hf.own_class(transformers, named)
        model, report = model_class.from_pretrained(
            base,
            config=config,
            dtype=torch.float32,
            trust_remote_code=trust,
            weights_only=True,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
        _grow(model, shapes)
        paths = {path for path, _ in model.named_modules()} | {path for path, _ in model.named_parameters()}
        if strange := next(
            (
                key
                for key in shapes
                if ".lora_" in key and key.partition(".lora_")[0] not in paths and ".experts" not in key
            ),
            None,
        ):
            raise ModelError(
                f"{name} adapts {strange.partition('.lora_')[0]}, and its base has no such layer."
            )
        adapted = peft.PeftModel.from_pretrained(model, str(folder), torch_device="cpu")
        if adapted.active_peft_config.is_prompt_learning:
            raise ModelError(f"{name} is a learned prompt, which cannot be merged into its base's weights.")
        _untie_if_adapted(model)
        model = adapted.merge_and_unload(safe_merge=True)
    absent = {*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])} - shapes.keys()
    check_trained(name, absent)
    model.config.architectures = [type(model).__name__]
    vars(model).pop("peft_config", None)
    hf.drop_cache(model)
    return model.requires_grad_().eval()


def _shapes(folder: Path, name: str) -> dict[str, list[int]]:
    """Of the adapter's tensors, by their paths in the model."""
    try:
        with safe_open(folder / ADAPTER_WEIGHTS, "pt") as file:
            return {key.removeprefix(_PREFIX): file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118
    except (SafetensorError, OSError) as error:
        raise ModelError(
            f"The {ADAPTER_WEIGHTS} of {name} is missing or damaged ({brief(error)})."
        ) from error


def _grow(model: Any, shapes: dict[str, list[int]]) -> None:
    """To the tokens of an embedding that was saved with the adapter."""
    table = model.get_input_embeddings() if model.main_input_name == "input_ids" else None
    path = next((path for path, module in model.named_modules() if module is table), None)
    shape = shapes.get(f"{path}.weight") or shapes.get(f"{path}.base_layer.weight")
    if table is not None and shape and shape[0] != len(table.weight):
        model.resize_token_embeddings(shape[0], mean_resizing=False)


def _untie_if_adapted(model: Any) -> None:
    """Merging into one user of a tied weight would change the other too."""
    users: dict[torch.Tensor, list[str]] = {}
    for path, parameter in model.named_parameters(remove_duplicate=False):
        users.setdefault(parameter, []).append(path)
    for parameter, paths in users.items():
        for path in (path for path in paths if len(paths) > 1 and path.endswith(".base_layer.weight")):
            model.get_submodule(path.removesuffix(".weight")).weight = torch.nn.Parameter(
                parameter.detach().clone()
            )
            model.config.tie_word_embeddings = False
