"""sentence-transformers' models as one module: the encoder, pooling, Dense layers and normalization."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from halka.errors import ModelError
from halka.models import hf
from halka.models.hub import loading, read_json
from halka.models.weights import read_weights


def _mean(states: Tensor, weights: Tensor, power: float = 1.0) -> Tensor:
    count = weights.sum(1).clamp(min=1e-9)
    return (states * weights).sum(1) / (count if power == 1 else count**power)


def _at(states: Tensor, positions: Tensor) -> Tensor:
    return states.gather(1, positions.expand(-1, -1, states.shape[-1])).squeeze(1)


# states (batch, tokens, width) and mask (batch, tokens, 1) -> (batch, width); either side may be padded
_POOLINGS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cls": lambda states, mask: _at(states, mask.argmax(1, keepdim=True)),
    "max": lambda states, mask: states.masked_fill(mask == 0, torch.finfo(states.dtype).min).amax(1),
    "mean": _mean,
    "mean_sqrt_len_tokens": lambda states, mask: _mean(states, mask, 0.5),
    "weightedmean": lambda states, mask: _mean(states, mask * mask.cumsum(1)),
    "lasttoken": lambda states, mask: _at(states, mask.cumsum(1).argmax(1, keepdim=True)),
}
# Older configurations have a flag for each mode. The results are joined in this order.
FLAGS = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
_ACTIVATIONS = {cls.__name__: cls for cls in (nn.Identity, nn.Tanh, nn.ReLU, nn.GELU, nn.SiLU, nn.Sigmoid)}


def pooled(states: Tensor, mask: Tensor, modes: list[str]) -> Tensor:
    vectors = [_POOLINGS[mode](states, mask.unsqueeze(-1).to(states.dtype)) for mode in modes]
    return vectors[0] if len(vectors) == 1 else torch.cat(vectors, dim=-1)


class Normalize(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.normalize(x, dim=-1)


class Truncate(nn.Module):
    """The first values of each embedding, as Matryoshka models are used."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width

    def forward(self, x: Tensor) -> Tensor:
        return x[..., : self.width]


def _dense(step: dict[str, Any]) -> nn.Module:
    layers = nn.Sequential()
    layers.add_module("linear", nn.Linear(step["in_features"], step["out_features"], step["bias"]))
    layers.add_module("activation", _ACTIVATIONS[step["activation"]]())
    return layers


_STEPS: dict[str, Callable[[dict[str, Any]], nn.Module]] = {
    "Dense": _dense,
    "Normalize": lambda _: Normalize(),
    "Truncate": lambda step: Truncate(step["width"]),
}
_ROLES = {"query": ("query",), "passage": ("document", "passage", "corpus")}  # and their prompts' names
_ANY = None
_WHOLE = {"module_input_name": ["sentence_embedding"], "module_output_name": ["sentence_embedding"]}
# For each module, the settings that are honoured or change no output, with the values for which that is so.
# Any other setting that has a value is refused.
_SETTINGS: dict[str, dict[str, list[Any] | None]] = {
    "Transformer": {
        **dict.fromkeys(("max_seq_length", "do_lower_case", "unpad_inputs"), _ANY),
        **dict.fromkeys(("query_length", "document_length"), _ANY),  # for other calls than `encode`
        "transformer_task": ["feature-extraction", "sequence-classification"],
        "module_output_name": ["token_embeddings", "scores"],
        "modality_config": [
            {"text": {"method": "forward", "method_output_name": name}}
            for name in ("last_hidden_state", "logits")
        ],
    },
    "Pooling": dict.fromkeys(
        [
            *("embedding_dimension", "word_embedding_dimension", "include_prompt", "pooling_mode"),
            *(f"pooling_mode_{flag}" for flag in FLAGS),
        ],
        _ANY,
    ),
    "Dense": dict.fromkeys(("in_features", "out_features", "bias", "activation_function"), _ANY) | _WHOLE,
    "Normalize": {**_WHOLE},
}
_OWN_MODULE = "Wrap the model in a module of your own and give package.module:function."


class SentenceEmbedder(nn.Module):
    """Token ids (batch, tokens) in, embeddings (batch, width) out.

    `with_tokens`, it also gives each token's vector, for a library that does its own pooling.
    """

    with_tokens = False

    def __init__(self, encoder: Any, pooling: list[str], steps: list[dict[str, Any]]) -> None:
        super().__init__()
        unknown = set(pooling) - _POOLINGS.keys()
        if unknown or not pooling:
            raise ModelError(f"Pooling must be among {list(_POOLINGS)}, not {pooling}.")
        self.encoder, self.pooling, self.steps = encoder, pooling, steps
        self.head = nn.Sequential(*(_STEPS[step["type"]](step) for step in steps))

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, token_type_ids: Tensor | None = None
    ) -> Tensor | dict[str, Tensor]:
        mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        types = {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        states = self.encoder(input_ids=input_ids, attention_mask=mask, **types)[0]
        vectors = self.head(pooled(states, mask, self.pooling))
        return {"output": vectors, "last_hidden_state": states} if self.with_tokens else vectors


def is_sentence_transformer(model: object) -> bool:
    """Any model of that library, cross-encoders included."""
    packages = (cls.__module__.partition(".")[0] for cls in type(model).__mro__)
    return isinstance(model, nn.Module) and "sentence_transformers" in packages


def save_sentence_transformer(model: Any, folder: Path) -> str:
    """Its files say all that it does to a text, so halka reads those. Returns its name."""
    name = getattr(model.model_card_data, "base_model", None) or type(model).__name__
    with loading(name):
        model.save_pretrained(str(folder), create_model_card=False)
    return name


def modules_of(folder: Path) -> list[tuple[str, Path]]:
    """The types and folders in modules.json. Another library's type keeps its whole name."""
    with loading(str(folder / "modules.json")):
        listed = [(entry["type"], folder / entry["path"]) for entry in read_json(folder / "modules.json", [])]
    return [(x.rpartition(".")[2] if x.startswith("sentence_transformers.") else x, at) for x, at in listed]


def is_embedder(folder: Path, name: str) -> bool:
    """False for a folder that transformers alone loads whole. Refuses what neither would answer like."""
    modules = modules_of(folder)
    kinds = [kind for kind, _ in modules]
    pools = kinds[:2] == ["Transformer", "Pooling"] and set(kinds[2:]) <= {"Dense", "Normalize"}
    if modules and not pools and not (modules == [("Transformer", folder)] and _is_cross_encoder(folder)):
        raise ModelError(
            f"{name} is made of {kinds}; halka loads a Transformer and Pooling, then Dense and Normalize. "
            + _OWN_MODULE
        )
    for kind, path in modules:
        for setting, value in _settings_of(kind, path).items():
            allowed = _SETTINGS[kind].get(setting, [])
            if value and allowed is not _ANY and value not in allowed and not _is_harmless(value):
                raise ModelError(
                    f"The {kind} of {name} has {setting}={value!r}, which halka cannot follow. {_OWN_MODULE}"
                )
    return pools


def _is_cross_encoder(folder: Path) -> bool:
    return _settings_of("Transformer", folder).get("transformer_task") == "sequence-classification"


def _is_harmless(value: Any) -> bool:
    """Arguments for a loader that say only whether code may run, which --trust decides."""
    return isinstance(value, dict) and value.keys() == {"trust_remote_code"}


def _settings_of(kind: str, folder: Path) -> dict[str, Any]:
    # Old models name the Transformer's file after their family.
    pattern = "sentence_*_config.json" if kind == "Transformer" else "config.json"
    return next((read_json(path) for path in sorted(folder.glob(pattern))), {})


def load(folder: Path, name: str, trust: bool) -> SentenceEmbedder:
    """`is_embedder` has accepted the folder."""
    modules = modules_of(folder)
    with loading(name):
        pooling = _settings_of(*modules[1])
        if not pooling.get("include_prompt", True) and text_settings(folder)["prompt"]:
            raise ModelError(f"{name} leaves its prompt out of the pooling, which halka cannot do.")
        encoder = hf.load(modules[0][1], name, trust, encoder_only=True)
        steps = [_step(kind, path, name) for kind, path in modules[2:]]
        if width := _overall(folder).get("truncate_dim"):
            steps.append({"type": "Truncate", "width": width})
        model = SentenceEmbedder(encoder, pooling_of(modules), steps)
        for layer, (kind, path) in zip(model.head, modules[2:], strict=False):
            if kind == "Dense":
                layer.load_state_dict(read_weights(path, trust))
    return model.eval()


def pooling_of(modules: list[tuple[str, Path]]) -> list[str]:
    """The mean, unless they say otherwise, as in sentence-transformers."""
    settings = next((_settings_of(kind, path) for kind, path in modules if kind == "Pooling"), {})
    flagged = [mode for flag, mode in FLAGS.items() if settings.get(f"pooling_mode_{flag}")]
    modes = settings.get("pooling_mode") or flagged or "mean"
    return [modes] if isinstance(modes, str) else modes


def _step(kind: str, folder: Path, name: str) -> dict[str, Any]:
    if kind != "Dense":
        return {"type": kind}
    config = _settings_of(kind, folder)
    activation = config.get("activation_function", "Tanh").rsplit(".", 1)[-1]
    if activation not in _ACTIVATIONS:
        raise ModelError(f"{name} has a kind of Dense layer that halka cannot load: {config}.")
    sizes = {side: config[side] for side in ("in_features", "out_features")}
    return {"type": kind, **sizes, "bias": config.get("bias", True), "activation": activation}


def _overall(folder: Path) -> dict[str, Any]:
    return read_json(folder / "config_sentence_transformers.json", {})


def library_files(folder: Path, pools: bool) -> dict[str, Any]:
    """The settings of sentence-transformers that hold for an exported file as they are, by file name."""
    names = ["config_sentence_transformers.json"]
    if not pools and all(kind != "Dense" for kind, _ in modules_of(folder)):
        names += ["modules.json", "sentence_bert_config.json", "1_Pooling/config.json"]
    return {name: read_json(folder / name) for name in names if (folder / name).is_file()}


def activation_of(folder: Path, config: dict[str, Any], name: str) -> Literal["sigmoid"] | None:
    """What a cross-encoder applies to its logits. Each release of its library stores that elsewhere."""
    places = _overall(folder), config.get("sentence_transformers") or {}
    named = [*(x.get("activation_fn") for x in places), config.get("sbert_ce_default_activation_function")]
    kind = next(filter(None, named), "Identity").rpartition(".")[2]
    if kind not in ("Identity", "Sigmoid"):
        raise ModelError(f"{name} has the activation {kind}, which halka cannot follow. {_OWN_MODULE}")
    return "sigmoid" if kind == "Sigmoid" else None


def text_settings(folder: Path) -> dict[str, Any]:
    """How sentence-transformers treats a text before its tokenizer sees it."""
    encoder, overall = _settings_of(*modules_of(folder)[0]), _overall(folder)
    prompts = overall.get("prompts") or {}
    by_role = {role: next(filter(None, map(prompts.get, names)), "") for role, names in _ROLES.items()}
    return {
        "prompt": prompts.get(overall.get("default_prompt_name")) or "",
        "prompts": by_role if any(by_role.values()) else {},
        "lower_case": bool(encoder.get("do_lower_case")),
        "max_length": encoder.get("max_seq_length"),
    }


def describe(model: SentenceEmbedder) -> dict[str, Any]:
    encoder = hf.describe(model.encoder)
    return {"library": "embedding", "encoder": encoder, "pooling": model.pooling, "steps": model.steps}


def rebuild(description: dict[str, Any], trust: bool) -> SentenceEmbedder:
    encoder = hf.rebuild(description["encoder"], trust)
    return SentenceEmbedder(encoder, description["pooling"], description["steps"])
