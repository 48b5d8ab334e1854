"""Labels as they are written, turned into the model's class indices."""

import re
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property

from halka.data.cells import BLANKS, key, listing, number
from halka.data.samples import Samples
from halka.errors import DataError, require

UNLABELLED = -1
_TRUTH = {"false": 0, "true": 1}


@dataclass(frozen=True)
class Classes:
    """A model's classes. `names` is None where not even their number is known."""

    names: list[str] | None

    def candidates(self, label: str) -> list[int]:
        """The indices that `label` could mean: one if it is clear, none if it is unknown."""
        if label.casefold() in self._exact:
            return self._exact[label.casefold()]
        value = number(label)
        if value is not None:
            inside = (
                value.is_integer() and value >= UNLABELLED and not (self.names and value >= len(self.names))
            )
            return [int(value)] if inside else []
        if label.casefold() in BLANKS:
            return [UNLABELLED]
        if key(label) in self._aliases:
            return self._aliases[key(label)]
        if synset := re.match(r"n\d{8}(?!\d)", key(label)):
            return self._synsets.get(synset[0], [])
        return [_TRUTH[key(label)]] if self.binary and key(label) in _TRUTH else []

    def knows(self, label: str) -> bool:
        return bool(self.candidates(label))

    @property
    def binary(self) -> bool:
        """Whether there may be just two."""
        return self.names is None or len(self.names) == 2

    @property
    def anonymous(self) -> bool:
        return all(re.fullmatch(r"LABEL_\d+", name) for name in self.names or [])

    @cached_property
    def _exact(self) -> dict[str, list[int]]:
        found = defaultdict(list)
        for index, name in enumerate(self.names or []):
            found[name.casefold()].append(index)
        return dict(found)

    @cached_property
    def _aliases(self) -> dict[str, list[int]]:
        """A name such as "tench, Tinca tinca" also answers to each of its parts."""
        found = defaultdict(list)
        for index, name in enumerate(self.names or []):
            for alias in {key(part) for part in (name, *name.split(","))} - {""}:
                found[alias].append(index)
        return dict(found)

    @cached_property
    def _synsets(self) -> dict[str, list[int]]:
        if not self.names or len(self.names) not in (1000, 1001):
            return {}
        imagenet = require("timm.data", "vision").ImageNetInfo()
        offset = len(self.names) - 1000  # some models put a background class first
        if offset not in self.candidates(imagenet.index_to_description(0).split(",")[0]):
            return {}
        return {synset: [index + offset] for index, synset in enumerate(imagenet.label_names())}


def with_indices(
    samples: Samples, classes: Classes, earlier: list[str] | None = None
) -> tuple[Samples, list[int] | None]:
    """The labelled samples with their class indices; all samples and None if none has a label.

    `earlier` are the folders of other data for this model. Where they have all of these, they number them.
    """
    if samples.labels is None:
        return samples, None
    if all(number(name) is None and len(classes.candidates(name)) == 1 for name in samples.class_names):
        names = {str(index): name for index, name in enumerate(samples.class_names)}
        samples = replace(samples, labels=[(names.get(label, label), at) for label, at in samples.labels])
    places = dict(reversed(samples.labels or []))
    folders = earlier if earlier and samples.folders and {*samples.folders} <= {*earlier} else samples.folders
    if folders and not any(map(classes.knows, folders)):
        if not (classes.anonymous and len(folders) > 1 and len(folders) == len(classes.names or folders)):
            return _noting(samples, f"No labels: the folders {listing(folders)} name no class."), None
        samples = _noting(samples, f"Classes are numbered in the order of their folders: {listing(folders)}.")
        index = {"": UNLABELLED} | {name: position for position, name in enumerate(folders)}
    else:
        index = {label: _index(label, places[label], classes) for label in reversed(places)}
    if {number(label) for label in index} == {-1, 1} and classes.binary:
        raise DataError(
            f"{next(iter(places.values()))}: the labels are -1 and 1, but -1 means 'unlabelled'. "
            "Write the classes as 0 and 1."
        )
    targets = [index[label] for label, _ in samples.labels or []]
    kept = [position for position, target in enumerate(targets) if target != UNLABELLED]
    if not kept:
        return _noting(samples, "No labels: every one is blank or -1."), None
    if len(kept) < len(targets):
        samples = _noting(samples, f"Left out {len(targets) - len(kept):,} samples without a label.")
    inputs, places_left = (
        [each[at] for at in kept] if each else [] for each in (samples.inputs, samples.places)
    )
    return replace(samples, inputs=inputs, places=places_left), [targets[at] for at in kept]


def _noting(samples: Samples, note: str) -> Samples:
    return replace(samples, notes=[*samples.notes, note])


def _index(label: str, place: str, classes: Classes) -> int:
    found = classes.candidates(label)
    if len(found) == 1:
        return found[0]
    if found:
        raise DataError(f"{place}: the label {label!r} names the classes {found}. Use the class's number.")
    allowed = f"0 to {len(classes.names) - 1}" if classes.names else "whole numbers from 0"
    if classes.names and not classes.anonymous:
        allowed += f", or {listing(classes.names, 6)}"
    raise DataError(
        f"{place}: the label {label[:80]!r} is not a class of this model ({allowed}). Correct it, choose "
        "another column with --label-column, or measure agreement alone with --label-column none."
    )


def numeric_labels(samples: Samples, noun: str) -> list[float] | None:
    """For labels that are amounts and no classes. None if there are none."""
    if samples.labels is None or not any(value for value, _ in samples.labels):
        return None
    values = []
    for value, place in samples.labels:
        if (amount := number(value)) is None:
            raise DataError(
                f"{place}: the {noun} {value[:60]!r} is not a number. Correct it, or measure agreement "
                "alone with --label-column none."
            )
        values.append(amount)
    return values
