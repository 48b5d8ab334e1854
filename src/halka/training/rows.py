"""Taking batches apart into samples, and making new ones in which texts have like lengths."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from random import Random

import torch
from torch import Tensor, nn

from halka.calibration import Batch, run_checked
from halka.calibration.data import work_in
from halka.calibration.probe import answers
from halka.calibration.shards import digest
from halka.errors import HalkaError
from halka.graph import named_outputs

_IGNORED_LABEL = -100
_USUAL_ROWS, _MOST_WORK = 32, 1_250_000  # a batch has at most about 8 photographs or 2,400 tokens


@dataclass(frozen=True, eq=False)
class Sample:
    """One row without its padding; or, of a model whose rows cannot be parted, a whole batch."""

    outline: Batch  # shared by the samples that may form a batch
    tensors: list[Tensor]
    length: int = 0

    @property
    def key(self) -> str:
        """Equal for equal inputs."""
        return digest(self.outline.refilled(self.tensors).tensors.values())


class Batcher:
    """Finds by experiment what may be done to a model's batches.

    Attributes:
        separable: the rows of a batch can be run apart.
    """

    def __init__(self, model: nn.Module, example: Batch) -> None:
        self._outlines: dict[str, Batch] = {}
        self._pad_id = getattr(getattr(model, "config", None), "pad_token_id", None) or 0
        self._fills: dict[int, Tensor] = {}  # by place among the tensors: the padding that the data has
        # A decoder's tokens have a length of their own, which the mask does not tell.
        two_sided = any("decoder" in name or "tgt" in name for name in example.inputs)
        self._along_tokens = along = _along_tokens(example)
        self._ragged = example.mask is not None and not two_sided and _labels_can_be_padded(example, along)
        self.separable = _has_rows(example)
        if self.separable and example.size > _USUAL_ROWS:  # it may be the whole data set
            with suppress(HalkaError):
                run_checked(model, part := example.map(lambda x: x[:_USUAL_ROWS]), 1)
                example = part
        expected = run_checked(model, example, 1)
        if self.separable and self._ragged:
            self._ragged = self._answers_alike(model, example, expected)
        if self.separable and not self._ragged:
            self.separable = self._answers_alike(model, example, expected)

    def _answers_alike(self, model: nn.Module, example: Batch, expected: object) -> bool:
        """Whether the shortest row, alone and with other padding, gets the answer that it got before."""

        def answer(batch: Batch) -> list[Tensor]:
            return answers(named_outputs(run_checked(model, batch, 1)), batch)

        samples = list(self.split(example))
        row = min(range(len(samples)), key=lambda index: samples[index].length)
        outputs = {name: y for name, y in named_outputs(expected).items() if y.is_floating_point()}
        if any(y.shape[:1] != (example.size,) for y in outputs.values()):
            return False
        wanted = answers(
            {name: y[row, None] for name, y in outputs.items()}, example.map(lambda x: x[row, None])
        )
        with suppress(HalkaError):
            sample = samples[row]
            if not _close(answer(self.join([sample])), wanted):
                return False
            if example.mask is not None and 1 < sample.length == example.mask.shape[1]:
                sample = self._shortened(sample)  # the model may take no more tokens than this
                wanted = answer(self.join([sample]))
            return _close(answer(self.join([sample] * 2, spare=1)), wanted)
        return False

    def _shortened(self, sample: Sample) -> Sample:
        tensors = [x[:, :-1] if place in self._along_tokens else x for place, x in enumerate(sample.tensors)]
        return Sample(sample.outline, tensors, sample.length - 1)

    def can_part(self, batch: Batch) -> bool:
        return self.separable and _has_rows(batch)

    def split(self, batch: Batch) -> Iterator[Sample]:
        tensors, mask = [x.detach().to("cpu", copy=True) for x in batch.flat()], batch.mask
        if not self.can_part(batch):
            yield Sample(batch.map(lambda x: x.new_empty(0)), tensors)
            return
        along = self._along_tokens if self._ragged and self._along_tokens <= _along_tokens(batch) else set()
        shapes = [(x.dtype, x.shape[1 + (place in along) :]) for place, x in enumerate(tensors)]
        outline = self._outlines.setdefault(
            repr((batch.map(lambda _: ...), shapes)), batch.map(lambda _: _NONE)
        )
        lengths = [0] * batch.size
        if along and mask is not None:
            lengths = (mask.cpu() * torch.arange(1, mask.shape[1] + 1)).amax(1).clamp(min=1).tolist()
            if not self._fills and min(lengths) < mask.shape[1]:
                self._fills = {place: tensors[place][lengths.index(min(lengths)), -1] for place in along}
        for row, length in enumerate(lengths):
            cut = [
                x[row, None, :length] if place in along else x[row, None] for place, x in enumerate(tensors)
            ]
            yield Sample(outline, cut, length)

    def join(self, samples: Sequence[Sample], spare: int = 0) -> Batch:
        """One batch, padded to its longest sample and `spare` more."""
        first, width = samples[0], max(sample.length for sample in samples)
        if len(samples) == 1 and not spare:
            return first.outline.refilled(first.tensors)
        joined = []
        for place, parts in enumerate(zip(*(sample.tensors for sample in samples), strict=True)):
            if width and place in self._along_tokens:
                whole = parts[0].new_empty(len(parts), width + spare, *parts[0].shape[2:])
                whole[...] = self._fills.get(place, self._usual_fill(first, place))
                for row, part in enumerate(parts):
                    whole[row, : part.shape[1]] = part[0]
                joined.append(whole)
            else:
                joined.append(torch.cat(parts))
        return first.outline.refilled(joined)

    def _usual_fill(self, sample: Sample, place: int) -> int:
        batch, tensor = sample.outline.refilled(sample.tensors), sample.tensors[place]
        name = next((name for name, value in batch.inputs.items() if value is tensor), None)
        if name is None:
            return _IGNORED_LABEL if _is_signed_integer(tensor) else 0
        return self._pad_id if name == "input_ids" else int(name.endswith("padding_mask"))

    def batches(self, samples: Iterable[Sample], size: int | None, random: Random) -> list[Batch]:
        """All the samples, in batches of like lengths, in a random order."""
        kinds = defaultdict(list)
        for sample in samples:
            kinds[id(sample.outline)].append(sample)
        found = []
        for kind in kinds.values():
            random.shuffle(kind)
            kind.sort(key=lambda sample: sample.length)
            while kind:
                work = max(map(work_in, kind[-1].tensors), default=1)
                count = size or max(1, min(_USUAL_ROWS, _MOST_WORK // max(work, 1)))
                found.append(self.join(kind[-count:]))
                del kind[-count:]
        random.shuffle(found)
        return found


_NONE = torch.empty(0)


def _has_rows(batch: Batch) -> bool:
    """Whether each tensor has a row for each sample, and nothing else varies by sample."""

    def is_plain(value: object) -> bool:
        if isinstance(value, dict) or hasattr(value, "keys"):
            return all(map(is_plain, value.values()))  # type: ignore[attr-defined]
        if isinstance(value, list | tuple):
            return all(isinstance(x, Tensor | dict | list | tuple) and is_plain(x) for x in value)
        return value.shape[:1] == (batch.size,) if isinstance(value, Tensor) else not hasattr(value, "shape")

    labelled_by_tensors = batch.label is None or isinstance(batch.label, Tensor | dict | list | tuple)
    return (
        bool(batch.flat())
        and labelled_by_tensors
        and all(map(is_plain, (batch.inputs, batch.label, batch.raw)))
    )


def _along_tokens(batch: Batch) -> set[int]:
    """The places of the tensors that are [rows, tokens, ...]."""
    mask = batch.mask
    return {place for place, x in enumerate(batch.flat()) if mask is not None and x.shape[:2] == mask.shape}


def _labels_can_be_padded(batch: Batch, along_tokens: set[int]) -> bool:
    """Only signed integers have a value that losses ignore. Any other filler would be learned."""
    tensors, inputs = batch.flat(), set(map(id, batch.tensors.values()))
    along = (tensors[place] for place in along_tokens)
    return all(id(x) in inputs or _is_signed_integer(x) for x in along)


def _is_signed_integer(tensor: Tensor) -> bool:
    return tensor.dtype.is_signed and not tensor.is_floating_point()


def _close(found: list[Tensor], wanted: list[Tensor]) -> bool:
    """Loosely, since float rounding tips some activations to the next code."""
    for ours, theirs in zip(found, wanted, strict=True):
        ours, theirs = ours.flatten().nan_to_num(0, 0, 0), theirs.flatten().nan_to_num(0, 0, 0)
        if (
            len(ours) not in (len(theirs), 2 * len(theirs))
            or (ours[: len(theirs)] - theirs).norm() > 0.1 * theirs.norm()
        ):
            return False
    return True
