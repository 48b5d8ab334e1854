"""Write the results of cpu_kernels.py into docs/kernel-benchmarks.md, and draw its curves."""

import json

from matplotlib import rc_context
from matplotlib.figure import Figure
from tables import ROOT, table, write_results

START = "<!-- results: written by benchmarks/kernel_tables.py -->"
PEERS = {"onnxruntime": "ONNX Runtime int8", "pytorch": "PyTorch fp32", "torch.sparse": "`torch.sparse`"}
# halka's layer, the peer, and how many times as fast it should be
GOALS = [
    ("1x4 int8 80%", "onnxruntime", 2.5),
    ("fp32 90%", "pytorch", 2.5),
    ("fp32 90%", "torch.sparse", 1.8),
    ("dense int8", "onnxruntime", 0.8),
    ("4-bit", "pytorch", 4),
    ("8-bit", "pytorch", None),
]
MODEL_GOALS = [
    ("distilbert", "dense int8", "quantize_dynamic", "`quantize_dynamic`", 1),
    ("distilbert", "1x4 int8 80%", "onnxruntime", "ONNX Runtime's best int8", 1.5),
    ("resnet18", "fp32 70%", "pytorch folded", "PyTorch fp32, folded", 1.3),
]
TITLES = {"distilbert": "DistilBERT", "resnet18": "ResNet-18"}


def _verdict(ours: float, theirs: float, goal: float | None) -> list[str]:
    missed = " (missed)" * bool(goal and theirs / ours < goal)
    return [f"{theirs:.3g}", f"**{theirs / ours:.2f}**", f"{goal}{missed}" if goal else ""]


def render(results: dict) -> str:
    layers = [
        [
            f"{shape}, {ours}",
            f"{found['ms'][ours]:.3g}",
            f"{found['share'][ours]:.0%}",
            PEERS[peer],
            *_verdict(found["ms"][ours], found["ms"][peer], goal),
        ]
        for ours, peer, goal in GOALS
        for shape, found in results["layers"].items()
        if ours in found["ms"]
    ]
    models = []
    for name, ours, peer, title, goal in MODEL_GOALS:
        ms, scores = results["models"][name], results["build"][name]
        mine, theirs = (
            min((key for key in ms if key.startswith(start)), key=ms.get) for start in (ours, peer)
        )
        accuracies = (
            f"{scores.get(key, scores['pytorch'])['quality']:.2f}" for key in (ours, theirs, "pytorch")
        )
        models.append(
            [
                f"{TITLES[name]}, {mine}",
                f"{ms[mine]:.3g}",
                title,
                *_verdict(ms[mine], ms[theirs], goal),
                *accuracies,
            ]
        )
    peaks, reads, machine = (
        results["layers"]["768→3072"]["peak"],
        results["layers"]["4096→4096"]["peak"],
        results["machine"],
    )
    versions = ", ".join(f"{name} {machine['versions'][name]}" for name in ("torch", "onnxruntime", "numba"))
    return "\n\n".join(
        [
            f"On {results['threads']} threads of an {machine['cpu']} whose best instruction set is "
            f"`{results['isa']}`; {versions}.",
            "## Layers",
            "128 tokens, but one for 4096→4096.",
            table(["layer", "ms", "share of peak", "peer", "its ms", "times as fast", "goal"], layers),
            f"The peaks are {peaks['fp32']:.0f} billion products a second in fp32 and "
            f"{peaks['int8']:.0f} billion in int8. For one token, the peak is reading the weights, at "
            f"{reads['4-bit']:.0f} and {reads['8-bit']:.0f} GB/s.",
            "## Models",
            table(
                [
                    "model",
                    "ms",
                    "peer",
                    "its ms",
                    "times as fast",
                    "goal",
                    "accuracy",
                    "the peer's",
                    "fp32's",
                ],
                models,
            ),
        ]
    )


def draw(curves: dict) -> None:
    figure = Figure(figsize=(11, 3), layout="constrained")
    for axes, (tokens, speeds) in zip(
        figure.subplots(1, len(curves), sharey=True), curves.items(), strict=True
    ):
        for kind, label in (
            ("int8", "int8, 1×4 blocks"),
            ("fp32", "fp32, single weights"),
            ("2:4", "fp32, 2:4"),
        ):
            points = [(100 * float(key.split()[1]), x) for key, x in speeds.items() if key.startswith(kind)]
            axes.plot(*zip(*points, strict=True), "o-", markersize=4, label=label)
        axes.axhline(1, color="grey", linewidth=0.8)
        axes.set(title=f"{int(tokens):,} token{'s' * (tokens != '1')}", xlabel="zeros (%)", yscale="log")
        axes.set_yticks([0.5, 1, 2, 4, 8, 16], ["0.5", "1", "2", "4", "8", "16"])
        axes.minorticks_off()
    figure.axes[0].set_ylabel("speed ÷ PyTorch fp32, 768→3072")
    figure.axes[0].legend(frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "halka"}):
        figure.savefig(ROOT / "docs" / "kernel-curves.svg", metadata={"Date": None})


if __name__ == "__main__":
    found = json.loads((ROOT / "benchmarks" / "results" / "kernels.json").read_text())
    write_results(ROOT / "docs" / "kernel-benchmarks.md", START, render(found))
    draw(found["curves"])
