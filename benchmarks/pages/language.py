"""GGUF files beside llama-quantize's, and the check of the perplexity code."""

import records
from language_cases import CASES

from pages.benchmark import Benchmark
from pages.markdown import counted, head_to_head, paragraphs, table, times

PERPLEXITY = records.RESULTS / "perplexity.json"


def render(results: dict) -> str:
    machine, perplexity = results["speed"]["machine"], records.read(PERPLEXITY)
    published = perplexity["published"]
    sections = []
    for model in dict.fromkeys(case.model for case in CASES.values()):
        rows = [row for name, case in CASES.items() if case.model == model for row in _rows(results, name)]
        header = [
            "file",
            "MB",
            "KL, Wikipedia",
            "goal",
            "KL, code",
            "same top token",
            "prompt/s",
            "new tokens/s",
        ]
        sections += [f"## {model.partition('/')[2]}", table(header, rows)]
    runs = [
        _run(f"`{' '.join(case.options)}`, {case.model.partition('/')[2]}", results["halka"][name])
        for name, case in CASES.items()
        if not results["halka"][name]["resumed"]
    ]
    return paragraphs(
        *sections,
        f"Speeds are with {counted(machine['threads'], 'thread')} on an {machine['cpu']} with AVX2 alone.",
        "## Time and memory",
        table(
            ["run", "bits a weight", "windows", "threads", "minutes", "peak GB"],
            [*runs, _run("1.1 billion weights, `--recipe q4_0`", results["large"]["tinyllama"])],
        ),
        "## The perplexity code",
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


def summarize(results: dict) -> str:
    rows = []
    for name, case in CASES.items():
        found, speed = results["divergence"][name], results["speed"][name]
        rows += [
            [
                f"{case.model.partition('/')[2]}, `{' '.join(case.options)}`",
                f"`{peer}`",
                *(times(speed["halka"][rate] / speed[peer][rate]) for rate in ("prompt", "generation")),
                times(found[peer]["bytes"] / found["halka"]["bytes"]),
                *(times(found[peer][x]["kl"] / found["halka"][x]["kl"]) for x in ("wikipedia", "code")),
            ]
            for peer in case.peers
        ]
    header = ["model", "peer", "prompt speed", "generation speed", "size", "KL, Wikipedia", "KL, code"]
    machine = results["speed"]["machine"]
    return head_to_head(header, rows, [{"machine": machine, "threads": machine["threads"]}])


BENCHMARK = Benchmark(
    "Language models",
    "GGUF files beside `llama-quantize`'s with an importance matrix, both calibrated on the same Wikipedia "
    "text, and measured by llama.cpp. KL is the divergence from the F16 file.",
    records.RESULTS / "language.json",
    "language-benchmarks.md",
    render,
    summarize,
)
