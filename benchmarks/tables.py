"""Write the results of quantization.py into docs/benchmarks.md, between its two markers."""

import argparse
import json
from pathlib import Path

ROOT = Path(__file__).parent.parent
START, END = "<!-- results: written by benchmarks/tables.py -->", "<!-- end of results -->"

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
    sections = [_model_section(entry) for entry in results["models"].values()]
    if results["memory"]:
        sections.append(_memory_section(list(results["memory"].values())))
    entries = [*results["models"].values(), *results["memory"].values()]
    return "\n\n".join([*dict.fromkeys(map(machine_text, entries)), *sections])


def _model_section(entry: dict) -> str:
    methods, halka = entry["methods"], entry["methods"]["halka"]
    quality, agreement = _METRICS[halka["metric"]]
    header = ["method", "MB", "ms", "halka's ms ÷ this", "samples", f"{quality} (change)", agreement]
    header += ["halka's lead (95% interval)", "build, s"]
    rows = [[LABELS[name], *_cells(name, methods[name], halka)] for name in LABELS if name in methods]
    failures = [
        f"{LABELS[name]} failed: `{row['failed']}`" for name, row in methods.items() if "failed" in row
    ]
    shape, peak = " × ".join(map(str, entry["timed_shape"])), halka["peak_bytes"] / 1e9
    setting = (
        f"Calibrated on {halka['calibration_samples']} samples of `{entry['calibration']}`, evaluated on "
        f"`{entry['evaluation']}`, timed on {shape}. halka's peak memory was {peak:.2f} GB."
    )
    return "\n\n".join([f"### {entry['model']}", setting, table(header, rows), *failures])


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
    return f"### Memory against calibration samples\n\n{table(header, rows)}"


def machine_text(entry: dict) -> str:
    machine = entry["machine"]
    versions = ", ".join(f"{name} {number}" for name, number in machine["versions"].items())
    return f"Measured with {entry['threads']} threads on {machine['cpu']} ({machine['system']}): {versions}."


def table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---"] + ["---:"] * (len(header) - 1), *rows]
    return "\n".join("| " + " | ".join(line + [""] * (len(header) - len(line))) + " |" for line in lines)


def write_results(path: Path, start: str, text: str) -> None:
    """Replace what a page has between the lines `start` and `END`."""
    page = path.read_text(encoding="utf-8")
    if start not in page or END not in page:
        raise SystemExit(f"{path} needs the lines {start} and {END}")
    before, after = page[: page.index(start)], page[page.index(END) :]
    path.write_text(f"{before}{start}\n\n{text}\n\n{after}", encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=ROOT / "benchmarks" / "results" / "quantization.json")
    parser.add_argument("--page", type=Path, default=ROOT / "docs" / "benchmarks.md")
    arguments = parser.parse_args()
    write_results(arguments.page, START, render(json.loads(arguments.results.read_text())))


if __name__ == "__main__":
    main()
