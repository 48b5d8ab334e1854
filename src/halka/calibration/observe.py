"""Running a model over batches while looking at what its modules take and give."""

import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from halka.calibration.batches import Batch
from halka.errors import DataError, HalkaError, brief
from halka.graph import named_outputs
from halka.layers import TRANSPOSED_CONVS, is_table, stores_of, weight_names
from halka.progress import track

# Takes a module's input and output, and a function that drops the padding tokens from such a tensor.
Watcher = Callable[[Tensor, Tensor, Callable[[Tensor], Tensor]], None]


def without_padding(x: Tensor, mask: Tensor | None) -> Tensor:
    """[rows, tokens, features] -> [real tokens, features]. What has no such layout stays as it is."""
    if mask is None or mask.all() or not mask.any():
        return x
    mask = mask.to(x.device)
    if x.ndim == 3 and x.shape[:2] == mask.shape:
        return x[mask]
    if x.ndim == 3 and x.shape[:2] == mask.T.shape:
        return x[mask.T]
    return x[mask.flatten()] if x.ndim == 2 and len(x) == mask.numel() else x


def run_checked(model: nn.Module, batch: Batch, number: int) -> Any:
    """The model's output for the batch, or an error that names the batch."""
    try:
        with torch.no_grad():
            return batch.run(model)
    except HalkaError as error:
        raise type(error)(f"Batch {number}: {error}") from error
    except Exception as error:
        shapes = ", ".join(f"{name} {list(x.shape)}" for name, x in batch.tensors.items())
        raise DataError(f"The model fails on batch {number} ({shapes}): {brief(error)}") from error


def observe(
    model: nn.Module,
    batches: Iterable[Batch],
    watchers: Mapping[nn.Module, Watcher],
    description: str,
    total: int | None = None,
) -> None:
    """Run every batch, and call each module's watcher whenever that module has run."""
    mask: Tensor | None = None

    def hook(watcher: Watcher, module: nn.Module, args: Any, kwargs: Any, output: Tensor) -> None:
        x = args[0] if args else next(iter(kwargs.values()))
        if x.numel():
            watcher(x, output, partial(without_padding, mask=mask))

    with ExitStack() as stack:
        for module, watcher in watchers.items():
            # Ahead of the user's hooks, which may change the output.
            stack.enter_context(
                module.register_forward_hook(partial(hook, watcher), with_kwargs=True, prepend=True)
            )
        for number, batch in enumerate(track(batches, description, total), 1):
            mask = batch.mask
            run_checked(model, batch, number)


def count_flops(model: nn.Module, batch: Batch) -> dict[str, int]:
    """Twice the multiplications by each layer's weights, zeros included, for one sample of the batch."""
    flops: dict[str, int] = {}

    def count(name: str, module: nn.Module, args: Any, output: Any) -> None:
        shapes = [store.shape for store in stores_of(module).values()]
        shapes += [module.get_parameter(each).shape for each in weight_names(module)]
        y = next(iter(named_outputs(output).values()))
        if isinstance(module, TRANSPOSED_CONVS):
            uses = args[0].numel() // shapes[0][0]
        else:
            uses = y.numel() // (shapes[0][0] if len(shapes) == 1 else y.shape[-1])
        if not is_table(module):
            flops[name] = flops.get(name, 0) + 2 * uses * sum(map(math.prod, shapes)) // batch.size

    with ExitStack() as stack:
        for name, module in model.named_modules():
            if weight_names(module) or stores_of(module):
                stack.enter_context(module.register_forward_hook(partial(count, name)))
        run_checked(model, batch, 1)
    return flops
