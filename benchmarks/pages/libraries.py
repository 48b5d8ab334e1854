"""Output folders beside Optimum's int8, in the libraries that open them."""

from library_cases import CASES, METRICS
from records import RESULTS

from pages.benchmark import Benchmark
from pages.markdown import counted, goals_text, paragraphs, table

_LABELS = {
    "fp32": "fp32",
    "optimum": "Optimum's int8",
    "faster-whisper": "faster-whisper",
    "halka": "**halka**",
}


def render(results: dict) -> str:
    results = {name: results[name] for name in CASES if name in results}
    rows = [row for name, entry in results.items() for row in _rows(name, entry["methods"])]
    made = (f"- {CASES[name].title}: {_made(entry)}." for name, entry in results.items())
    return paragraphs(
        table(["model", "method", "MB", "ms", "speed ÷ Optimum's", "score (change)"], rows, labels=2),
        "\n".join(made),
        goals_text([goal for name, entry in results.items() for goal in _goals(name, entry["methods"])]),
    )


def _rows(name: str, methods: dict) -> list[list[str]]:
    case, exact, rows = CASES[name], methods["fp32"], []
    for method in (method for method in _LABELS if method in methods):
        row, first = methods[method], method == "fp32"
        title = f"{case.title}, {METRICS[case.kind]} of {row['samples']}" * first
        costs = (
            f"{row['bytes'] / 1e6:.1f}",
            f"{row['ms']:,.1f}",
            f"{methods['optimum']['ms'] / row['ms']:.2f}",
        )
        change = f" ({row['score'] - exact['score']:+.2f})" * (not first)
        rows.append([title, _LABELS[method], *costs, f"{row['score']:.2f}{change}"])
    return rows


def _made(entry: dict) -> str:
    ours = entry["methods"]["halka"]
    flags = f"`{' '.join(ours['flags'])}`" if ours["flags"] else "the defaults"
    took = f"{counted(round(ours['seconds'] / 60), 'minute')} on {counted(ours['threads'], 'thread')}"
    return f"{flags}, in {took}" + f"; {entry['summary']}" * bool(entry["summary"])


def _goals(name: str, methods: dict) -> list[tuple[str, bool]]:
    case, ours, exact = CASES[name], methods["halka"], methods["fp32"]
    loss = (ours["score"] - exact["score"]) * (1 if METRICS[case.kind] == "WER" else -1)
    size, speed, gain = ours["bytes"] / 1e6, methods["optimum"]["ms"] / ours["ms"], exact["ms"] / ours["ms"]
    goals = [
        (f"at most {case.most_mb:g} MB", size, size <= case.most_mb),
        (f"a loss of at most {case.most_loss:g}", loss, loss <= case.most_loss),
        (f"{case.speed:g} × Optimum's speed", speed, speed >= case.speed),
    ]
    if case.speed_over_float:
        goals.append((f"{case.speed_over_float:g} × fp32's speed", gain, gain >= case.speed_over_float))
    return [(f"{case.title}, {goal} ({value:.2f})", met) for goal, value, met in goals]


BENCHMARK = Benchmark(RESULTS / "libraries.json", render)
