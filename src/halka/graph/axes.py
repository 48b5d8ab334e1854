"""Which axes of a model's inputs may change size, found by trying."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from halka.graph.calls import Inputs, call, tensors_of, with_tensors

Member = tuple[str, int]  # an input's name, and one of its dimensions
_LARGE_SIDE = 512  # beyond it, images are traced and tried at a quarter of their size, and once at their own


@dataclass(frozen=True)
class Axis:
    """Dimensions that change size together."""

    members: tuple[Member, ...]
    other_size: int  # a second size that the model accepts


@dataclass(frozen=True)
class Shapes:
    """An example call, and its free axes, batch first. Tracing fixes a size of 1, so no free axis has it."""

    example: Inputs
    axes: tuple[Axis, ...]
    given: Inputs | None = None  # the call that the example was made from

    @property
    def free(self) -> dict[str, list[int]]:
        """The free dimensions of each input."""
        members = sorted(member for axis in self.axes for member in axis.members)
        return {name: [dim for owner, dim in members if owner == name] for name in tensors_of(self.example)}

    def only(self, axes: Iterable[Axis]) -> "Shapes":
        """These axes stay free, and the others go back to the sizes that they were given with."""
        axes, example = tuple(axes), self.given or self.example
        for axis in axes:
            example = resize(example, axis.members, size_of(self.example, axis))
        return Shapes(example, axes, self.given)

    def fallbacks(self) -> list["Shapes"]:
        """These shapes, then with the batch axis alone free, then with none."""
        return [self, *(self.only(self.axes[:count]) for count in (1, 0) if count < len(self.axes))]

    def trials(self) -> Iterator[Inputs]:
        """Calls to check a graph on. A model that pads or crops does so at an even size or at the next."""
        yield self.example
        if self.given and any(size_of(self.given, x) != size_of(self.example, x) for x in self.axes[1:]):
            yield self.only(self.axes[:1]).example
        for number, axis in enumerate(self.axes):
            for size in (axis.other_size, axis.other_size + 1)[: 2 if number else 1]:
                yield _with_padding(resize(self.example, axis.members, size))
        if self.axes:
            yield resize(self.example, self.axes[0].members, 1)


def size_of(inputs: Inputs, axis: Axis) -> int:
    name, dim = axis.members[0]
    return tensors_of(inputs)[name].shape[dim]


def resize(inputs: Inputs, members: tuple[Member, ...], size: int) -> Inputs:
    """Cut or repeat the inputs along `members`."""
    tensors = tensors_of(inputs)
    for name, dim in members:
        tensor = tensors[name]
        tensors[name] = tensor.index_select(dim, torch.arange(size, device=tensor.device) % tensor.shape[dim])
    return with_tensors(inputs, tensors)


def _with_padding(inputs: Inputs) -> Inputs:
    """The call with its last row ending in padding, so that a graph which ignores the mask shows it."""
    mask = inputs.get("attention_mask")
    if not isinstance(mask, Tensor) or mask.ndim != 2 or mask.shape[1] < 2 or not mask.all():
        return inputs
    mask = mask.clone()
    mask[-1, mask.shape[1] // 2 :] = 0
    return {**inputs, "attention_mask": mask}


def accepts(model: nn.Module, inputs: Inputs) -> bool:
    try:
        with torch.no_grad():
            call(model, inputs)
    except Exception:
        return False
    return True


def probe_shapes(model: nn.Module, inputs: Inputs) -> Shapes:
    """Run the model at other sizes to learn which dimensions are free, and which go together."""
    tensors = {name: tensor.contiguous() for name, tensor in tensors_of(inputs).items()}
    example = given = with_tensors(inputs, tensors)
    sizes = {(name, dim): size for name, x in tensors.items() for dim, size in enumerate(x.shape) if size}
    axes: list[Axis] = []
    tried: set[tuple[Member, ...]] = set()
    # Equal sizes at the same position usually belong together; failing that, anywhere; or not at all.
    for key in (lambda member: (member[1], sizes[member]), sizes.__getitem__, lambda member: member):
        groups = defaultdict(list)
        for member in sorted(sizes, key=lambda member: member[1]):
            if not any(member in axis.members for axis in axes):
                groups[key(member)].append(member)
        for members in map(tuple, groups.values()):
            if members in tried:
                continue
            tried.add(members)
            size, start = sizes[members[0]], example
            if size == 1 or (size > 2 and not axes and members[0][1] == 0):  # two rows are enough
                size = 2 + len(axes)  # and unequal sizes keep the tracer from confusing the axes
                start = resize(example, members, size)
                if not accepts(model, start):
                    continue
            large = size > _LARGE_SIDE and members[0][1] > 1 and tensors[members[0][0]].ndim > 3
            if large and accepts(model, smaller := resize(example, members, size // 128 * 32)):
                size, start = size // 128 * 32, smaller
            others = (size + 32 if size % 32 == 0 else size + 3, size // 2, size * 2)
            other = next((n for n in others if n > 1 and accepts(model, resize(start, members, n))), None)
            if other is not None:
                example = start
                axes.append(Axis(members, other))
    shapes = Shapes(example, tuple(axes), given)
    spatial = [axis for axis in axes if axis.members[0][1] > 1 and tensors[axis.members[0][0]].ndim > 3]
    if spatial and _pads_by_size(model, example, spatial[0]):
        return shapes.only(axis for axis in axes if axis not in spatial)
    return shapes


class _Paddings(torch.overrides.TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.seen: list[Any] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") == "pad":
            self.seen.append(args[1:2])
        return func(*args, **(kwargs or {}))


def _pads_by_size(model: nn.Module, example: Inputs, axis: Axis) -> bool:
    """Whether padding is computed from an image's size. That takes very long to trace, and runs slower."""
    with _Paddings() as even:
        accepts(model, example)
    with _Paddings() as odd:
        works = bool(even.seen) and accepts(model, resize(example, axis.members, size_of(example, axis) + 1))
    return works and even.seen != odd.seen


def varying_shapes(calls: list[Inputs]) -> Shapes:
    """Free are the dimensions that differ among `calls`. The example is the smallest that has none at 1."""
    sizes = [
        {(n, dim): size for n, x in tensors_of(c).items() for dim, size in enumerate(x.shape)} for c in calls
    ]
    free = [member for member in sizes[0] if len({each.get(member) for each in sizes}) > 1]
    best = min(
        range(len(calls)), key=lambda i: (any(sizes[i].get(m) == 1 for m in free), sum(sizes[i].values()))
    )
    return Shapes(calls[best], tuple(Axis((member,), sizes[0][member]) for member in free))
