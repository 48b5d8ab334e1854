"""The results file as rows to show: each with its cut, and with its figures relative to the baseline's."""

from collections.abc import Iterator

from pruning_cases import BASELINE, PRUNING_CASES, Cut, PruningCase

TOOLS = {
    BASELINE: "unpruned",
    "halka": "halka",
    "torch-pruning": "Torch-Pruning",
    "torch": "`torch.nn.utils.prune`",
}

Row = tuple[Cut, dict]


def measured_cases(results: dict) -> Iterator[tuple[PruningCase, dict, list[Row]]]:
    """Each case that has results, its entry in them, and the rows that were built."""
    for name, case in PRUNING_CASES.items():
        if entry := results.get(name):
            built = entry["rows"]
            rows = [
                (cut, _figures(built[row], built[BASELINE])) for row, cut in case.rows.items() if row in built
            ]
            yield case, entry, rows


def _figures(row: dict, baseline: dict) -> dict:
    figures = row | {
        "drop": row["fp32_quality"] - row["quality"],
        "flops_kept": 100 * row["flops"] / baseline["flops"],
    }
    if "latency" in row and "latency" in baseline:
        figures["ms"] = row["latency"]["median_ms"]
        figures["speedup"] = baseline["latency"]["median_ms"] / figures["ms"]
    return figures
