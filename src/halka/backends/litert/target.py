"""What LiteRT's int8 specification allows."""

from halka.numerics import Format
from halka.spec import Option, Target

ACTIVATIONS = Format("int8", symmetric=False, granularity="tensor")


def refusal(grid: Format, activations: str, weights: Format) -> str | None:
    plain = weights.name == "int8" and weights.symmetric and not weights.group_size
    problems = {
        "LiteRT's integer kernels take symmetric int8 weights, with a scale for each channel": not plain,
        "LiteRT's integer kernels take static int8 activations": (grid, activations)
        != (ACTIVATIONS, "static"),
    }
    return next((why for why, found in problems.items() if found), None)


TARGET = Target(
    name="litert",
    kernels="LiteRT",
    file_name="model.tflite",
    best_weights=lambda name, role, activations: Format(name),
    refusal=refusal,
    advice="the recipe int8",
    # CMSIS-NN works on four channels at a time. In a narrow layer, each channel is too much of the arena.
    width_multiple=lambda width: 4 if width >= 32 else 2 if width >= 12 else 1,
    options={role: [Option("int8", "static")] for role in ("linear", "conv", "depthwise")},
    last_resorts=(),
    export_warning="The result will not export to LiteRT.",
    zeros_notice=(
        "LiteRT stores and multiplies zeros like any other weight, so they make the file no smaller and no "
        "faster. For that, prune the structure 'channels', 'neurons' or 'layers'."
    ),
    all_integer=True,
    narrow_floats=False,
    integer_volumes=False,
    block_types=False,
)
