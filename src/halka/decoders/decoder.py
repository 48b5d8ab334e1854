"""`Decoder`: a language model's tensors by name, from a module or from its files."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from halka.decoders.families import EMBEDDING, HEAD, check_family
from halka.decoders.memory import release_memory
from halka.errors import ModelError, brief
from halka.layers import name_some, stores_of

Weights = dict[str, Tensor]


class Decoder:
    """Tensors have GGUF's names, such as "blk.0.attn_q.weight". A matrix is [outputs, inputs].

    With `files`, which are safetensors, `model` only gives the shapes and may be on the meta device.

    Attributes:
        paths: each layer's path in `model`. A head that is tied to the embedding is not among them.
        shapes: each tensor's.
    """

    def __init__(
        self, model: nn.Module, files: Iterable[Path] | None = None, device: torch.device | None = None
    ) -> None:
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
        self._places = None if files is None else self._find(files)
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
    def matrices(self) -> dict[str, tuple[int, ...]]:
        """The shape of each layer's weight that can take a block type."""
        shapes = {name: self.shapes[f"{name}.weight"] for name in self.paths if name != "position_embd"}
        return {name: shape for name, shape in shapes.items() if len(shape) == 2}

    def layer(self, name: str) -> nn.Module:
        return self.model.get_submodule(self.paths[name])

    def read(self, name: str) -> Tensor:
        """In float32, on `device`. It may be the model's own memory, so it is not to be written to."""
        layer, _, part = name.rpartition(".")
        if self._places is None:
            tensor = getattr(self.layer(layer), part).detach().to(self.device, torch.float32)
        else:
            file, key = self._places[name]
            with safe_open(file, "pt") as opened:  # a file that stayed mapped would count as memory in use
                tensor = opened.get_tensor(key).to(self.device, torch.float32, copy=True)
        return tensor.T.contiguous() if tensor.ndim == 2 and _is_transposed(self.layer(layer)) else tensor

    def part(self, *layers: str) -> Weights:
        """The tensors of those of `layers` that the model has."""
        release_memory()
        return {name: self.read(name) for name in self.shapes if name.rpartition(".")[0] in layers}

    def block(self, index: int) -> Weights:
        """One block's tensors, without the start of their names."""
        release_memory()
        start = f"blk.{index}."
        return {name.removeprefix(start): self.read(name) for name in self.shapes if name.startswith(start)}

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

    def _find(self, files: Iterable[Path]) -> Mapping[str, tuple[Path, str]]:
        """Each tensor's file and key. A checkpoint of the bare body has keys without its prefix."""
        stored: dict[str, tuple[Path, tuple[int, ...]]] = {}
        for file in files:
            try:
                with safe_open(file, "pt") as opened:
                    stored |= {key: (file, tuple(opened.get_slice(key).get_shape())) for key in opened.keys()}  # noqa: SIM118
            except (SafetensorError, OSError) as error:
                raise ModelError(f"{file} is missing, truncated or damaged ({brief(error)}).") from error
        places, absent = {}, []
        for name in self.shapes:
            layer, _, part = name.rpartition(".")
            path = f"{self.paths[layer]}.{part}"
            key = path if path in stored else path.partition(".")[2]
            if key in stored and stored[key][1] == tuple(self.model.get_parameter(path).shape):
                places[name] = stored[key][0], key
            elif layer != HEAD or path in stored or not self.config.tie_word_embeddings:
                absent.append(path)
        if absent:
            raise ModelError(f"The model's files have no weights that fit {name_some(absent)}.")
        return places

    def _is_tied(self) -> bool:
        names = f"{EMBEDDING}.weight", f"{HEAD}.weight"
        if self._places is None:
            first, second = (
                stores_of(x).get("weight") or x.weight for x in map(self.layer, (EMBEDDING, HEAD))
            )
            return first is second
        return self.config.tie_word_embeddings and (
            names[1] not in self._places or torch.equal(*map(self.read, names))
        )


def _is_transposed(layer: nn.Module) -> bool:
    return type(layer).__name__ == "Conv1D"
