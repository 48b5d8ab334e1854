"""Distillation (Hinton et al., 2015): a teacher's cached answers, and the distance to them."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from halka.calibration import Batch, without_padding
from halka.calibration.batches import first_tensor
from halka.calibration.cache import BatchCache
from halka.calibration.class_scores import are_probabilities, as_logits
from halka.errors import ModelError, brief
from halka.graph import named_outputs, signature_of
from halka.layers import working_copy
from halka.spec import FinetuneStep
from halka.training.hidden import pair_states, recorded
from halka.training.precision import computing_in

_TEMPERATURE = 2.0
_SQUARES_BESIDE_KL = 0.1  # KL alone leaves the level of the logits free
_HIDDEN, _HIDDEN_WEIGHT = "hidden ", 8


class Teacher:
    """`held` are batches to measure each answer's spread on, so that every term is a relative error.

    Attributes:
        pairs: by the path of a student's module, that of the teacher's whose output it is to match.
        error: the student's relative error at the start, in its worst output.
    """

    def __init__(
        self, model: nn.Module, student: nn.Module, held: list[Batch], step: FinetuneStep, cache: BatchCache
    ) -> None:
        self._device = first_tensor(student).device
        self.model, self._cache = working_copy(model).to(self._device), cache
        self._precision = step.precision
        self._places: dict[object, int] = {}
        batch = held[0]
        self._classes = isinstance(batch.label, Tensor) and not batch.label.is_floating_point()
        self.pairs: dict[str, str] = {}
        try:
            theirs = self._answers(batch, None)
        except Exception as error:
            raise ModelError(f"The teacher fails on the model's batches: {brief(error)}") from error
        with torch.no_grad():
            ours = named_outputs(batch.run(student))
        self._names = _matched(ours, theirs)
        if step.hidden:
            self.pairs = pair_states(student, self.model, batch, self._as_its_own(batch))
            self._names |= {_HIDDEN + path: _HIDDEN + other for path, other in self.pairs.items()}
        answers = [(self._answers(each, None), each.mask) for each in held[:4]]
        self._probabilities = {
            name
            for name, other in self._names.items()
            if all(are_probabilities(x[other]) for x, _ in answers)
        }
        self._spreads = {
            name: _spread([without_padding(found[other], mask) for found, mask in answers])
            for name, other in self._names.items()
        }
        self.error = max(
            float(_by_row(_squares(*_finite(ours[name], theirs[other])), batch) / self._spreads[name]) ** 0.5
            for name, other in self._names.items()
            if name in ours
        )

    def _as_its_own(self, batch: Batch) -> Batch:
        """In the teacher's precision, and under its own argument names if it has others."""
        dtype, names = first_tensor(self.model).dtype, signature_of(self.model).parameters
        if names.keys().isdisjoint(batch.inputs) and not {"args", "kwargs"} & names.keys():
            batch = replace(batch, inputs=dict(zip(names, batch.inputs.values(), strict=False)))
        return batch.map(lambda x: x.to(dtype) if x.is_floating_point() else x)

    @torch.no_grad()
    def _answers(self, batch: Batch, key: object) -> dict[str, Tensor]:
        if key in self._places:
            return {name: y.to(self._device) for name, y in self._cache[self._places[key]].inputs.items()}
        with computing_in(self._precision, self.model):
            output, states = recorded(self.model, self._as_its_own(batch), set(self.pairs.values()))
        found = named_outputs(output) | {_HIDDEN + path: state for path, state in states.items()}
        if key is not None and not self._cache.full:
            self._places[key] = len(self._cache)
            self._cache.add(Batch({name: found[name] for name in self._names.values()}))
        return found

    def distance(self, output: Any, states: dict[str, Tensor], batch: Batch, key: object) -> Tensor:
        """The sum over outputs, plus a multiple of the mean over hidden states."""
        ours = named_outputs(output) | {_HIDDEN + path: state for path, state in states.items()}
        theirs, terms = self._answers(batch, key), []
        for name, other in self._names.items():
            found, wanted = _finite(ours[name], theirs[other])
            errors = _squares(found, wanted) / self._spreads[name]
            logits = name == "logits" or (name == "output" and self._classes and found.ndim == 2)
            if name in self._probabilities:
                errors = _SQUARES_BESIDE_KL * errors + _divergence(as_logits(found), as_logits(wanted))
            elif logits and found.ndim in (2, 3) and found.shape[-1] > 1:
                errors = _SQUARES_BESIDE_KL * errors + _divergence(found, wanted)
            weight = _HIDDEN_WEIGHT / len(self.pairs) if name.startswith(_HIDDEN) else 1
            terms.append(weight * _by_row(errors, batch))
        return torch.stack(terms).sum()


def _matched(ours: dict[str, Tensor], theirs: dict[str, Tensor]) -> dict[str, str]:
    """The outputs that both give, by name or else the first of each."""
    ours, theirs = (
        {n: y for n, y in x.items() if y.is_floating_point() and y.numel()} for x in (ours, theirs)
    )
    names = {name: name for name in ours if name in theirs} or dict(zip(list(ours)[:1], theirs, strict=False))
    if names := {name: other for name, other in names.items() if ours[name].shape == theirs[other].shape}:
        return names
    shapes = [[list(y.shape) for y in outputs.values()] for outputs in (ours, theirs)]
    raise ModelError(
        f"The model's float outputs {shapes[0]} have no shape in common with the teacher's {shapes[1]}."
    )


def _finite(found: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
    """Both in float32. What the teacher masks with infinity is left out."""
    found, wanted = torch.atleast_1d(found.float(), wanted.float())
    if not (masked := wanted.isinf()).any():
        return found, wanted
    wanted = wanted.clamp(-1e4, 1e4)
    return torch.where(masked, wanted, found), wanted


def _squares(found: Tensor, wanted: Tensor) -> Tensor:
    errors = F.mse_loss(found, wanted, reduction="none")
    return errors.mean(-1) if errors.ndim > 1 else errors


def _divergence(found: Tensor, wanted: Tensor) -> Tensor:
    ours, theirs = (F.log_softmax(x / _TEMPERATURE, -1) for x in (found, wanted))
    return _TEMPERATURE**2 * F.kl_div(ours, theirs, reduction="none", log_target=True).sum(-1)


def _by_row(errors: Tensor, batch: Batch) -> Tensor:
    """The mean of each row's mean over its real tokens."""
    mask = batch.mask
    if mask is None or mask.shape not in (errors.shape, errors.shape[::-1]):
        return errors.mean()
    mask, errors = mask.to(errors.device), errors if errors.shape == mask.shape else errors.T
    return (errors.where(mask, 0).sum(1) / mask.sum(1).clamp(min=1)).mean()


def _spread(answers: list[Tensor]) -> float:
    values = torch.cat([y.float().flatten() for y in answers])
    values = values[values.isfinite()]
    square = float(values.square().mean())
    return max(square - float(values.mean()) ** 2, 0.01 * square, 1e-30)
