"""A model's layers and prunable groups, as tables for a terminal of 80 columns."""

from collections.abc import Sequence

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from halka.layers import LayerSummary
from halka.measure.results import GroupSummary, Totals
from halka.report.terminal import render_reasons, table
from halka.report.wording import number_text, share_text
from halka.text import size_text

_SCREEN, _GAP = 80, 2
_LEAST_NAME_WIDTH = 16
_GROUP_WIDTH = 29


def render_layers(layers: Sequence[LayerSummary]) -> Table:
    """A row for each layer, and their totals."""
    headers = ["Kind", "Format", "Params", "FLOPs", "Zeros", "Size"]
    cells = [[layer.kind, _format(layer), *_figures(layer, layer.bytes)] for layer in layers]
    totals = ["", "", *_figures(Totals.of(layers), sum(layer.bytes for layer in layers))]
    columns = zip(headers, totals, *cells, strict=True)
    taken = sum(_GAP + max(map(len, "\n".join(column).splitlines())) for column in columns)
    width = max(_LEAST_NAME_WIDTH, _SCREEN - taken)
    rows: list[Sequence[str | Text]] = [
        [_folded(layer.name, width), *row] for layer, row in zip(layers, cells, strict=True)
    ]
    rows.append([Text(cell, "bold") for cell in ("Total", *totals)])
    return table(["Layer", *headers], rows, left=(0, 1, 2))


def _format(layer: LayerSummary) -> str:
    inputs = "" if layer.activations == "float" else f"\n+ {layer.activations}"
    return layer.weights.replace(", ", ",\n") + inputs


def _figures(of: LayerSummary | Totals, size: int) -> list[str]:
    flops = "" if of.flops is None else number_text(of.flops)
    return [number_text(of.parameters), flops, share_text(of.sparsity), size_text(size)]


def render_groups(groups: Sequence[GroupSummary], heading: str) -> list[RenderableType]:
    """A row for each group, and then why each frozen one cannot be cut."""
    rows = [
        [
            group.kind + ("\nfrozen" if group.frozen else ""),
            f"{group.units:,}"
            if group.kept in (None, group.units)
            else f"{group.kept:,} of\n{group.units:,}",
            *(
                "\n".join(_folded(name, _GROUP_WIDTH) for name in names)
                for names in (group.writers, group.readers)
            ),
        ]
        for group in groups
    ]
    frozen = {group.writers[0]: group.frozen for group in groups if group.frozen}
    listed = table(["Kind", "Units", "Written by", "Read by"], rows, left=(0, 2, 3))
    title = Text(f"{heading}: {len(groups) - len(frozen)} of {len(groups)} can be pruned", "bold")
    return [Group("", title, "", listed), *render_reasons("Frozen", frozen)]


def _folded(name: str, width: int) -> str:
    """A layer's name, broken at its dots and indented from the second line."""
    lines: list[str] = []
    for part in (name or "(the model)").split("."):
        if lines and len(lines[-1]) + len(part) < width:
            lines[-1] += f".{part}"
        else:
            lines.append(f" .{part}" if lines else part)
    return "\n".join(lines)
