"""LSTM and GRU layers traced straight to ONNX's operators. PyTorch's own tracing fixes their length."""

from typing import Any

import torch
from torch import Tensor, nn

# Where each of ONNX's gates lies among PyTorch's.
_GATE_ORDER = {"LSTM": (0, 3, 1, 2), "GRU": (1, 0, 2)}


def is_plain_recurrent(module: nn.Module) -> bool:
    return type(module).forward in (nn.LSTM.forward, nn.GRU.forward) and not module.proj_size


def trace_recurrent(layer: Any, input: Tensor, hx: Any = None) -> tuple[Tensor, Any]:
    """Stands in for the layer's `forward` while it is traced."""
    if not isinstance(input, Tensor) or input.ndim != 3:
        return type(layer).forward(layer, input, hx)
    order, size = _GATE_ORDER[layer.mode], layer.hidden_size
    directions = ["", "_reverse"][: 1 + layer.bidirectional]
    attributes = {"hidden_size": size, "direction": "bidirectional" if layer.bidirectional else "forward"}
    if layer.mode == "GRU":
        attributes["linear_before_reset"] = 1

    def stacked(name: str) -> Tensor:
        gates = [getattr(layer, name + direction).chunk(len(order)) for direction in directions]
        return torch.stack([torch.cat([each[index] for index in order]) for each in gates])

    x = input.transpose(0, 1) if layer.batch_first else input
    given = [] if hx is None else [hx] if isinstance(hx, Tensor) else list(hx)
    state_shapes = [(len(directions), x.shape[1], size)] * (2 if layer.mode == "LSTM" else 1)
    finals = []
    for depth in range(layer.num_layers):
        bias = (
            torch.cat([stacked(f"bias_ih_l{depth}"), stacked(f"bias_hh_l{depth}")], 1) if layer.bias else None
        )
        initial = [state[depth * len(directions) : (depth + 1) * len(directions)] for state in given]
        y, *final = torch.onnx.ops.symbolic_multi_out(
            layer.mode,
            [x, stacked(f"weight_ih_l{depth}"), stacked(f"weight_hh_l{depth}"), bias, None, *initial],
            attributes,
            dtypes=[x.dtype] * (1 + len(state_shapes)),
            shapes=[(x.shape[0], *state_shapes[0]), *state_shapes],
        )
        x = y.transpose(1, 2).flatten(2)
        finals.append(final)
    states = tuple(torch.cat(parts) for parts in zip(*finals, strict=True))
    return x.transpose(0, 1) if layer.batch_first else x, states if layer.mode == "LSTM" else states[0]
