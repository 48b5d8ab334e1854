"""The models of the pruning benchmark, the cuts made in each, and the goals set for them."""

from dataclasses import dataclass, field, replace

from cases import CASES, Case

BASELINE = "fp32"


@dataclass(frozen=True)
class Cut:
    """One row. `structure` to `layers` are arguments of `halka.prune`, which a peer's row imitates.

    `goals` gives the least or the most that some of the row's figures should be.
    """

    tool: str
    structure: tuple[str, ...] = ()
    keep_flops: float | None = None
    amount: float | None = None
    layers: tuple[str, ...] | None = None
    weights: str | None = None  # quantize, to this format, the result of the same cut
    goals: dict[str, float] = field(default_factory=dict)

    @property
    def name(self) -> str:
        if self.tool == BASELINE:
            return BASELINE
        what = "flops" if self.keep_flops else self.structure[0].replace(":", "of")
        parts = self.tool, what, self.keep_flops or self.amount, self.weights
        return "-".join(str(part) for part in parts if part)

    @property
    def unquantized(self) -> "Cut":
        return replace(self, weights=None)

    @property
    def by_peer(self) -> "Cut":
        return replace(self, tool="torch-pruning" if self.keep_flops else "torch", goals={})


@dataclass(frozen=True)
class PruningCase:
    """`inner` and `attention` tell Torch-Pruning where to cut, by globs of the layers' names."""

    source: Case
    inner: tuple[str, ...]  # the layers whose outputs stay inside a residual block
    attention: tuple[str, ...]  # the query, key and value projections
    cuts: tuple[Cut, ...]

    @property
    def rows(self) -> dict[str, Cut]:
        return {cut.name: cut for cut in (Cut(BASELINE), *self.cuts)}


def _with_peer(cut: Cut) -> tuple[Cut, Cut]:
    return cut, cut.by_peer


def _shapes(structure: tuple[str, ...], keep_flops: float, **goals: float) -> tuple[Cut, Cut]:
    return _with_peer(Cut("halka", structure, keep_flops, goals=goals))


def _source(name: str, calibration: int, evaluation: int | None = None) -> Case:
    return replace(CASES[name], calibration_samples=calibration, samples=evaluation)


_CHANNELS, _TRANSFORMER = ("channels",), ("neurons", "heads")
_ENCODER = Cut("halka", ("weights",), amount=0.8, layers=("distilbert.transformer",))

PRUNING_CASES = {
    "distilbert": PruningCase(
        # Most of SST-2's training rows are short phrases, but it is used on sentences.
        replace(_source("distilbert", 768), fewest_words=15),
        ("*.lin1",),
        ("*.[qkv]_lin",),
        (
            *_shapes(_TRANSFORMER, 0.3, quality=90.0, agreement=94.5, speedup=2.5, seconds=600),
            *_shapes(_TRANSFORMER, 0.2),
            *_with_peer(replace(_ENCODER, goals={"quality": 87.5})),
            replace(_ENCODER, weights="int8", goals={"weight_bytes": 9.0}),
        ),
    ),
    "resnet18": PruningCase(
        _source("resnet18", 512),
        ("layer*.conv1",),
        (),
        (
            *_shapes(_CHANNELS, 0.8, drop=4.0, speedup=1.15),
            *_shapes(_CHANNELS, 0.6),
            *_with_peer(Cut("halka", ("weights",), amount=0.5, goals={"drop": 1.0})),
            *_with_peer(Cut("halka", ("2:4",), goals={"drop": 2.0})),
        ),
    ),
    "vit": PruningCase(
        _source("vit", 64, 200),
        ("*.fc1",),
        ("*.[qkv]_proj",),
        (*_shapes(_TRANSFORMER, 0.8), *_shapes(_TRANSFORMER, 0.6)),
    ),
}
