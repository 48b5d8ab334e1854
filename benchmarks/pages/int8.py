"""The int8 recipe beside other quantizers."""

from cases import CASES
from records import RESULTS

from pages.benchmark import Benchmark
from pages.markdown import paragraphs, table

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
    return paragraphs(*(_model_section(name, entry) for name, entry in results.items()))


def _model_section(name: str, entry: dict) -> str:
    methods, halka = entry["methods"], entry["methods"]["halka"]
    quality, agreement = _METRICS[halka["metric"]]
    header = ["method", "MB", "ms", "samples", f"{quality} (change)", agreement, "halka's lead", "build, s"]
    rows = [
        [LABELS[method], *_cells(method, methods[method])]
        for method in LABELS
        if method in methods and method != "pytorch"
    ]
    facts = (
        f"**{CASES[name].title}**, calibrated on {halka['calibration_samples']} samples. "
        f"halka's peak memory was {halka['peak_bytes'] / 1e9:.2f} GB."
    )
    if latency := methods.get("pytorch", {}).get("latency"):
        facts += f" PyTorch fp32 takes {latency['median_ms']:.1f} ms."
    failures = [
        f"{LABELS[peer]} failed: `{row['failed']}`" for peer, row in methods.items() if "failed" in row
    ]
    return paragraphs(facts, table(header, rows), *failures)


def _cells(method: str, row: dict) -> list[str]:
    if "failed" in row:
        return ["failed"]
    costs = [f"{row['bytes'] / 1e6:.1f}", f"{row['latency']['median_ms']:.1f}", str(row["samples"])]
    if method == "fp32":
        return [*costs, f"{row['quality']:.2f}"]
    low, high = row["halka_lead_interval"]
    lead = "" if method == "halka" else f"{row['halka_lead']:+.2f} ({low:+.2f} to {high:+.2f})"
    quality = f"{row['quality']:.2f} ({row['quality'] - row['fp32_quality']:+.2f})"
    return [*costs, quality, f"{row['agreement']:.2f}", lead, f"{row['seconds']:.0f}"]


BENCHMARK = Benchmark(RESULTS / "quantization.json", render)
