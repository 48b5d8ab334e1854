"""The search over a block type for each of a language model's matrices."""

import math
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from halka.backends.backend import BlockBackend
from halka.backends.runner import Runner
from halka.calibration.shards import digest
from halka.calibration.windows import windows_of
from halka.decoders import Decoder
from halka.errors import BudgetError
from halka.files import remove
from halka.measure.costs import working_memory
from halka.measure.results import Latency
from halka.numerics.blocks import BLOCK_TYPES
from halka.quantization.decoder.allocate import FLOAT, Allocator, Mix
from halka.quantization.decoder.assemble import blank
from halka.quantization.decoder.run import Solver
from halka.search.block_speed import BlockSpeed
from halka.search.clock import Clock
from halka.search.problem import Problem
from halka.search.record import Attempt, Record
from halka.search.space import BYTES, ERROR, MS, UNITS, Plan
from halka.search.strategy import LEAST_ERROR, MOST_ERROR, SPEED_MARGIN
from halka.session import Session
from halka.spec import Budget, Option, Recipe
from halka.steps.run import restricted
from halka.tasks.metrics import Metric

# Estimated KL divergence, from SmolLM2-135M's files: for each percent of perplexity, and for the square of
# each percent of top tokens that change. They tell the search where to try, and set no limit.
_KL_FOR_PERPLEXITY, _KL_FOR_CHANGES = 0.016, 3.8e-4
_NOISE = 1.1  # of a measured speed-up


class BlockProblem(Problem):
    """An error is KL divergence. `recipe` may prune and train, and ends in the step whose types are chosen.

    Making one refuses a size or a speed that no file has.
    """

    exact = resumes = True

    def __init__(self, session: Session, budget: Budget, clock: Clock, recipe: Recipe) -> None:
        super().__init__(session, budget, clock)
        backend = session.backend
        assert isinstance(backend, BlockBackend)
        self._backend, self._state = backend, session.state or session.scratch
        self._solves: dict[str, set[Path]] = {}  # the solver's journals, by plan
        recipe = restricted(recipe, session.task.model, session.layers, session.skip)
        self._recipe, self._model, step = recipe, session.task.model, recipe.steps[-1].quantize
        assert step is not None and session.data.calibration is not None
        with clock.phase("pruning", clock.left()):
            if earlier := recipe.steps[:-1]:
                self._model = session.apply(recipe.model_copy(update={"steps": earlier}))
            self._decoder = decoder = Decoder(self._model, session.device)
            windows = windows_of(session.data.calibration.head(step.samples), decoder)
            footprints = backend.footprints(decoder)
            self._solver = Solver(
                decoder, windows, step, session.target, footprints, self._state, session.seed
            )
        clock.last.clear()  # that is not done again for each candidate
        self._kinds = [*BLOCK_TYPES, *[FLOAT] * bool(budget.limits_quality or budget.speedup)]
        self._usual = dict.fromkeys(self._solver.settings, session.target.default_recipe)
        self._header = backend.header_bytes(decoder, session.options)
        self._speed: BlockSpeed | None = None
        if budget.max_size and (smallest := self._allocator(0).least_bytes) > budget.max_size:
            raise BudgetError(
                f"The smallest GGUF file of this model has {smallest:,} bytes, and the limit is "
                f"{budget.max_size:,}. Raise it, or add a recipe that prunes neurons or layers."
            )
        if budget.speedup:
            with clock.phase("timing", clock.left()):
                self._time_types(budget.speedup)

    @property
    def fingerprint(self) -> object:
        metadata = self._backend.metadata(self._decoder, self.session.options)
        return self._solver.fingerprint, digest(self._solver.windows), self._recipe.to_yaml(), metadata

    def expected_error(self, score: Metric | None, agreement: Metric | None) -> float:
        drop, least, guesses = self.budget.max_drop, self.budget.min_agreement, [MOST_ERROR]
        if drop is not None:
            guesses.append(_KL_FOR_PERPLEXITY * drop)
        if least is not None:
            guesses.append(_KL_FOR_CHANGES * (100 - least) ** 2)
        return max(min(guesses), LEAST_ERROR)

    def start(self, record: Record) -> None:
        with self.clock.phase("measuring sensitivity", self.clock.left()):
            assert self._solver.errors is not None
        self._allocation = self._allocator(self._other_memory())
        if self._speed and self.budget.speedup and not self.budget.limits_quality:
            with self.clock.phase("timing", self.clock.left()):
                self._aim(self._speed, self.budget.speedup)

    def space(self, allowed: float, most: float, cuts: bool) -> "BlockProblem":
        return self

    def plain(self) -> Plan:
        return _plan(Mix(self._usual, (), self._allocation.totals(self._usual)))

    def solve(self, prices: np.ndarray, limits: np.ndarray) -> Plan | None:
        return None if (mix := self._allocation.solve(prices, limits)) is None else _plan(mix)

    def latencies(self, plan: Plan, runner: Runner) -> tuple[Latency, Latency] | None:
        return self._speed.latencies(runner, plan.totals[MS]) if self._speed else None

    def build(self, plan: Plan | None, new: bool = True, distill: bool = False) -> nn.Module:
        plan = plan or self.plain()
        recipe = Recipe.load(self._recipe.to_dict() | {"steps": [{"quantize": self._step_for(plan)}]})
        earlier = set(self._state.glob("solve-*"))
        with self.clock.phase("quantizing", self.clock.left()):
            model = self.session.apply(recipe, self._model)
        self._solves[repr(plan)] = set(self._state.glob("solve-*")) - earlier
        return model

    def discard(self, plan: Plan) -> None:
        for folder in self._solves.pop(repr(plan), ()):
            remove(folder)

    def describe(self, plan: Plan, model: nn.Module | None = None) -> str:
        return f"{8 * plan.totals[BYTES] / self._decoder.parameters:.2f} bits a weight"

    def restore(self, attempt: Attempt, folder: Path) -> nn.Module:
        """Its blocks are in the solver's journal."""
        self.clock.limit = math.inf
        return self.build(attempt.plan)

    def _allocator(self, other_memory: int) -> Allocator:
        def errors(matrix: str, kind: str) -> float:
            assert self._solver.errors is not None
            return self._solver.errors(matrix, kind)

        beside, times = (
            (0, 0, self._header, self._header + other_memory),
            self._speed.ms if self._speed else None,
        )
        return Allocator(self._solver.footprints, self._solver.settings, self._kinds, errors, times, beside)

    def _time_types(self, wanted: float) -> None:
        """A file of the fastest types shows what else a token takes, and whether any is fast enough."""
        [plain, *_] = footprints = self._solver.footprints
        kinds = {kind for each in footprints for name in self._usual for kind in each.kinds(name)}
        self._speed = speed = BlockSpeed(self.session, self._decoder, sorted(kinds))
        fastest = {x: min(plain.kinds(x), key=lambda kind: speed.ms(plain, x, kind)) for x in self._usual}
        ms = sum(speed.ms(plain, name, fastest.get(name, FLOAT)) for name in plain.shapes)
        if (most := speed.speedup(fastest, ms)) * _NOISE < wanted:
            raise BudgetError(
                f"The fastest GGUF file of this model generates {most:.2f}× as fast as the original here, "
                f"and the limit is {wanted:g}×. Lower it, or add a recipe that prunes neurons or layers."
            )
        self.float_ms = max(most, wanted * (1 + SPEED_MARGIN)) * ms * 1.001

    def _aim(self, speed: BlockSpeed, wanted: float) -> None:
        """Time the likeliest mix before it is solved, and make the tables agree with it."""
        assert self.float_ms is not None
        limits = [
            math.inf,
            self.float_ms / wanted / (1 + SPEED_MARGIN),
            self.budget.max_size,
            self.budget.max_memory,
        ]
        if mix := self._allocation.solve(UNITS[ERROR], np.array([each or math.inf for each in limits])):
            self.float_ms = speed.speedup(mix.types, mix.totals[MS]) * mix.totals[MS]

    def _other_memory(self) -> int:
        """What the runtime takes beside the file."""
        if not self.budget.max_memory:
            return 0
        runner = self.session.reference(blank(self._decoder, self._usual), "blank")()
        return max(0, working_memory(runner, self.session.timed) - runner.bytes)

    def _step_for(self, plan: Plan) -> dict[str, Any]:
        """The recipe's last step, changed to name the plan's types. The head's is always named."""
        types = {name: option.weights for name, option in plan.formats.items()}
        [(usual, _)], others = Counter(types.values()).most_common(1), defaultdict(list)
        for name, kind in types.items():
            if kind != usual or name == self._decoder.head:
                others[kind].append(name)
        step = self._recipe.to_dict()["steps"][-1]["quantize"] | {"weights": usual, "pad": list(plan.pad)}
        step["overrides"] = [{"layers": names, "weights": kind} for kind, names in others.items()]
        return step | {"tune": 0} if self.budget.limits_quality else step  # the time goes to more candidates


def _plan(mix: Mix) -> Plan:
    formats = {name: Option(kind) for name, kind in mix.types.items()}
    return Plan(formats=formats, pad=list(mix.pad), totals=tuple(mix.totals.tolist()))
