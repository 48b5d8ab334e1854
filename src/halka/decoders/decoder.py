"""`Decoder`: a language model's tensors by name, wherever they lie."""

import math
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from halka.decoders.families import EMBEDDING, HEAD, check_family
from halka.errors import ModelError
from halka.layers import stores_of
from halka.layers.source import source_of

Weights = dict[str, Tensor]


class Decoder:
    """Tensors have GGUF's names, such as "blk.0.attn_q.weight". A matrix is [outputs, inputs].

    A parameter on the meta device is read from the model's source.

    Attributes:
        paths: each layer's path in `model`. A head that is tied to the embedding is not among them.
        shapes: each tensor's.
    """

    def __init__(self, model: nn.Module, device: torch.device | None = None) -> None:
        self.device = device or torch.device("cpu")
        self.model, self.config = model, getattr(model, "config", None)
        settings = self.config.to_dict() if hasattr(self.config, "to_dict") else {}  # type: ignore[union-attr]
        self.family = family = check_family(type(model).__name__, settings)
        self.depth = len(model.get_submodule(family.blocks))  # type: ignore[arg-type]
        self.paths = dict(family.outer) | {
            f"blk.{index}.{name}": f"{family.blocks}.{index}.{path}"
            for index in range(self.depth)
            for name, path in family.inner.items()
        }
        self.shapes = {
            f"{name}.{part}": shape for name in self.paths for part, shape in self._shapes_of(name).items()
        }
        if self._is_tied():
            del self.paths[HEAD], self.shapes[f"{HEAD}.weight"]

    config: Any

    @property
    def head(self) -> str:
        """The layer whose weight gives the logits."""
        return HEAD if HEAD in self.paths else EMBEDDING

    @property
    def head_size(self) -> int:
        return getattr(self.config, "head_dim", None) or self.config.hidden_size // self.heads

    @property
    def heads(self) -> int:
        return self.config.num_attention_heads

    @property
    def kv_heads(self) -> int:
        return getattr(self.config, "num_key_value_heads", None) or self.heads

    @property
    def epsilon(self) -> float:
        return getattr(self.config, "rms_norm_eps", None) or self.config.layer_norm_epsilon

    @property
    def context(self) -> int:
        """The most tokens for which attention sees all earlier ones, as it does in llama.cpp."""
        kinds = getattr(self.config, "layer_types", None) or ["sliding_attention"]
        window = getattr(self.config, "sliding_window", None) if "sliding_attention" in kinds else None
        return min(filter(None, (window, self.config.max_position_embeddings)))

    @property
    def parameters(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    @property
    def matrices(self) -> dict[str, tuple[int, ...]]:
        """The shape of each layer's weight that can take a block type."""
        shapes = {name: self.shapes[f"{name}.weight"] for name in self.paths if name != "position_embd"}
        return {name: shape for name, shape in shapes.items() if len(shape) == 2}

    @cached_property
    def rotary(self) -> Any:
        """A new rotary embedding, if the model has one. Its own may be on the meta device, or rounded."""
        own = getattr(self.model.get_submodule("base_model"), "rotary_emb", None)
        return None if own is None else type(own)(self.config).to(self.device)

    @property
    def layers(self) -> dict[str, str]:
        """As `paths`, but with a tied head."""
        return self.paths | {HEAD: self.family.outer[HEAD]}

    def layer(self, name: str) -> nn.Module:
        return self.model.get_submodule(self.paths[name])

    def read(self, name: str) -> Tensor:
        """In float32, on `device`. It may be the model's own memory, so it is not to be written to."""
        layer, _, part = name.rpartition(".")
        if (tensor := getattr(self.layer(layer), part)).is_meta:
            tensor = source_of(self.model).read(f"{self.paths[layer]}.{part}")
        tensor = tensor.detach().to(self.device, torch.float32)
        return tensor.T.contiguous() if tensor.ndim == 2 and _is_transposed(self.layer(layer)) else tensor

    def tensors(self, layer: str) -> Weights:
        """A layer's "weight", and its "bias" if it has one."""
        owners = {"weight": self.head if layer == HEAD else layer, "bias": layer}
        return {
            part: self.read(key) for part, own in owners.items() if (key := f"{own}.{part}") in self.shapes
        }

    def _shapes_of(self, name: str) -> dict[str, tuple[int, ...]]:
        try:
            layer: Any = self.layer(name)
            weight = stores_of(layer).get("weight") or layer.weight
        except AttributeError:
            raise ModelError(
                f"The model has no layer '{self.paths[name]}'. llama.cpp runs only whole blocks."
            ) from None
        shapes = {"weight": tuple(weight.shape)[:: -1 if _is_transposed(layer) else 1]}
        return shapes | ({} if getattr(layer, "bias", None) is None else {"bias": tuple(layer.bias.shape)})

    def _is_tied(self) -> bool:
        first, second = (stores_of(x).get("weight") or x.weight for x in map(self.layer, (EMBEDDING, HEAD)))
        return first is second


def _is_transposed(layer: nn.Module) -> bool:
    return type(layer).__name__ == "Conv1D"
