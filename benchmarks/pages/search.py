"""The budget search beside the fastest quantizer."""

from records import RESULTS
from search_cases import MAX_DROP, SEARCHES

from pages.benchmark import Benchmark
from pages.int8 import LABELS
from pages.markdown import machine_text, paragraphs, table

_MOST_MEMORY = 8e9


def render(results: dict) -> str:
    entries = _in_order(results)
    header = ["model", "speed ÷ the peer's", "times smaller", "drop where it chose", "unseen"]
    header += ["minutes, of the limit", "on threads", "GB"]
    goals = table(header, [_goals(name, entry) for name, entry in entries.items()])
    header = [
        "model",
        "the peer",
        "its drop",
        "its ms",
        "halka's ms",
        "fp32's ms",
        "samples that chose, and unseen",
    ]
    peers = table(header, [_peer(name, entry) for name, entry in entries.items()], labels=2)
    return paragraphs(goals, peers, machine_text(entries.values()))


def _in_order(results: dict) -> dict:
    return {name: results[name] for name in SEARCHES if name in results}


def _drop(entry: dict) -> float:
    return entry["search"]["rungs"][entry["search"]["chosen"]]["drop"]["value"]


def _fastest_peer(methods: dict) -> tuple[str, bool]:
    """And whether it is within the budget. If none is, the fastest all the same."""
    peers = [name for name in methods if name not in ("halka", "fp32")]
    within = [name for name in peers if methods[name]["drop"] <= MAX_DROP]
    return min(within or peers, key=lambda name: methods[name]["ms"]), bool(within)


def _against(text: str, met: bool, goal: str) -> str:
    return f"{text} ({goal})" if met else f"**{text}** ({goal}: missed)"


def _goals(name: str, entry: dict) -> list[str]:
    case, methods, unseen = SEARCHES[name], entry["methods"], entry["unseen"]
    peer, _ = _fastest_peer(methods)
    speed = methods[peer]["ms"] / methods["halka"]["ms"]
    smaller = methods["fp32"]["bytes"] / methods["halka"]["bytes"]
    drop = _drop(entry)
    fresh = f"{unseen['agreement']:.1f}% agree"
    if "quality" in unseen:
        lost = unseen["fp32_quality"] - unseen["quality"]
        fresh = f"drop {lost:.2f}"
        if case.unseen_drop:
            fresh = _against(fresh, lost <= case.unseen_drop, f"≤ {case.unseen_drop}")
    ratio = f"{speed:.2f}"
    return [
        case.title,
        _against(ratio, speed >= case.speed, f"≥ {case.speed}") if case.speed else ratio,
        _against(f"{smaller:.2f}", smaller >= case.smaller, f"≥ {case.smaller}"),
        _against(f"{drop:.2f}", drop <= MAX_DROP, f"≤ {MAX_DROP}"),
        fresh,
        f"{entry['seconds'] / 60:.1f} of {entry['limit'] / 60:g}",
        str(entry["search_threads"]),
        _against(f"{entry['peak_bytes'] / 1e9:.1f}", entry["peak_bytes"] <= _MOST_MEMORY, "≤ 8"),
    ]


def _peer(name: str, entry: dict) -> list[str]:
    methods = entry["methods"]
    peer, within = _fastest_peer(methods)
    return [
        SEARCHES[name].title,
        LABELS[peer] + " (over the budget)" * (not within),
        f"{methods[peer]['drop']:.2f}",
        *(f"{methods[each]['ms']:.1f}" for each in (peer, "halka", "fp32")),
        f"{entry['samples']:,}, {entry['unseen']['samples']:,}",
    ]


BENCHMARK = Benchmark(RESULTS / "search.json", render)
