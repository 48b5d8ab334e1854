"""The float layers that can be compressed, and their weights seen as [outputs, inputs] matrices."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

CONVS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
TRANSPOSED_CONVS = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_RECURRENT = (nn.RNNBase, nn.RNNCellBase)
_SINGLE_WEIGHT = (nn.Linear, nn.Embedding, nn.EmbeddingBag, *CONVS, *TRANSPOSED_CONVS)


def weight_names(module: nn.Module) -> list[str]:
    """The module's own parameters that can be compressed."""
    own = [name for name, parameter in module._parameters.items() if parameter is not None]
    if isinstance(module, _RECURRENT):
        return [name for name in own if name.startswith("weight_")]
    if isinstance(module, _SINGLE_WEIGHT) and "weight" in own and module.weight.numel():
        return ["weight"]
    return []


def role_of(module: nn.Module) -> str:
    """What the layer computes: linear, conv, depthwise, embedding, or other.

    A subclass that computes in its own way is "other": only its weights can be touched.
    """
    if set(module._parameters) - {"weight", "bias"} or module._modules or "forward" in vars(module):
        return "other"
    if _computes_like(module, nn.Linear):
        return "linear"
    if _computes_like(module, nn.Embedding) and module.max_norm is None:
        return "embedding"
    if any(_computes_like(module, kind) for kind in CONVS):
        return "depthwise" if 1 != module.groups == module.in_channels == module.out_channels else "conv"
    return "other"


def _computes_like(module: nn.Module, kind: type[nn.Module]) -> bool:
    return isinstance(module, kind) and all(
        getattr(type(module), method, None) is getattr(kind, method, None)
        for method in ("forward", "_conv_forward")
    )


def is_table(module: nn.Module) -> bool:
    """Whether it is an embedding of any kind, float or compressed."""
    return issubclass(getattr(module, "original_class", type(module)), nn.Embedding | nn.EmbeddingBag)


def transposed_groups(module: nn.Module) -> int:
    """The groups of a transposed convolution, whose weight is [inputs, outputs, ...]; else 0."""
    return module.groups if isinstance(module, TRANSPOSED_CONVS) else 0


def swap_channels(weight: Tensor, groups: int) -> Tensor:
    """[a × groups, b, ...] -> [b × groups, a, ...]. It is its own inverse."""
    return weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)


def weight_matrix(module: nn.Module, name: str = "weight") -> Tensor:
    """One weight as float32 [outputs, inputs × kernel]."""
    weight = getattr(module, name).detach().float()
    groups = transposed_groups(module)
    return (swap_channels(weight, groups) if groups else weight).flatten(1)


def write_matrix(module: nn.Module, name: str, matrix: Tensor) -> None:
    """Undo `weight_matrix`, writing into the parameter's memory."""
    weight, groups = module.get_parameter(name).data, transposed_groups(module)
    if groups:
        matrix = swap_channels(matrix.view(len(matrix), -1, *weight.shape[2:]), groups)
    weight.copy_(matrix.reshape(weight.shape))


def windows_of(conv: Any, x: Tensor) -> Tensor:
    """A view of shape [batch, *positions, channels, *kernel]."""
    rank = len(conv.kernel_size)
    mode = "constant" if conv.padding_mode == "zeros" else conv.padding_mode
    x = F.pad(x if x.ndim == rank + 2 else x[None], conv._reversed_padding_repeated_twice, mode)
    for dim, (size, stride, gap) in enumerate(zip(conv.kernel_size, conv.stride, conv.dilation, strict=True)):
        x = x.unfold(dim + 2, (size - 1) * gap + 1, stride)[..., ::gap]
    return x.movedim(1, rank + 1)
