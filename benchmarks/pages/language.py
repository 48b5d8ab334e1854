"""Language models beside their peers', and the check of the perplexity code."""

import records
from language_cases import CASES, MODELS, PUBLISHED, SHAPES, TEXTS, W4A16_MOST_BYTES, W4A16_MOST_KL

from pages.benchmark import Benchmark
from pages.markdown import goals_text, paragraphs, table

_KL = ["KL, Wikipedia", "chats", "code"]
_W4A16 = {"llm-compressor": "llm-compressor's GPTQ", "halka": "**halka** `--recipe int4-weights`"}


def render(results: dict) -> str:
    sections, goals, runs = [], [], []
    for key, model in MODELS.items():
        cases = results[key]["cases"]
        rows = dict.fromkeys(tuple(row) for name, found in cases.items() for row in _rows(name, found))
        sections.append(table([model.partition("/")[2], "MB", *_KL, "÷ the peer's KL", "÷ its speed"], rows))
        for position, (name, found) in enumerate(cases.items()):
            goals += _goals(name, found)
            if (calibrated := CASES[name].calibrated) or not position:  # the others reuse the first's text
                how = "with data" if calibrated else "writing its own text"
                runs.append(_run(f"{key}, `{' '.join(found['run']['options'])}`, {how}", found["run"]))
    for large in (results[name] for name in SHAPES if name in results):
        runs.append(_run(f"{large['parameters'] / 1e9:.1f} billion weights, `--recipe q4_0`", large))
    in_transformers = [_cells(label, results["w4a16"]["files"][who]) for who, label in _W4A16.items()]
    return paragraphs(
        *sections,
        table(["SmolLM2-135M-Instruct, W4A16 in transformers", "MB", *_KL], in_transformers),
        goals_text(goals + _w4a16_goals(results["w4a16"]["files"])),
        table(["run", "windows", "threads", "minutes", "peak GB"], runs),
        f"`halka evaluate` gives GPT-2 a perplexity of {results['perplexity']['perplexity']:.2f} on "
        f"WikiText-2's validation split, with a window and stride of {PUBLISHED['window']:,}. The published "
        f"figure is {PUBLISHED['perplexity']} ({PUBLISHED['source']}).",
    )


def kl_share(found: dict, kind: str) -> float:
    return found["files"]["halka"][kind] / found["files"]["llama-quantize"][kind]


def speed_share(found: dict) -> float:
    return found["speed"]["halka"] / found["speed"]["llama-quantize"]


def _cells(label: str, file: dict) -> list[str]:
    return [label, f"{file['bytes'] / 1e6:.1f}", *(f"{file[kind]:.4f}" for kind in TEXTS)]


def _rows(name: str, found: dict) -> list[list[str]]:
    case, files = CASES[name], found["files"]
    options = " ".join(found["run"]["options"]) + " --data valid.txt" * case.calibrated
    labels = {"halka": f"**halka** `{options}`", "llama-quantize": f"llama-quantize `{case.peer}`"}
    rows = [
        _cells(labels.get(who, f"auto-round `{case.peer}`, {who.split()[-1]} iterations"), files[who])
        for who in sorted(files, key="halka".__eq__)
    ]
    rows[-1].append(", ".join(f"{kl_share(found, kind):.2f}" for kind in TEXTS))
    rows[-1].append(f"{speed_share(found):.2f}")
    return rows


def _goals(name: str, found: dict) -> list[tuple[str, bool]]:
    case, files, run, goals = CASES[name], found["files"], found["run"], []
    for kind in TEXTS if case.goal else ():
        share = kl_share(found, kind)
        goals.append(
            (f"{name} on {kind}, {share:.2f} of the peer's KL for {case.goal:.2f}", share <= case.goal)
        )
        if others := [files[who][kind] for who in files if who.startswith("auto-round")]:
            goals.append((f"{name} on {kind}, below auto-round", files["halka"][kind] < min(others)))
    if case.speed:
        share = speed_share(found)
        goals.append((f"{name} at {share:.2f} of the peer's speed for {case.speed}", share >= case.speed))
    if case.calibrated:
        goals.append((f"{name} in {run['seconds'] / 60:.1f} minutes for 4", run["seconds"] <= 240))
        goals.append((f"{name} in 2 GB", run["peak_bytes"] <= 2e9))
    return goals


def _w4a16_goals(files: dict) -> list[tuple[str, bool]]:
    ours, theirs = files["halka"], files["llm-compressor"]
    goals = [(f"W4A16 on {x}", ours[x] <= W4A16_MOST_KL and ours[x] < theirs[x]) for x in TEXTS]
    return [*goals, ("W4A16's size", ours["bytes"] <= W4A16_MOST_BYTES)]


def _run(label: str, run: dict) -> list[str]:
    figures = run["windows"], run["threads"], f"{run['seconds'] / 60:.1f}", f"{run['peak_bytes'] / 1e9:.2f}"
    return [label, *map(str, figures)]


BENCHMARK = Benchmark(records.RESULTS / "language.json", render)
