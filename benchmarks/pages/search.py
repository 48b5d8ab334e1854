"""The budget search beside the fastest quantizer."""

from records import RESULTS
from search_cases import MAX_DROP, SEARCHES

from pages.benchmark import Benchmark
from pages.int8 import LABELS
from pages.markdown import head_to_head, machine_text, paragraphs, points, table, times

_MOST_MEMORY = 8e9


def render(results: dict) -> str:
    entries = _in_order(results)
    header = ["model", "speed ÷ fastest peer's", "times smaller", "drop where it chose", "unseen"]
    header += ["minutes, of the limit", "on threads", "GB"]
    goals = table(header, [_goals(name, entry) for name, entry in entries.items()])
    sections = (_section(name, entry) for name, entry in entries.items())
    return paragraphs(machine_text(entries.values()), goals, *sections)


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
    peer, within = _fastest_peer(methods)
    speed = methods[peer]["ms"] / methods["halka"]["ms"]
    smaller = methods["fp32"]["bytes"] / methods["halka"]["bytes"]
    drop = _drop(entry)
    fresh = f"{unseen['agreement']:.1f}% agree"
    if "quality" in unseen:
        lost = unseen["fp32_quality"] - unseen["quality"]
        fresh = f"drop {lost:.2f}"
        if case.unseen_drop:
            fresh = _against(fresh, lost <= case.unseen_drop, f"≤ {case.unseen_drop}")
    ratio = f"{speed:.2f}" + "†" * (not within)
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


def _section(name: str, entry: dict) -> str:
    methods, search = entry["methods"], entry["search"]
    peers = "; ".join(
        f"{LABELS[peer]} {row['ms']:.1f} ms" + f", drop {row['drop']:.2f}" * (peer != "fp32")
        for peer, row in methods.items()
        if peer != "halka"
    )
    rows = [
        [
            ("**{}**" if position == search["chosen"] else "{}").format(candidate["summary"]),
            f"{candidate['bytes'] / 1e6:.1f}",
            f"{candidate['speedup']:.2f} ({candidate['predicted_speedup']:.2f})",
            "{:.2f} ({:.2f} to {:.2f})".format(candidate["drop"]["value"], *candidate["drop"]["interval"]),
            f"{candidate['agreement']['value']:.1f}",
            "no" if candidate["misses"] else "yes",
        ]
        for position, candidate in enumerate(search["rungs"])
    ]
    header = ["rung", "MB", "speed-up (predicted)", "drop (95% interval)", "agreement", "passed"]
    phases = sorted(search["seconds"].items(), key=lambda phase: -phase[1])
    spent = ", ".join(f"{phase} {seconds:.0f}" for phase, seconds in phases)
    return paragraphs(
        f"### {SEARCHES[name].title}",
        f"**halka {methods['halka']['ms']:.1f} ms**; {peers}.",
        table(header, rows),
        f"{entry['samples']:,} samples chose, {entry['unseen']['samples']:,} were unseen. Seconds: {spent}.",
    )


def summarize(results: dict) -> str:
    rows = []
    for name, entry in _in_order(results).items():
        methods = entry["methods"]
        peer, within = _fastest_peer(methods)
        theirs, ours = methods[peer], methods["halka"]
        rows.append(
            [
                SEARCHES[name].title,
                LABELS[peer] + " (over the budget)" * (not within),
                times(theirs["ms"] / ours["ms"]),
                times(theirs["bytes"] / ours["bytes"]),
                points(theirs["drop"] - _drop(entry)),
                times(theirs["seconds"] / entry["seconds"]),
            ]
        )
    header = ["model", "peer", "speed", "size", "accuracy", "time to build"]
    return head_to_head(header, rows, results.values())


BENCHMARK = Benchmark(
    "Under a budget",
    f"`halka compress --max-drop {MAX_DROP}` beside the fastest of ONNX Runtime's quantizer and NNCF that is "
    "within the same budget, at batch 1. Accuracy is on the data that the search chose by, which flatters "
    "halka; ViT's peers had only a part of it.",
    RESULTS / "search.json",
    "search-benchmarks.md",
    render,
    summarize,
)
