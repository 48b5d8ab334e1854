"""The user's own metric: a function that scores a model by calling it."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from halka.calibration import to_batch
from halka.calibration.calling import Outputs, Predictor
from halka.errors import DataError, HalkaError, brief
from halka.graph import bind

UserMetric = Callable[[Callable[..., Any], Any], float]


def user_score(
    metric: UserMetric,
    eval_data: Any,
    predictor: Predictor,
    model: nn.Module,
    like: Any,
    forward: Callable[..., Any] | None = None,
) -> float:
    """Run `metric(predict, eval_data)`.

    `predict` takes one batch, or `model`'s own arguments. It runs `predictor`, and returns the outputs
    in the form of `like`, one of `model`'s outputs.
    """

    def predict(*args: Any, **kwargs: Any) -> Any:
        if kwargs:
            batch = to_batch(model, bind(model, args, kwargs))
        else:
            batch = to_batch(model, args[0], forward) if len(args) == 1 else to_batch(model, args)
        return _restore(predictor(batch), like)

    try:
        return float(metric(predict, eval_data))
    except HalkaError:
        raise
    except Exception as error:
        raise DataError(
            f"metric(predict, eval_data) must return one number, but it failed ({brief(error)})."
        ) from error


def _restore(outputs: Outputs, like: Any) -> Any:
    """`like`, with each of its tensors replaced by the next of `outputs`."""
    tensors = iter(outputs.values())

    def rebuilt(value: Any) -> Any:
        if isinstance(value, Tensor):
            return next(tensors)
        if isinstance(value, Mapping):
            items = {name: rebuilt(item) for name, item in value.items()}
            return type(value)(**items) if dataclasses.is_dataclass(value) else items
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return dataclasses.replace(
                value, **{f.name: rebuilt(getattr(value, f.name)) for f in dataclasses.fields(value)}
            )
        if isinstance(value, list | tuple):
            return (
                value._make(map(rebuilt, value))
                if hasattr(value, "_make")
                else type(value)(map(rebuilt, value))
            )
        return value

    return rebuilt(like)
