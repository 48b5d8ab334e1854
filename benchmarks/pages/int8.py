"""The int8 recipe beside other quantizers."""

from cases import CASES
from records import RESULTS

from pages.benchmark import Benchmark
from pages.markdown import head_to_head, machine_text, paragraphs, points, shape_text, table, times

LABELS = {
    "pytorch": "PyTorch fp32",
    "fp32": "ONNX Runtime fp32",
    "quantize_dynamic": "PyTorch `quantize_dynamic`",
    "onnxruntime": "ONNX Runtime's quantizer",
    "onnxruntime_fused": "ONNX Runtime's quantizer, fused",
    "nncf": "NNCF on OpenVINO",
    "halka": "**halka int8**",
}
_METRICS = {"accuracy": ("accuracy", "agreement"), "spearman": ("Spearman", "cosine")}


def render(results: dict) -> str:
    models, memory = (list(results.get(part, {}).values()) for part in ("models", "memory"))
    sections = [machine_text(models), *map(_model_section, models)]
    return paragraphs(*sections, *([_memory_section(memory)] if memory else []))


def _model_section(entry: dict) -> str:
    methods, halka = entry["methods"], entry["methods"]["halka"]
    quality, agreement = _METRICS[halka["metric"]]
    header = ["method", "MB", "ms", "halka's ms ÷ this", "samples", f"{quality} (change)", agreement]
    header += ["halka's lead (95% interval)", "build, s"]
    rows = [[LABELS[name], *_cells(name, methods[name], halka)] for name in LABELS if name in methods]
    failures = [
        f"{LABELS[name]} failed: `{row['failed']}`" for name, row in methods.items() if "failed" in row
    ]
    shape, peak = shape_text(entry["timed_shape"]), halka["peak_bytes"] / 1e9
    session = (
        f"Calibrated on {halka['calibration_samples']} samples of `{entry['calibration']}`, evaluated on "
        f"`{entry['evaluation']}`, timed on {shape}. halka's peak memory was {peak:.2f} GB."
    )
    return paragraphs(f"### {entry['model']}", session, table(header, rows), *failures)


def _cells(name: str, row: dict, halka: dict) -> list[str]:
    if "failed" in row:
        return ["failed"]
    ms = row["latency"]["median_ms"]
    speed = [f"{ms:.1f}", f"{halka['latency']['median_ms'] / ms:.2f}"]
    if "bytes" not in row:
        return ["", *speed]
    size, samples = f"{row['bytes'] / 1e6:.1f}", str(row["samples"])
    if name == "fp32":
        return [size, *speed, samples, f"{row['quality']:.2f}"]
    low, high = row["halka_lead_interval"]
    lead = "" if name == "halka" else f"{row['halka_lead']:+.2f} ({low:+.2f} to {high:+.2f})"
    quality = f"{row['quality']:.2f} ({row['quality'] - row['fp32_quality']:+.2f})"
    return [size, *speed, samples, quality, f"{row['agreement']:.2f}", lead, f"{row['seconds']:.0f}"]


def _memory_section(entries: list[dict]) -> str:
    rows = [
        [
            entry["model"],
            str(run["calibration_samples"]),
            f"{run['peak_bytes'] / 1e9:.2f}",
        ]
        for entry in entries
        for run in entry["runs"]
    ]
    header = ["model", "calibration samples", "peak memory, GB"]
    return paragraphs("### Memory against calibration samples", machine_text(entries), table(header, rows))


def summarize(results: dict) -> str:
    rows = []
    for name, entry in results["models"].items():
        halka = entry["methods"]["halka"]
        rows += [
            [
                CASES[name].title,
                LABELS[peer],
                times(row["latency"]["median_ms"] / halka["latency"]["median_ms"]),
                times(row["bytes"] / halka["bytes"]),
                points(row["halka_lead"]),
                times(row["seconds"] / halka["seconds"]),
            ]
            for peer, row in entry["methods"].items()
            if peer not in ("halka", "fp32", "pytorch") and "failed" not in row
        ]
    header = ["model", "peer", "speed", "size", "agreement", "time to build"]
    return head_to_head(header, rows, results["models"].values())


BENCHMARK = Benchmark(
    "Plain int8",
    "The `int8` recipe, with no search, beside three quantizers on the same calibration samples. Each file "
    "is timed at batch 1 in its own runtime.",
    RESULTS / "quantization.json",
    "int8-benchmarks.md",
    render,
    summarize,
)
