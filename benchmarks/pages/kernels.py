"""The CPU kernels beside PyTorch's and ONNX Runtime's."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from cases import CASES
from records import RESULTS

from pages.benchmark import Benchmark
from pages.markdown import counted, paragraphs, save_svg, table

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
SPARSE_TEXT = "distilbert", "1x4 int8 80%", "onnxruntime", "ONNX Runtime's best int8", 1.5
MODEL_GOALS = [
    ("distilbert", "dense int8", "quantize_dynamic", "`quantize_dynamic`", 1),
    SPARSE_TEXT,
    ("resnet18", "fp32 70%", "pytorch folded", "PyTorch fp32, folded", 1.3),
]
_CURVES = {"int8": "int8, 1×4 blocks", "fp32": "fp32, single weights", "2:4": "fp32, 2:4"}


class _Race(NamedTuple):
    title: str
    ms: float
    peer: str
    peer_ms: float
    goal: float | None

    @property
    def speed(self) -> float:
        return self.peer_ms / self.ms

    def cells(self) -> list[str]:
        goal = f"{self.goal}{' (missed)' * (self.speed < self.goal)}" if self.goal else ""
        return [self.title, f"{self.ms:.3g}", self.peer, f"{self.peer_ms:.3g}", f"**{self.speed:.2f}**", goal]


def _layers(results: dict) -> Iterator[tuple[_Race, float]]:
    """Each with halka's share of the peak."""
    for ours, peer, goal in GOALS:
        for shape, found in results["layers"]["shapes"].items():
            if ours in (ms := found["ms"]):
                yield _Race(f"{shape}, {ours}", ms[ours], PEERS[peer], ms[peer], goal), found["share"][ours]


def model_race(
    results: dict, name: str, ours: str, peer: str, title: str, goal: float
) -> tuple[_Race, list[float]]:
    """Each side in its fastest variant, with the accuracies of halka, the peer and fp32."""
    ms, scores = results[name]["ms"], results[name]["scores"]
    mine, theirs = (min((key for key in ms if key.startswith(x)), key=ms.get) for x in (ours, peer))
    accuracies = [scores.get(key, scores["pytorch"])["quality"] for key in (ours, theirs, "pytorch")]
    return _Race(f"{CASES[name].title}, {mine}", ms[mine], title, ms[theirs], goal), accuracies


def render(results: dict) -> str:
    header = ["ms", "peer", "its ms", "times as fast", "goal"]
    layers = [[*race.cells(), f"{share:.0%}"] for race, share in _layers(results)]
    races = (model_race(results, *goal) for goal in MODEL_GOALS)
    models = [[*race.cells(), *(f"{x:.2f}" for x in accuracies)] for race, accuracies in races]
    peaks, reads = (results["layers"]["shapes"][shape]["peak"] for shape in ("768→3072", "4096→4096"))
    return paragraphs(
        table(["model", *header, "accuracy", "the peer's", "fp32's"], models),
        table(["layer", *header, "share of peak"], layers),
        f"The peaks are {peaks['fp32']:.0f} billion products a second in fp32 and "
        f"{peaks['int8']:.0f} billion in int8. For one token, the peak is reading the weights, at "
        f"{reads['4-bit']:.0f} and {reads['8-bit']:.0f} GB/s.",
    )


def draw(path: Path) -> None:
    """Speed against sparsity, as an SVG file."""
    from matplotlib.figure import Figure  # slow to import, and the tables do without it

    curves, figure = BENCHMARK.read()["curves"]["tokens"], Figure((11, 3), layout="constrained")
    panels = figure.subplots(1, len(curves), sharey=True)
    for axes, (tokens, speeds) in zip(panels, curves.items(), strict=True):
        for kind, label in _CURVES.items():
            line = [(100 * float(key.split()[1]), x) for key, x in speeds.items() if key.startswith(kind)]
            axes.plot(*zip(*line, strict=True), "o-", markersize=4, label=label)
        axes.axhline(1, color="grey", linewidth=0.8)
        axes.set(title=counted(int(tokens), "token"), xlabel="zeros (%)", yscale="log")
        axes.set_yticks([0.5, 1, 2, 4, 8, 16], ["0.5", "1", "2", "4", "8", "16"])
        axes.minorticks_off()
    panels[0].set_ylabel("speed ÷ PyTorch fp32, 768→3072")
    panels[0].legend(frameon=False)
    save_svg(figure, path)


BENCHMARK = Benchmark(RESULTS / "cpu_kernels.json", render)
