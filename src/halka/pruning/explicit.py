"""Cutting a model to widths that are given, and measuring what each width would cost it."""

from collections.abc import Callable, Collection, Iterator
from functools import cached_property

import numpy as np
import torch
from torch import nn

from halka.calibration import Probe
from halka.errors import RecipeError
from halka.graph import Bypass, ChannelGroup, find_bypasses, map_channels
from halka.layers import Edit, Manifest
from halka.progress import track
from halka.pruning.depth import bypass_error, removable, removal_edit
from halka.pruning.editing import edited
from halka.pruning.group_edits import edit_for
from halka.pruning.ranking import Curve, Ranking, in_passes, rank, rank_without_data
from halka.pruning.state import Run, known
from halka.pruning.statistics import LayerStatistics
from halka.pruning.widths import TRIALS_PER_GROUP, cuttable, wanted_groups
from halka.solvers import through_measurements


class Prunables:
    """What can be cut from one model, and in which order its units go. It serves any number of cuts.

    Each part draws its own random numbers, so a cut is the same whatever was asked for before.
    """

    def __init__(self, run: Run) -> None:
        self.model, self.example, self._seed = run.snapshot(), run.calls()[0], torch.initial_seed()
        self.manifest, self._selected = Manifest(), run.names(run.selected)
        static = run.capture_to_cut(self.model)
        self._bypasses = find_bypasses(static.captured_graph, static)
        wanted = wanted_groups(map_channels(static.captured_graph), ["channels", "heads"], self._selected)
        self.levels, self._policies = cuttable(self.model, wanted, self.example, run.target, self.manifest)
        self._orders: dict[ChannelGroup, np.ndarray] = {}
        self.stats = None
        if run.batches:
            generator = torch.Generator().manual_seed(self._seed)
            trials = TRIALS_PER_GROUP * len(self.levels)
            self.stats = LayerStatistics(
                static.lift(fold=False), run.batches, trials, generator, thorough=True
            )

    @cached_property
    def blocks(self) -> dict[Bypass, Edit]:
        """The residual blocks and branches that the model runs without."""
        return removable(self.model, self._bypasses, self._selected, self.example, self.manifest)

    def width_errors(self, interest: float) -> Iterator[tuple[ChannelGroup, np.ndarray]]:
        """For each group, the squared error of the output after each number of removals.

        It is measured half-way, and again where it seems to be about `interest`.
        """

        def curve(estimate: np.ndarray, measure: Callable[[int], float]) -> np.ndarray:
            most = len(estimate) - 1
            found = {(half := (most + 1) // 2): measure(half)}
            scaled = through_measurements(estimate, [half], [found[half]])
            near = int(np.clip(np.searchsorted(scaled, interest), max(1, most // 16), most))
            if abs(near - half) < most / 8:
                near = (half + most + 1) // 2
            if near != half:
                found[near] = measure(near)
            return through_measurements(estimate, sorted(found), [found[at] for at in sorted(found)])

        for group, ranking in self._rank(self.levels, curve):
            if ranking.error is None:
                self.manifest.frozen[group.name] = "the effect of cutting it cannot be measured"
            else:
                yield group, ranking.error

    def block_errors(self) -> Iterator[tuple[Bypass, float]]:
        assert self.stats is not None
        probe = self.blocks and Probe(self.model, self.stats.probe.batches, np.inf, centred=True)
        for block in track(self.blocks, "Measuring each block's effect"):
            yield block, bypass_error(self.model, self.blocks, [block], probe)  # type: ignore[arg-type]

    def _rank(
        self, groups: Collection[ChannelGroup], curve: Curve | None
    ) -> Iterator[tuple[ChannelGroup, Ranking]]:
        stats = self.stats
        assert stats is not None
        for chunk, readers in in_passes(stats, self.levels):
            if not (wanted := [group for group in chunk if group in groups]):
                continue
            stats.generator.manual_seed(self._seed)
            seen = stats.gather(readers, True)
            for group in track(wanted, "Ranking units"):
                ranking = rank(stats, group, seen, "second-order", int(self.levels[group][-1]), curve, True)
                self._orders[group] = ranking.order
                yield group, ranking

    def cut(self, run: Run) -> None:
        """Give the run's model the widths that its step names, and drop the blocks that it names."""
        counts = self._counts(run.step.widths)
        blocks = {block.modules[-1]: block for block in (self.blocks if run.step.drop else ())}
        dropped = [
            blocks[known(name, blocks, "drop", self.manifest)] for name in dict.fromkeys(run.step.drop)
        ]
        missing = [group for group in counts if group not in self._orders]
        if self.stats is None:
            self._orders |= {g: rank_without_data(self.model, g, "l2", run.generator).order for g in missing}
        else:
            list(self._rank(missing, None))
            self.stats.generator.manual_seed(self._seed)
        torch.manual_seed(self._seed)
        run.manifest.frozen |= self.manifest.frozen
        run.manifest.note("removed.", [block.modules[-1] for block in dropped])
        removal = {group: self._orders[group][:count] for group, count in counts.items()}
        edits = [edit_for(self.model, removal, self._policies)] if removal else []
        edits += [removal_edit(self.model, self.blocks, dropped, self.example)] if dropped else []
        run.apply(edits, self.stats)

    def narrowed(self, widths: dict[str, int]) -> nn.Module:
        """A model that has these widths, and is good for nothing but its shapes."""
        removal = {group: np.arange(count) for group, count in self._counts(widths).items()}
        return edited(self.model, edit_for(self.model, removal, self._policies)) if removal else self.model

    def _counts(self, widths: dict[str, int]) -> dict[ChannelGroup, int]:
        groups, counts = {group.name: group for group in self.levels}, {}
        for name, width in widths.items():
            group = groups[known(name, groups, "widths", self.manifest)]
            least = group.size - self.levels[group][-1]
            if not least <= width <= group.size:
                raise RecipeError(f"'{name}' can keep {least} to {group.size} {group.kind}, not {width}.")
            counts[group] = group.size - width
        return {group: count for group, count in counts.items() if count}
