"""ONNX files from elsewhere, beside other quantizers."""

from records import RESULTS

from pages.benchmark import Benchmark
from pages.markdown import goals_text, paragraphs, table

PEERS = "ONNX Runtime, static", "ONNX Runtime, dynamic", "NNCF", "onnxsim"
FROM_PYTORCH = "halka, from PyTorch"
_CASES = {
    "minilm": ("all-MiniLM-L6-v2", "cosine", ".4f"),
    "ocr": ("PP-OCRv4's detector / recognizer", "% of lines the same", ".1f"),
    "voice": ("Piper's ljspeech-medium", "WER", ".2f"),
    "resnet18": ("ResNet-18", "% of answers the same", ".1f"),
}


def render(results: dict) -> str:
    results = {name: results[name] for name in _CASES if name in results}
    rows = [row for name, entry in results.items() for row in _rows(name, entry["methods"])]
    return paragraphs(
        table(["file", "method", "MB", "ms", "speed ÷ fp32's", "score"], rows, labels=2),
        goals_text([goal for name, entry in results.items() for goal in _goals(name, entry["methods"])]),
    )


def _ratios(top: dict, bottom: dict, key: str) -> list[float]:
    return [top["parts"][part][key] / own[key] for part, own in bottom["parts"].items()]


def _rows(name: str, methods: dict) -> list[list[str]]:
    (title, metric, form), exact, rows = _CASES[name], methods["fp32"], []
    for method in (x for x in ("fp32", *PEERS, FROM_PYTORCH, "halka") if x in methods):
        first = f"{title}: {metric}, of {exact['samples']:,}" * (method == "fp32")
        label, own = "**halka**" if method == "halka" else method, methods[method]
        if "parts" not in own:
            rows.append([first, label, "fails"])
            continue
        sizes = (f"{part['bytes'] / 1e6:.1f}" for part in own["parts"].values())
        times = (f"{part['ms']:.1f}" for part in own["parts"].values())
        gains = (f"{gain:.2f}" for gain in _ratios(exact, own, "ms"))
        rows.append([first, label, *map(" / ".join, (sizes, times, gains)), format(own["score"], form)])
    return rows


def _goals(name: str, methods: dict) -> list[tuple[str, bool]]:
    ours, exact = methods["halka"], methods["fp32"]
    smaller, faster = (min(_ratios(exact, ours, key)) for key in ("bytes", "ms"))
    score, megabytes = ours["score"], sum(part["bytes"] for part in ours["parts"].values()) / 1e6
    if name == "minilm":
        lead = min(min(_ratios(methods[peer], ours, "ms")) for peer in PEERS if "parts" in methods[peer])
        goals = [
            ("at most 24 MB", megabytes, megabytes <= 24),
            ("a cosine of 0.995", score, score >= 0.995),
            ("1.7 × fp32's speed", faster, faster >= 1.7),
            ("the speed of the fastest peer", lead, lead >= 1),
        ]
    elif name == "resnet18":
        twin = methods[FROM_PYTORCH]
        [size], [time], loss = _ratios(ours, twin, "bytes"), _ratios(ours, twin, "ms"), twin["score"] - score
        goals = [
            ("the size from PyTorch", size, size <= 1.01),
            ("agreement within 0.5 points of the file from PyTorch", loss, loss <= 0.5),
            ("time within 5% of the file from PyTorch", time, time <= 1.05),
        ]
    else:
        least, rise = 2.5 if name == "ocr" else 3, score - exact["score"]
        goals = [
            (f"{least:g} × smaller", smaller, smaller >= least),
            ("98% of lines the same", score, score >= 98)
            if name == "ocr"
            else ("a WER at most 1 point higher", rise, rise <= 1),
            ("fp32's speed", faster, faster >= 1),
        ]
    return [(f"{_CASES[name][0]}, {goal} ({value:.4g})", met) for goal, value, met in goals]


BENCHMARK = Benchmark(RESULTS / "onnx_files.json", render)
