"""The budget search beside the fastest quantizer."""

from records import RESULTS
from search_cases import MAX_DROP, SEARCHES

from pages.benchmark import Benchmark
from pages.int8 import LABELS
from pages.markdown import paragraphs, table

_MOST_MEMORY = 8e9


def render(results: dict) -> str:
    entries = in_order(results)
    header = [
        "model",
        "speed ÷ the peer's",
        "as ONNX",
        "MB",
        "working memory",
        "drop where it chose",
        "unseen",
    ]
    goals = table(header, [_goals(name, entry) for name, entry in entries.items()], labels=1)
    header = [
        "model",
        "halka's choice",
        "the peer",
        "its drop",
        "unseen",
        "its ms",
        "halka's ms",
        "fp32's ms",
    ]
    header += ["samples that chose, and unseen", "minutes", "GB"]
    peers = table(header, [_run(name, entry) for name, entry in entries.items()], labels=3)
    return paragraphs(goals, peers)


def in_order(results: dict) -> dict:
    return {name: results[name] for name in SEARCHES if name in results}


def _chosen(entry: dict) -> dict:
    return entry["search"]["rungs"][entry["search"]["chosen"]]


def fastest_peer(methods: dict) -> str:
    """Whatever its accuracy."""
    return min(
        (name for name in methods if name not in ("halka", "halka_onnx", "fp32")),
        key=lambda name: methods[name]["ms"],
    )


def lead(methods: dict) -> float:
    return methods[fastest_peer(methods)]["ms"] / methods["halka"]["ms"]


def _against(text: str, met: bool, goal: str) -> str:
    return f"{text} ({goal})" if met else f"**{text}** ({goal}: missed)"


def _goals(name: str, entry: dict) -> list[str]:
    case, methods = SEARCHES[name], entry["methods"]
    peer, speed = fastest_peer(methods), lead(methods)
    as_onnx = methods.get("halka" if entry["target"] == "onnx" else "halka_onnx")
    drop = _chosen(entry)["drop"]["value"]
    return [
        case.source.title,
        _against(f"{speed:.2f}", speed >= case.speed, f"≥ {case.speed}"),
        f"{methods[peer]['ms'] / as_onnx['ms']:.2f}" if as_onnx else "",
        _megabytes(methods["halka"]["bytes"], case.size),
        _megabytes(methods["halka"]["memory"], case.memory),
        _against(f"{drop:.2f}", drop <= MAX_DROP, f"≤ {MAX_DROP}"),
        _unseen(methods["halka"]["unseen"], case.unseen_drop),
    ]


def _unseen(found: dict, most: float | None = None) -> str:
    if "quality" not in found:
        return f"{found['agreement']:.1f}% agree"
    lost = found["fp32_quality"] - found["quality"]
    return _against(f"drop {lost:.2f}", lost <= most, f"≤ {most}") if most else f"drop {lost:.2f}"


def _megabytes(count: int, most: int | None) -> str:
    text = f"{count / 1e6:.1f}"
    return _against(text, count <= most * 1e6, f"≤ {most}") if most else text


def _run(name: str, entry: dict) -> list[str]:
    methods = entry["methods"]
    peer = fastest_peer(methods)
    return [
        SEARCHES[name].source.title,
        f"{entry['target']}: {_chosen(entry)['summary']}",
        LABELS[peer],
        f"{methods[peer]['drop']:.2f}",
        _unseen(methods[peer]["unseen"]),
        *(f"{methods[each]['ms']:.1f}" for each in (peer, "halka", "fp32")),
        f"{entry['samples']:,}, {methods['halka']['unseen']['samples']:,}",
        f"{entry['seconds'] / 60:.1f} of {entry['limit'] / 60:g}",
        _against(f"{entry['peak_bytes'] / 1e9:.1f}", entry["peak_bytes"] <= _MOST_MEMORY, "≤ 8"),
    ]


BENCHMARK = Benchmark(RESULTS / "search.json", render)
