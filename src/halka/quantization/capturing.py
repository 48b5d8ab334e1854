"""Whether a quantize step needs the model's graph, and getting it."""

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from halka.calibration import CalibrationData, run_checked
from halka.errors import ExportError, ModelError
from halka.graph import StaticModel, named_outputs, to_static
from halka.graph.integer import IntegerGraph, Kind
from halka.layers import (
    CONVS,
    Manifest,
    hooked,
    name_some,
    role_of,
    stores_of,
)
from halka.lifting import OnnxModel
from halka.spec import QuantizeStep, Settings


def captured(
    model: nn.Module,
    batches: CalibrationData,
    chosen: dict[str, Settings],
    step: QuantizeStep,
    manifest: Manifest,
) -> nn.Module:
    """The model as a graph, if that pays: where convolutions can hand each other integers."""
    convs = sum(
        settings.activations == "static" and isinstance(model.get_submodule(name), CONVS)
        for name, settings in chosen.items()
    )
    if isinstance(model, OnnxModel):
        if step.io:
            raise ModelError(
                "The result of an ONNX file keeps that file's input and output types. Leave out io."
            )
        return model.as_static() if convs else model
    norms = any(isinstance(module, nn.modules.batchnorm._BatchNorm) for module in model.modules())
    hidden = any(chosen[name].activations == "static" for name in read_by_parents(model, batches, chosen))
    generates = getattr(model, "can_generate", bool)()  # which is worth more than its few convolutions
    if not step.io and (generates or not (hidden or convs + norms > 1)):
        return model
    try:
        static = _captured(model, batches, chosen)
    except ModelError as error:
        if step.io:
            raise ModelError(
                f"8-bit inputs and outputs need the model's graph, which was not captured: {error}."
            ) from error
        manifest.note(
            f"The model's graph was not captured ({error}), so each convolution converts from and to float "
            "on its own and BatchNorm is not folded. That is slower."
        )
        return model
    static.io_dtype = step.io
    if hasattr(model, "generate"):
        manifest.note("This static model runs a captured graph: it keeps .config, but has no generate().")
    return static


def captured_whole(model: nn.Module, batches: CalibrationData, chosen: dict[str, Settings]) -> StaticModel:
    """For a target with no floats. `chosen` is left with the layers that the graph calls."""
    try:
        static = _captured(model, batches, chosen, batch_alone=True)
    except ModelError as error:
        raise ExportError(f"An all-integer file needs the model's graph, but {error}.") from error
    called = [str(node.target) for node, kind in IntegerGraph(static).kinds.items() if kind is Kind.LAYER]
    if left := [name for name in called if name not in chosen]:
        raise ExportError(
            f"An all-integer file cannot leave {name_some(left)} in float. Quantize every layer."
        )
    for name in chosen.keys() - set(called):
        del chosen[name]
    return static


def _captured(
    model: nn.Module, batches: CalibrationData, chosen: dict[str, Settings], batch_alone: bool = False
) -> StaticModel:
    """`chosen` gets the copies of layers that are called again. Raises ModelError, with a clause."""
    calls = batches.distinct_calls(next(model.parameters()).device)
    if not all(calls):
        raise ModelError("forward= does not call the model itself")
    if not list(model.children()):
        raise ModelError("it is a single layer; wrap it in nn.Sequential")
    if any(stores_of(module) for module in model.modules()):
        raise ModelError("some of its layers are already compressed")
    if watched := list(hooked(model)):  # they must see what they saw, with nothing folded or rescaled
        raise ModelError(f"it has forward hooks, on {name_some(watched)}")
    static = to_static(model, calls, batch_alone=batch_alone).lift().fold_affine()
    chosen |= {name: chosen[source] for name, source in static.copied_layers.items() if source in chosen}
    return static


def read_by_parents(model: nn.Module, batches: CalibrationData, names: Iterable[str]) -> set[str]:
    """The layers that are never called, because other code multiplies by their weights itself.

    A graph does so for a layer whose weight or bias has any other reader.
    """
    if isinstance(model, StaticModel):
        reads = model.captured_graph.find_nodes(op="get_attr")
        return {str(node.target).rpartition(".")[0] for node in reads}.intersection(names)
    layers = {model.get_submodule(name): name for name in names}
    owners = {
        id(getattr(layer, "weight", None)): name
        for layer, name in layers.items()
        if role_of(layer) == "linear"
    }
    read, called = set[str](), set[str]()

    class Reads(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if func is nn.functional.linear:
                read.update(owners[id(x)] for x in (*args, *(kwargs or {}).values()) if id(x) in owners)
            return func(*args, **(kwargs or {}))

    with ExitStack() as stack, Reads():
        for layer in layers:
            stack.enter_context(layer.register_forward_pre_hook(lambda layer, _: called.add(layers[layer])))
        run_checked(model, batches[0], 1)
    return read - called


def boundary_of(model: nn.Module, batches: CalibrationData) -> list[str]:
    """The addresses of the model's float inputs and outputs."""
    batch = batches[0]
    outputs = named_outputs(run_checked(model, batch, 1)).values()
    return [
        *(
            f"input:{name}"
            for name, x in batch.tensors.items()
            if x.is_floating_point() and "mask" not in name
        ),
        *(f"output:{index}" for index, x in enumerate(outputs) if x.is_floating_point()),
    ]
