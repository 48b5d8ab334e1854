"""The keys under which transformers saves a model's weights, which are not always their paths."""

from itertools import count
from typing import Any

import torch

from halka.errors import require
from halka.layers.experts import expert_places


def stored_keys(model: Any) -> dict[str, str]:
    """By a parameter's path. An expert's weight has its plain path, if it is saved apart from the others.

    transformers' own conversion is run on tiny tensors that hold nothing but a number for each path.
    """
    places, paths, numbers = expert_places(model), dict[int, str](), count()
    labels = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        labels[name] = torch.full((1,) * parameter.ndim, number := next(numbers), device="cpu")
        paths[number] = name
    for stack in {place.stack for place in places.values() if not place.transposed}:
        own = [name for name, place in places.items() if place.stack == stack]
        paths |= {(number := next(numbers)): name for name in own}
        experts = len(model.get_parameter(stack))
        labels[stack] = torch.arange(number + 1 - len(own), number + 1, device="cpu").view(experts, -1, 1)
    try:
        saved = require("transformers.core_model_loading", "text").revert_weight_conversion(model, labels)
    except Exception:  # it cuts or reorders some weight, which these are too small for
        return {}
    found = {}
    for key, label in saved.items():
        if label.numel():
            path = paths[int(label.flatten()[0])]
            found[places[path].stack if label.numel() > 1 and path in places else path] = key
    return found
