"""Language models beside their peers', and the check of the perplexity code."""

import records
from language_cases import CASES, TEXTS, W4A16_MOST_BYTES, W4A16_MOST_KL

from pages.benchmark import Benchmark
from pages.markdown import counted, goals_text, paragraphs, table

PERPLEXITY = records.RESULTS / "perplexity.json"
_KL = ["KL, Wikipedia", "chats", "code"]


def render(results: dict) -> str:
    machine, perplexity = results["speed"]["machine"], records.read(PERPLEXITY)
    published, measured = perplexity["published"], {x: CASES[x] for x in CASES if x in results["divergence"]}
    sections = []
    for model in dict.fromkeys(case.model for case in measured.values()):
        rows = [row for name, case in measured.items() if case.model == model for row in _rows(results, name)]
        header = [model.partition("/")[2], "MB", *_KL, "÷ the peer's KL", "÷ its speed"]
        sections.append(table(header, dict.fromkeys(map(tuple, rows))))
    in_transformers = [
        [label, f"{found['bytes'] / 1e6:.1f}", *(f"{found[kind]:.4f}" for kind in TEXTS)]
        for label, found in zip(
            ("**halka** `--recipe int4-weights`", "llm-compressor's GPTQ"),
            results["w4a16"].values(),
            strict=True,
        )
    ]
    runs = [
        _run(f"`{' '.join(CASES[x].options)}`, with data", results["halka"][x])
        for x in measured
        if CASES[x].calibrated
    ]
    runs += [
        _run(f"{x['parameters'] / 1e9:.1f} billion weights, `--recipe q4_0`", x)
        for x in results["large"].values()
    ]
    return paragraphs(
        *sections,
        table(["SmolLM2-135M-Instruct, W4A16 in transformers", "MB", *_KL], in_transformers),
        goals_text([goal for name in measured for goal in _goals(results, name)] + _w4a16_goals(results)),
        table(["run", "windows", "threads", "minutes", "peak GB"], runs),
        f"Times and speeds are with {counted(machine['threads'], 'thread')} on an {machine['cpu']}.",
        f"`halka evaluate` gives GPT-2 a perplexity of {perplexity['perplexity']:.2f} on WikiText-2's "
        f"validation split, with a window and stride of {published['window']:,}. The published figure is "
        f"{published['perplexity']} ({published['source']}).",
    )


def _rows(results: dict, name: str) -> list[list[str]]:
    case, found, speeds = CASES[name], results["divergence"][name], results["speed"].get(name)
    options = " ".join(results["halka"][name]["options"]) + " --data valid.txt" * case.calibrated
    labels = {"halka": f"**halka** `{options}`", "llama-quantize": f"llama-quantize `{case.peer}`"}
    rows = []
    for who in sorted(found, key="halka".__eq__):
        label = labels.get(who, f"auto-round `{case.peer}`, {who.split()[-1]} iterations")
        rows.append([label, f"{found[who]['bytes'] / 1e6:.1f}", *(f"{found[who][x]:.4f}" for x in TEXTS)])
    rows[-1].append(", ".join(f"{found['halka'][x] / found['llama-quantize'][x]:.2f}" for x in TEXTS))
    rows[-1].append(f"{speeds['halka'] / speeds['llama-quantize']:.2f}" if speeds else "")
    return rows


def _goals(results: dict, name: str) -> list[tuple[str, bool]]:
    case, found, goals = CASES[name], results["divergence"][name], []
    for kind in TEXTS if case.goal else ():
        share = found["halka"][kind] / found["llama-quantize"][kind]
        goals.append(
            (f"{name} on {kind}, {share:.2f} of the peer's KL for {case.goal:.2f}", share <= case.goal)
        )
        if others := [found[who][kind] for who in found if who.startswith("auto-round")]:
            goals.append((f"{name} on {kind}, below auto-round", found["halka"][kind] < min(others)))
    if case.speed and (speeds := results["speed"].get(name)):
        share = speeds["halka"] / speeds["llama-quantize"]
        goals.append((f"{name} at {share:.2f} of the peer's speed for {case.speed}", share >= case.speed))
    if case.calibrated:
        run = results["halka"][name]
        goals.append((f"{name} in {run['seconds'] / 60:.1f} minutes for 4", run["seconds"] <= 240))
        goals.append((f"{name} in 2 GB", run["peak_bytes"] <= 2e9))
    return goals


def _w4a16_goals(results: dict) -> list[tuple[str, bool]]:
    ours, theirs = results["w4a16"]["halka"], results["w4a16"]["llm-compressor"]
    goals = [(f"W4A16 on {x}", ours[x] <= W4A16_MOST_KL and ours[x] < theirs[x]) for x in TEXTS]
    return [*goals, ("W4A16's size", ours["bytes"] <= W4A16_MOST_BYTES)]


def _run(label: str, run: dict) -> list[str]:
    figures = run["windows"], run["threads"], f"{run['seconds'] / 60:.1f}", f"{run['peak_bytes'] / 1e9:.2f}"
    return [label, *map(str, figures)]


BENCHMARK = Benchmark(records.RESULTS / "language.json", render)
