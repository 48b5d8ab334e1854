"""The budget search beside the fastest quantizer."""

from records import RESULTS
from search_cases import MAX_DROP, SEARCHES

from pages.benchmark import Benchmark
from pages.int8 import LABELS
from pages.markdown import machine_text, paragraphs, table

_MOST_MEMORY = 8e9


def render(results: dict) -> str:
    entries = _in_order(results)
    header = ["model", "target", "speed ÷ the peer's", "MB", "drop where it chose", "unseen"]
    header += ["minutes, of the limit", "on threads", "GB"]
    goals = table(header, [_goals(name, entry) for name, entry in entries.items()], labels=2)
    header = [
        "model",
        "target",
        "the peer",
        "its drop",
        "its ms",
        "halka's ms",
        "fp32's ms",
        "samples that chose, and unseen",
    ]
    peers = table(header, [_peer(name, entry) for name, entry in entries.items()], labels=3)
    return paragraphs(goals, peers, machine_text(entries.values()))


def _in_order(results: dict) -> dict:
    return {name: results[name] for name in SEARCHES if name in results}


def _drop(entry: dict) -> float:
    return entry["search"]["rungs"][entry["search"]["chosen"]]["drop"]["value"]


def _fastest_peer(methods: dict) -> str:
    """Whatever its accuracy."""
    return min(
        (name for name in methods if name not in ("halka", "fp32")), key=lambda name: methods[name]["ms"]
    )


def _against(text: str, met: bool, goal: str) -> str:
    return f"{text} ({goal})" if met else f"**{text}** ({goal}: missed)"


def _goals(name: str, entry: dict) -> list[str]:
    case, methods, unseen = SEARCHES[name], entry["methods"], entry["unseen"]
    peer = _fastest_peer(methods)
    speed = methods[peer]["ms"] / methods["halka"]["ms"]
    drop = _drop(entry)
    fresh = f"{unseen['agreement']:.1f}% agree"
    if "quality" in unseen:
        lost = unseen["fp32_quality"] - unseen["quality"]
        fresh = f"drop {lost:.2f}"
        if case.unseen_drop:
            fresh = _against(fresh, lost <= case.unseen_drop, f"≤ {case.unseen_drop}")
    return [
        case.source.title,
        case.target,
        _against(f"{speed:.2f}", speed >= case.speed, f"≥ {case.speed}"),
        f"{methods['halka']['bytes'] / 1e6:.1f}",
        _against(f"{drop:.2f}", drop <= MAX_DROP, f"≤ {MAX_DROP}"),
        fresh,
        f"{entry['seconds'] / 60:.1f} of {entry['limit'] / 60:g}",
        str(entry["search_threads"]),
        _against(f"{entry['peak_bytes'] / 1e9:.1f}", entry["peak_bytes"] <= _MOST_MEMORY, "≤ 8"),
    ]


def _peer(name: str, entry: dict) -> list[str]:
    methods = entry["methods"]
    peer = _fastest_peer(methods)
    return [
        SEARCHES[name].source.title,
        SEARCHES[name].target,
        LABELS[peer],
        f"{methods[peer]['drop']:.2f}",
        *(f"{methods[each]['ms']:.1f}" for each in (peer, "halka", "fp32")),
        f"{entry['samples']:,}, {entry['unseen']['samples']:,}",
    ]


BENCHMARK = Benchmark(RESULTS / "search.json", render)
