"""`Target`: what a runtime supports, as named capabilities. Each backend has one."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from halka.errors import RecipeError
from halka.numerics import Format
from halka.spec.steps import PruneStep, Settings

# Without VNNI, x86 adds pairs of uint8 × int8 products in 16 bits: 2 × 255 × 64 is the most that fits.
SAFE_INT8_LIMIT = 64
GROUP = 32
# Of a Conv1d. Below these, copying the windows would take what integers save: an estimate, from the
# operators' times in wav2vec 2.0.
_WIDE_OUTPUTS, _LONG_WINDOW = 256, 64


class Option(NamedTuple):
    """One layer's settings in a quantize step, and its zeros. Without activations, it computes in float."""

    weights: str
    activations: Literal["static", "dynamic"] | None = None
    structure: str = ""
    zeros: float = 0.0
    by_row: bool = False  # one scale for each row, where the name alone would mean groups
    rank: int = 0  # of its factors, if it has them
    rows: int = 0  # of an embedding that stay whole beside those

    @property
    def asked(self) -> str | Format:
        return Format(self.weights) if self.by_row else self.weights

    def grid(self, target: "Target", role: str) -> Format:
        return target.weight_format(self.asked, role, self.activations)

    @property
    def dense(self) -> "Option":
        return self._replace(structure="", zeros=0.0, rank=0, rows=0)

    @property
    def is_narrow(self) -> bool:
        return Format(self.weights).bits < 8


def usual_options() -> dict[str, list[Option]]:
    """Narrow weights are widened when the file is opened, so they save bytes and take int8's time."""
    static = [Option(f"int{bits}", "static") for bits in (8, 7, 6, 5, 4, 3)]
    dynamic = [Option(f"int{bits}", "dynamic") for bits in (8, 6, 4)]
    floats = [Option("int8"), Option("int6"), Option("fp16")]
    stored = [*(Option(f"int{bits}") for bits in (8, 6, 5, 4, 3, 2)), Option("fp16")]
    return {
        "linear": [*static, *dynamic, *floats],
        "conv": [*static, *floats],
        "depthwise": [*static[:3], *floats],
        "embedding": stored,
        "other": stored,
    }


def usual_weights(name: str, role: str, activations: str | None) -> Format:
    plain = Format(name)
    if plain.kind == "float" or plain.bits > 8:
        return plain
    if plain.kind == "codebook":
        return Format(name, group_size=2 * GROUP, scale_dtype="fp16")
    if plain.bits == 8:
        # Depthwise kernels multiply one channel at a time, so they never add pairs.
        return Format(name, limit=SAFE_INT8_LIMIT) if activations and role != "depthwise" else plain
    if activations == "static" or (activations and plain.bits > 4):
        return plain
    if role in ("conv", "depthwise"):
        return Format(name, symmetric=False)
    return Format(name, symmetric=False, group_size=GROUP, scale_dtype="fp16")


def usual_activations(name: str, activations: str, weights: Format) -> Format:
    if activations == "static":
        return Format(name, symmetric=Format(name).kind != "int", granularity="tensor")
    return Format(name, granularity="token")


def usual_multiple(width: int) -> int:
    """Kernels work on 16 or 8 channels at a time. A narrow layer would be left no choice by those."""
    return 16 if width >= 128 else 8 if width >= 32 else 4 if width >= 8 else 1


@dataclass(frozen=True, kw_only=True)
class Target:
    """A `role` is what a layer does: linear, conv, depthwise, embedding or other.

    Attributes:
        kernels: what messages call the code that runs the layers.
        file_name: in an output folder.
        best_weights: (name, role, activations) -> the best weight grid of that name.
        best_activations: (name, activations, weights) -> the best activation grid of that name.
        refusal: (activation grid, activations, weights) -> why it cannot hold them, or None.
        schemes: (weights, activation grid or None) -> whether a `blockwise` target holds those formats.
        advice: what to ask for instead.
        float_roles: (role, activations) -> why such a layer computes in float.
        width_multiple: a layer's width -> the multiple to prune it to, which is also its least width.
        options: by role, the formats that a search chooses among. The first is the default recipe's.
        last_resorts: the weights that all layers get, in turn, if nothing else holds the floor on quality.
        float_overhead: the least that a layer in float takes, as a multiple of its time in integers.
        export_warning: what `halka.quantize` says of a result that the target could not hold, if anything.
    """

    name: str
    kernels: str
    file_name: str
    zeros_notice: str
    default_recipe: str = "int8"
    best_weights: Callable[[str, str, str | None], Format] = usual_weights
    best_activations: Callable[[str, str, Format], Format] = usual_activations
    refusal: Callable[[Format, str, Format], str | None] = lambda grid, activations, weights: None
    schemes: Callable[[Format, Format | None], object] = lambda weights, inputs: True
    advice: str = "'activation_format: int8'"
    float_roles: Mapping[tuple[str, str], str] = field(default_factory=dict)
    width_multiple: Callable[[int], int] = usual_multiple
    options: Mapping[str, list[Option]] = field(default_factory=usual_options)
    last_resorts: tuple[str, ...] = ("fp16", "fp32")
    float_overhead: float = 0
    export_warning: str = ""
    uniform: bool = False  # all blocks of a model must be whole, dense, and of one shape
    all_integer: bool = False  # its files have no float operator, so no layer can stay in float
    skips_zeros: bool = False  # zeros save it time, so that a search may choose them
    static_linears: bool = True  # a linear layer that returns floats can have a static range
    narrow_floats: bool = True  # a layer that computes in float can keep narrow weights
    integer_io: bool = True  # a file can take and give 8-bit tensors
    integer_volumes: bool = True  # convolutions in three dimensions have an integer kernel
    dynamic_windows: bool = False  # a wide Conv1d can have a scale for each window of its input
    block_types: bool = True  # it holds GGUF's block types
    block_offsets: bool = True  # those with offsets too
    blockwise: bool = (
        False  # it holds only language models, which are solved a block at a time and can resume
    )
    float_tables: str = ""  # why such a model's embedding and head stay in float, if they do
    float_values: str = "float32"  # the type whose values its other tensors are rounded to

    def activations_for(self, role: str, asked: str | None) -> str | None:
        return "dynamic" if asked and role == "linear" and not self.static_linears else asked

    def refusal_of(self, settings: Settings) -> str | None:
        """Why it cannot hold a linear layer with these settings, if it holds only some `schemes`."""
        mode = self.activations_for("linear", settings.activations)
        weights = self.weight_format(settings.weights, "linear", mode)
        inputs = self.activation_format(settings.activation_format, mode, weights) if mode else None
        if self.schemes(weights, inputs):
            return None
        return f"{self.kernels} has no kernel for {weights} weights" + f" with {inputs} inputs" * bool(inputs)

    def takes_windows(self, weight: Sequence[int], groups: int) -> bool:
        """Whether a convolution with a weight of this shape can have dynamic int8 activations."""
        plain = self.dynamic_windows and len(weight) == 3 and groups == 1
        return plain and weight[0] >= _WIDE_OUTPUTS and weight[1] * weight[2] >= _LONG_WINDOW

    def notices(self, cuts: Iterable[PruneStep | None]) -> list[str]:
        """What to say of these steps. Where zeros pay, one that names each layer's share needs no advice."""
        told = any(cut and cut.patterns and not (cut.zeros and self.skips_zeros) for cut in cuts)
        return [self.zeros_notice] * told

    def weight_format(self, given: str | Format, role: str, activations: str | None) -> Format:
        return self.best_weights(given, role, activations) if isinstance(given, str) else given

    def activation_format(self, given: str | Format, activations: str, weights: Format) -> Format:
        if isinstance(given, str):
            return self.best_activations(given, activations, weights)
        if given.granularity == "channel":  # a Format's default, so not a choice
            return replace(given, granularity="tensor" if activations == "static" else "token")
        if activations == "static" and given.granularity != "tensor":
            raise RecipeError(
                f"Static activations have one range for each tensor. For a scale for each "
                f"{given.granularity}, use activations='dynamic'."
            )
        return given
