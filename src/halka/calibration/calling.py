"""Calling a module as a file would be called."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from halka.calibration import Batch
from halka.calibration.batches import first_tensor
from halka.errors import DataError, HalkaError, brief
from halka.graph import call, named_outputs, without_cache
from halka.graph.calls import Inputs
from halka.graph.kv_cache import DECODER_TOKENS, Step, is_encoder_decoder, module_steps, one_by_one

Outputs = dict[str, Tensor]
Predictor = Callable[[Batch], Outputs]


@contextmanager
def torch_threads(threads: int | None) -> Iterator[None]:
    before = torch.get_num_threads()
    if threads in (None, before):  # setting them empties PyTorch's cache of convolution plans
        yield
        return
    torch.set_num_threads(threads or before)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def inferring(model: nn.Module) -> Iterator[None]:
    """Eval mode without gradients; each module's own mode comes back afterwards."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        model.eval()
        with torch.no_grad():
            yield
    finally:
        for module, training in modes:
            module.training = training


def as_exported(model: nn.Module, batch: Batch) -> Batch:
    """The call that a file stands for: the model's own, with no KV cache."""
    return Batch(without_cache(model, batch.inputs), batch.label) if batch.inputs else batch


def run_module(model: nn.Module, batch: Batch) -> Any:
    try:
        with inferring(model):
            return as_exported(model, batch).run(model)
    except HalkaError:
        raise
    except Exception as error:
        shapes = ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in batch.tensors.items())
        raise DataError(f"The model fails on the input {shapes}: {brief(error)}") from error


def on_cpu(model: nn.Module) -> nn.Module:
    """The model itself, or a copy if it is elsewhere."""
    here = all(x.is_cpu for x in chain(model.parameters(), model.buffers()))
    return model if here else copy.deepcopy(model).cpu()


def inputs_on_cpu(model: nn.Module, batch: Batch) -> Inputs:
    """Copies, since some models write to their inputs."""
    return as_exported(model, batch.map(lambda x: x.to("cpu", copy=True))).inputs


def timed_call(model: nn.Module, batch: Batch, in_steps: bool = True) -> Callable[[], object]:
    """`model` is on the CPU and in eval mode. It runs on PyTorch's threads as they then are.

    `in_steps`, an encoder-decoder takes its decoder's tokens one by one, as when it generates them.
    """
    inputs = inputs_on_cpu(model, batch)

    def run() -> object:
        with torch.no_grad():
            if in_steps and DECODER_TOKENS in inputs and is_encoder_decoder(model):
                return one_by_one(module_steps(model, inputs), inputs[DECODER_TOKENS])
            return call(model, inputs)

    return run


def cached_steps(model: nn.Module, batch: Batch, threads: int | None = None) -> Step | None:
    """A generation by an encoder-decoder, whose tokens and logits are on the CPU. None for another model."""
    if not is_encoder_decoder(model):
        return None
    device = first_tensor(model).device
    with torch_threads(threads), inferring(model):
        step = module_steps(model, batch.map(lambda x: x.to(device)).inputs)

    def run(tokens: Tensor) -> Tensor:
        with torch_threads(threads), inferring(model) if model.training else torch.no_grad():
            return step(tokens.to(device)).cpu()

    return run


def module_predictor(model: nn.Module) -> Predictor:
    return lambda batch: named_outputs(run_module(model, batch))
