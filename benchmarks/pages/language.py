"""GGUF files beside llama-quantize's, and the check of the perplexity code."""

import records
from language_cases import CASES

from pages.benchmark import Benchmark
from pages.markdown import counted, paragraphs, table

PERPLEXITY = records.RESULTS / "perplexity.json"


def render(results: dict) -> str:
    machine, perplexity = results["speed"]["machine"], records.read(PERPLEXITY)
    published = perplexity["published"]
    sections = []
    for model in dict.fromkeys(case.model for case in CASES.values()):
        rows = [row for name, case in CASES.items() if case.model == model for row in _rows(results, name)]
        header = [
            model.partition("/")[2],
            "MB",
            "KL, Wikipedia",
            "goal",
            "KL, code",
            "same top token",
            "prompt/s",
            "new tokens/s",
        ]
        sections.append(table(header, rows))
    runs = [
        _run(f"`{' '.join(case.options)}`, {case.model.partition('/')[2]}", results["halka"][name])
        for name, case in CASES.items()
        if not results["halka"][name]["resumed"]
    ]
    return paragraphs(
        *sections,
        f"Speeds are with {counted(machine['threads'], 'thread')} on an {machine['cpu']} with AVX2 alone.",
        table(
            ["run", "bits a weight", "windows", "threads", "minutes", "peak GB"],
            [*runs, _run("1.1 billion weights, `--recipe q4_0`", results["large"]["tinyllama"])],
        ),
        f"`halka evaluate` gives GPT-2 a perplexity of {perplexity['perplexity']:.2f} on WikiText-2's "
        f"validation split, with a window and stride of {published['window']:,}. The published figure is "
        f"{published['perplexity']} ({published['source']}).",
    )


def _rows(results: dict, name: str) -> list[list[str]]:
    case, rows = CASES[name], []
    for who in ("halka", *case.peers):
        found, speed = results["divergence"][name][who], results["speed"][name][who]
        rows.append(
            [
                f"**halka** `{' '.join(case.options)}`" if who == "halka" else f"llama-quantize `{who}`",
                f"{found['bytes'] / 1e6:.1f}",
                f"{found['wikipedia']['kl']:.4f}",
                f"{case.goal}" if case.goal and who == "halka" else "",
                f"{found['code']['kl']:.4f}",
                f"{found['wikipedia']['top_token']:.1f}%",
                f"{speed['prompt']:.0f}",
                f"{speed['generation']:.0f}",
            ]
        )
    return rows


def _run(label: str, run: dict) -> list[str]:
    figures = f"{run['bits_per_weight']:.2f}", run["windows"], run["threads"], f"{run['seconds'] / 60:.1f}"
    return [label, *map(str, figures), f"{run['peak_bytes'] / 1e9:.2f}"]


BENCHMARK = Benchmark(records.RESULTS / "language.json", render)
