"""`Decoder`: a language model's tensors by path, wherever they lie."""

import math
from collections import defaultdict
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from halka.errors import ModelError
from halka.layers import make_plain, stores_of
from halka.layers.experts import Expert, Experts, expert_places
from halka.layers.source import attach_source, source_of
from halka.layers.surgery import hollow_copy, recast

Weights = dict[str, Tensor]
_USUAL_CONTEXT = 2048  # for a model that has no limit on positions


class Decoder:
    """Paths are those of the model with plain layers, in which a weight is [outputs, inputs].

    A parameter on the meta device is read from the model's source.

    Attributes:
        outline: that plain model, with no weights.
        blocks: the path of the list of blocks.
        embedding, output: the paths of the table of tokens, and of the layer that gives the logits.
        head: the layer whose weight gives the logits: `embedding`, if the two are tied.
        shapes: each parameter's. One that is tied has only its first path.
        layers: for each matrix that can be quantized, its layers. That is one, which names it; but a
            mixture's experts get one format, so a glob such as "mlp.experts.*.up_proj" names them together.
    """

    config: Any

    def __init__(self, model: Any, device: torch.device | None = None) -> None:
        self.device, self.model = device or torch.device("cpu"), model
        if not _is_decoder(model):
            raise ModelError(
                f"This is a {type(model).__name__}, and these formats are for transformers' decoder-only "
                "language models. The target 'onnx' takes any model that PyTorch can export, with a recipe "
                "such as int4-weights."
            )
        self.config, self.outline = model.config, hollow(model)
        paths = {module: path for path, module in self.outline.named_modules()}
        lists = [module for module in paths if isinstance(module, nn.ModuleList)]
        blocks = max(lists, key=lambda each: sum(x.numel() for x in each.parameters()))
        table, output = self.outline.get_input_embeddings(), self.outline.get_output_embeddings()
        self.blocks, self.depth = paths[blocks], len(blocks)
        self.embedding, self.output = paths[table], paths[output]
        self.head = self.embedding if table.weight is output.weight else self.output
        self.shapes = {name: tuple(x.shape) for name, x in self.outline.named_parameters()}
        self.layers: dict[str, list[str]] = {self.embedding: [self.embedding]}
        self.layers |= _matrices_in(blocks, self.blocks)
        self.layers[self.head] = [self.head]
        self._places = expert_places(model)

    @cached_property
    def matrices(self) -> dict[str, tuple[int, int]]:
        """The rows, of all its layers, and the columns of each."""
        shapes = {name: self.shapes[f"{layers[0]}.weight"] for name, layers in self.layers.items()}
        return {name: (len(self.layers[name]) * shape[0], shape[1]) for name, shape in shapes.items()}

    @cached_property
    def matrix_of(self) -> dict[str, str]:
        """By layer."""
        return {layer: name for name, layers in self.layers.items() for layer in layers}

    @property
    def vocabulary(self) -> int:
        return self.matrices[self.embedding][0]

    @property
    def width(self) -> int:
        return self.matrices[self.embedding][1]

    @property
    def heads(self) -> int:
        return getattr(self.config, "num_attention_heads", None) or 1

    @property
    def kv_heads(self) -> int:
        return getattr(self.config, "num_key_value_heads", None) or self.heads

    @property
    def head_size(self) -> int:
        return getattr(self.config, "head_dim", None) or self.width // self.heads

    @property
    def context(self) -> int:
        return getattr(self.config, "max_position_embeddings", None) or _USUAL_CONTEXT

    @property
    def parameters(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    @cached_property
    def rotary(self) -> Any:
        """A new rotary embedding, if the model has one for all blocks. Its own may have been rounded."""
        own = getattr(self.model.base_model, "rotary_emb", None)
        return None if own is None else type(own)(self.config).to(self.device)

    def in_block(self, index: int, name: str = "") -> str:
        """The path of something in a block; or what all such paths begin with."""
        return f"{self.blocks}.{index}.{name}"

    def layer(self, path: str) -> nn.Module:
        """The model's own: for an expert that is still stacked, the stack."""
        place = self._places.get(f"{path}.weight")
        return self.model.get_submodule(place.stack.rpartition(".")[0] if place else path)

    def read(self, name: str) -> Tensor:
        """In float32, on `device`. It may be the model's own memory, so it is not to be written to."""
        path, _, part = name.rpartition(".")
        if place := self._places.get(name):
            tensor = place.take(self.model.get_parameter(place.stack))
        else:
            tensor = getattr(self.model.get_submodule(path), part)
        if tensor.is_meta:
            tensor = source_of(self.model).read(name)
        if not place and tensor.ndim == 2 and type(self.layer(path)).__name__ == "Conv1D":
            tensor = tensor.T
        return tensor.detach().to(self.device, torch.float32).contiguous()


def hollow(model: Any) -> Any:
    """A copy of the model with plain float32 layers, whose parameters are all on the meta device."""
    weights: dict[nn.Module, nn.Parameter] = {}  # by store, so that tied layers stay so
    shells = {layer: _unpacked(layer, weights) for layer in model.modules() if stores_of(layer)}
    model = make_plain(hollow_copy(model, shells))
    attach_source(model, None)
    model.config.dtype = torch.float32
    return model.float()


def _unpacked(layer: Any, weights: dict[nn.Module, nn.Parameter]) -> nn.Module:
    """A compressed layer as the class that it was made from."""
    shell = recast(layer, layer.original_class)
    vars(shell).pop("original_class", None)
    shell._buffers.pop("gain", None)
    shell._modules.clear()
    shell._parameters.clear()
    for name, store in stores_of(layer).items():
        shell._parameters[name] = weights.setdefault(store, _empty(store.shape))
    for name, parameter in layer._parameters.items():
        shell._parameters[name] = None if parameter is None else _empty(parameter.shape)
    return shell


def _empty(shape: tuple[int, ...]) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, dtype=torch.float32, device="meta"))


def _is_decoder(model: Any) -> bool:
    if not (hasattr(model, "can_generate") and model.can_generate()) or model.config.is_encoder_decoder:
        return False
    return model.get_output_embeddings() is not None and model.config.get_text_config() is model.config


def _matrices_in(blocks: nn.Module, prefix: str) -> dict[str, list[str]]:
    """Routers are left out: they are small, and an error in one sends a token to the wrong expert."""
    found, modules = defaultdict(list), dict(blocks.named_modules(prefix=prefix))
    mixtures = {path.rpartition(".")[0] for path, module in modules.items() if isinstance(module, Experts)}
    for path in (path for path, module in modules.items() if isinstance(module, nn.Linear)):
        parent, _, role = path.rpartition(".")
        if isinstance(modules[parent], Expert):
            found[f"{parent.rpartition('.')[0]}.*.{role}"].append(path)
        elif parent not in mixtures:
            found[path].append(path)
    return dict(found)
