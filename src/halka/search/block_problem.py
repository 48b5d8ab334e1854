"""The search over a block type for each of a language model's matrices."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from halka.backends.backend import BlockBackend
from halka.calibration.shards import digest
from halka.calibration.windows import windows_of
from halka.decoders import Decoder
from halka.errors import BudgetError
from halka.files import remove
from halka.measure.costs import working_memory
from halka.numerics.blocks import BLOCK_TYPES
from halka.quantization.decoder.assemble import blank
from halka.quantization.decoder.choose import Errors, Types
from halka.quantization.decoder.run import Solver
from halka.search.clock import Clock
from halka.search.problem import Problem
from halka.search.record import Attempt, Record
from halka.search.space import BYTES, UNITS, Plan
from halka.search.strategy import LEAST_ERROR, MOST_ERROR
from halka.session import Session
from halka.solvers.knapsack import Knapsack
from halka.spec import Budget, Option, Recipe
from halka.steps.run import restricted
from halka.tasks.metrics import Metric

# Estimated KL divergence, from SmolLM2-135M's files: for each percent of perplexity, and for the square of
# each percent of top tokens that change. They tell the search where to try, and set no limit.
_KL_FOR_PERPLEXITY, _KL_FOR_CHANGES = 0.016, 3.8e-4
_MOST_KL = 1e3  # for an estimate that is infinite or not a number
_FLOAT = "fp16"


class BlockProblem(Problem):
    """An error is KL divergence. `recipe` may prune and train, and ends in the step whose types are chosen.

    Making one refuses a size that no file has.
    """

    exact = resumes = True

    def __init__(self, session: Session, budget: Budget, clock: Clock, recipe: Recipe) -> None:
        super().__init__(session, budget, clock)
        assert isinstance(session.backend, BlockBackend)
        self._backend, self._state = session.backend, session.state or session.scratch
        self._solves: dict[str, set[Path]] = {}  # the solver's journals, by plan
        recipe = restricted(recipe, session.task.model, session.layers, session.skip)
        self._recipe, self._model, step = recipe, session.task.model, recipe.steps[-1].quantize
        assert step is not None and session.data.calibration is not None
        with clock.phase("pruning", clock.left()):
            if earlier := recipe.steps[:-1]:
                self._model = session.apply(recipe.model_copy(update={"steps": earlier}))
            self._decoder = Decoder(self._model, session.device)
            windows = windows_of(session.data.calibration.head(step.samples), self._decoder)
            self._solver = Solver(self._decoder, windows, step, self._state, session.seed)
        clock.last.clear()  # that is not done again for each candidate
        self._sizes, self._other_bytes = self._find_sizes()
        smallest = self._other_bytes + sum(min(each.values()) for each in self._sizes.values())
        if budget.max_size and smallest > budget.max_size:
            raise BudgetError(
                f"The smallest GGUF file of this model has {smallest:,} bytes, and the limit is "
                f"{budget.max_size:,}. Raise it, or add a recipe that prunes neurons or layers."
            )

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
            errors = self._solver.errors
        self._space = _BlockSpace(
            errors, self._sizes, self._other_bytes, self._other_memory(), self.session.target.default_recipe
        )

    def space(self, allowed: float, most: float, cuts: bool) -> "_BlockSpace":
        return self._space

    def build(self, plan: Plan | None, new: bool = True, distill: bool = False) -> nn.Module:
        plan = plan or self._space.plain()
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

    def _find_sizes(self) -> tuple[dict[str, dict[str, int]], int]:
        """Each layer's bytes in each type that it can take, and those of the rest of the file."""
        backend, decoder, sizes = self._backend, self._decoder, {}
        for name in self._solver.settings:
            kinds = [
                kind.name for kind in BLOCK_TYPES.values() if decoder.matrices[name][1] % kind.block == 0
            ]
            sizes[name] = {kind: backend.layer_bytes(decoder, name, kind) for kind in kinds}
            if self.budget.limits_quality:
                sizes[name][_FLOAT] = backend.layer_bytes(decoder, name, None)
        types = dict.fromkeys(sizes, self.session.target.default_recipe)
        whole = backend.file_bytes(decoder, types, self.session.options)
        return sizes, whole - sum(sizes[name][kind] for name, kind in types.items())

    def _other_memory(self) -> int:
        """What the runtime takes beside the file."""
        if not self.budget.max_memory:
            return 0
        types = dict.fromkeys(self._sizes, self.session.target.default_recipe)
        runner = self.session.reference(blank(self._decoder, types), "blank")()
        return max(0, working_memory(runner, self.session.timed) - runner.bytes)

    def _step_for(self, plan: Plan) -> dict[str, Any]:
        """The recipe's last step, changed to name the plan's types. The head's is always named."""
        types: Types = {name: option.weights for name, option in plan.formats.items()}
        [(usual, _)], others = Counter(types.values()).most_common(1), defaultdict(list)
        for name, kind in types.items():
            if kind != usual or name == self._decoder.head:
                others[kind].append(self._decoder.paths[name])
        overrides = [{"layers": paths, "weights": kind} for kind, paths in others.items()]
        return self._recipe.to_dict()["steps"][-1]["quantize"] | {"weights": usual, "overrides": overrides}


class _BlockSpace:
    def __init__(
        self,
        errors: Errors,
        sizes: Mapping[str, Mapping[str, int]],
        other_bytes: int,
        other_memory: int,
        usual: str,
    ) -> None:
        self._usual = usual
        self._knapsack, self._kinds = Knapsack(), {name: list(each) for name, each in sizes.items()}
        for name, each in sizes.items():
            table = [[min(_MOST_KL, errors[name].get(kind, 0)), 0, size, size] for kind, size in each.items()]
            self._knapsack.add([self._knapsack.item(len(table))], np.array(table))
        self._knapsack.add(
            [self._knapsack.item(1)], np.array([[0, 0, other_bytes, other_bytes + other_memory]])
        )

    def plain(self) -> Plan:
        return self._plan([*(kinds.index(self._usual) for kinds in self._kinds.values()), 0])

    def solve(self, prices: np.ndarray, limits: np.ndarray) -> Plan | None:
        for slack in (0, 1e-4, 1e-2):  # the solver keeps to a limit only within its tolerance
            choice = self._knapsack.solve(prices, limits * (1 - slack * UNITS[BYTES]))
            if choice is not None and self._knapsack.totals(choice)[BYTES] <= limits[BYTES]:
                return self._plan(choice)
        return None

    def _plan(self, choice: list[int]) -> Plan:
        formats = {
            name: Option(kinds[at]) for (name, kinds), at in zip(self._kinds.items(), choice, strict=False)
        }
        return Plan(formats=formats, totals=tuple(self._knapsack.totals(choice).tolist()))
