"""sentence-transformers' models as one module: the encoder, pooling, Dense layers and normalization."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from halka.errors import ModelError
from halka.tasks.models import hf
from halka.tasks.models.hub import loading, read_json
from halka.tasks.models.weights import read_weights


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
_FLAGS = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
_ACTIVATIONS = {cls.__name__: cls for cls in (nn.Identity, nn.Tanh, nn.ReLU, nn.GELU, nn.SiLU, nn.Sigmoid)}


class Normalize(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.normalize(x, dim=-1)


def _dense(step: dict[str, Any]) -> nn.Module:
    layers = nn.Sequential()
    layers.add_module("linear", nn.Linear(step["in_features"], step["out_features"], step["bias"]))
    layers.add_module("activation", _ACTIVATIONS[step["activation"]]())
    return layers


_STEPS: dict[str, Callable[[dict[str, Any]], nn.Module]] = {
    "Dense": _dense,
    "Normalize": lambda _: Normalize(),
}


class SentenceEmbedder(nn.Module):
    """Token ids (batch, tokens) in, embeddings (batch, width) out."""

    def __init__(self, encoder: Any, pooling: list[str], steps: list[dict[str, Any]]) -> None:
        super().__init__()
        unknown = set(pooling) - _POOLINGS.keys()
        if unknown or not pooling:
            raise ModelError(f"Pooling must be among {list(_POOLINGS)}, not {pooling}.")
        self.encoder, self.pooling, self.steps = encoder, pooling, steps
        self.head = nn.Sequential(*(_STEPS[step["type"]](step) for step in steps))

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, token_type_ids: Tensor | None = None
    ) -> Tensor:
        mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        types = {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        states = self.encoder(input_ids=input_ids, attention_mask=mask, **types)[0]
        pooled = [_POOLINGS[mode](states, mask.unsqueeze(-1).to(states.dtype)) for mode in self.pooling]
        return self.head(pooled[0] if len(pooled) == 1 else torch.cat(pooled, dim=-1))


def modules_of(folder: Path) -> list[tuple[str, Path]]:
    """The types and folders in modules.json, if it describes an embedding model."""
    with loading(str(folder / "modules.json")):
        listed = read_json(folder / "modules.json", [])
        modules = [(entry["type"].rsplit(".", 1)[-1], folder / entry["path"]) for entry in listed]
    return modules if any(kind == "Pooling" for kind, _ in modules) else []


def load(folder: Path, name: str, trust: bool) -> SentenceEmbedder:
    modules = modules_of(folder)
    kinds = [kind for kind, _ in modules]
    if kinds[:2] != ["Transformer", "Pooling"] or not set(kinds[2:]) <= _STEPS.keys():
        raise ModelError(
            f"{name} is made of {kinds}; halka loads a Transformer and Pooling, then Dense and Normalize. "
            "Wrap the model in a module of your own and give package.module:function."
        )
    with loading(name):
        pooling = read_json(modules[1][1] / "config.json", {})
        if not pooling.get("include_prompt", True) and text_settings(folder)["prompt"]:
            raise ModelError(f"{name} leaves its prompt out of the pooling, which halka cannot do.")
        flagged = [mode for flag, mode in _FLAGS.items() if pooling.get(f"pooling_mode_{flag}")]
        modes = pooling.get("pooling_mode") or flagged or "mean"
        encoder = hf.load(modules[0][1], name, trust, encoder_only=True)
        steps = [_step(kind, path, name) for kind, path in modules[2:]]
        model = SentenceEmbedder(encoder, [modes] if isinstance(modes, str) else modes, steps)
        for layer, (kind, path) in zip(model.head, modules[2:], strict=True):
            if kind == "Dense":
                layer.load_state_dict(read_weights(path, trust))
    return model.eval()


def _step(kind: str, folder: Path, name: str) -> dict[str, Any]:
    if kind != "Dense":
        return {"type": kind}
    config = read_json(folder / "config.json", {})
    activation = config.get("activation_function", "Tanh").rsplit(".", 1)[-1]
    if activation not in _ACTIVATIONS or config.get("use_residual"):
        raise ModelError(f"{name} has a kind of Dense layer that halka cannot load: {config}.")
    sizes = {side: config[side] for side in ("in_features", "out_features")}
    return {"type": kind, **sizes, "bias": config.get("bias", True), "activation": activation}


def text_settings(folder: Path) -> dict[str, Any]:
    """How sentence-transformers treats a text before its tokenizer sees it."""
    encoder = read_json(modules_of(folder)[0][1] / "sentence_bert_config.json", {})
    overall = read_json(folder / "config_sentence_transformers.json", {})
    prompt = (overall.get("prompts") or {}).get(overall.get("default_prompt_name"), "")
    length = {"max_length": encoder["max_seq_length"]} if encoder.get("max_seq_length") else {}
    return {"prompt": prompt, "lower_case": bool(encoder.get("do_lower_case")), **length}


def describe(model: SentenceEmbedder) -> dict[str, Any]:
    encoder = hf.describe(model.encoder)
    return {"library": "embedding", "encoder": encoder, "pooling": model.pooling, "steps": model.steps}


def rebuild(description: dict[str, Any], trust: bool) -> SentenceEmbedder:
    encoder = hf.rebuild(description["encoder"], trust)
    return SentenceEmbedder(encoder, description["pooling"], description["steps"])
