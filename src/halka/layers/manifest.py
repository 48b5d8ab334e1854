"""The record that a compressed model carries with it, into checkpoints and reports."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import nn

NOT_SELECTED = "not selected"  # the reason given for a layer that the user left out
_ATTRIBUTE = "_halka_manifest"
_MOST_NAMED = 4


@dataclass(frozen=True)
class TrainingSummary:
    """One stretch of training. The losses are on the held-back samples."""

    steps: int
    seconds: float
    held_back: int
    loss_before: float
    loss_after: float
    best_step: int  # whose state was kept; 0 is the model as it was given
    pace: list[int] = field(default_factory=list)  # the steps in each stretch of the schedule, if it had any


@dataclass
class Manifest:
    notes: list[str] = field(default_factory=list)
    left_in_float: dict[str, str] = field(default_factory=dict)  # layer name -> reason
    made_plain: list[str] = field(default_factory=list)  # the modules that `make_plain` rewrote
    edits: list[dict[str, Any]] = field(default_factory=list)  # of the structure, in order
    frozen: dict[str, str] = field(default_factory=dict)  # what pruning could not cut -> reason
    with_zeros: list[str] = field(default_factory=list)  # quantized layers whose zeros are pruned weights
    training: list[dict[str, Any]] = field(default_factory=list)  # the fields of each `TrainingSummary`
    samples: int = 0  # calibration samples used
    recipe: dict[str, Any] | None = None
    origin: dict[str, Any] | None = None  # how to rebuild a hub model's architecture
    # Each quantized layer's own error and histograms, for the report. Checkpoints leave it out.
    diagnosis: dict[str, dict[str, Any]] = field(default_factory=dict, compare=False, repr=False)
    # Fields of the last step that it settled as it ran. They move to `recipe`, so checkpoints leave them out.
    settled: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)

    def note(self, message: str, layers: list[str] | None = None) -> None:
        """Add a note, about `layers` if given; an empty list of layers adds nothing."""
        if layers is not None:
            message = f"{name_some(layers)}: {message}"
        if layers != [] and message not in self.notes:
            self.notes.append(message)


def name_some(names: list[str]) -> str:
    shown = ", ".join(name or "the model" for name in names[:_MOST_NAMED])
    return shown if len(names) <= _MOST_NAMED else f"{shown} and {len(names) - _MOST_NAMED} more"


def by_reason(reasons: Iterable[tuple[str, str | None]]) -> dict[str, list[str]]:
    """From pairs of a layer's name and a reason, if it has one."""
    names: dict[str, list[str]] = {}
    for name, reason in dict.fromkeys(reasons):
        if reason:
            names.setdefault(reason, []).append(name)
    return names


def manifest_of(model: nn.Module) -> Manifest:
    """The model's record; an empty one if halka has not touched it."""
    return vars(model).get(_ATTRIBUTE) or Manifest()


def attach_manifest(model: nn.Module, manifest: Manifest) -> None:
    vars(model)[_ATTRIBUTE] = manifest
