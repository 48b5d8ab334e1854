"""Files for microcontrollers."""

from statistics import mean

import records

from pages.benchmark import Benchmark
from pages.markdown import goals_text, paragraphs, table

SHARES = {"bytes": 0.5, "arena": 0.7, "multiplications": 0.5}  # of the peer's, which a search is held to
_MOST_LOST = 1
_NAMES = {"ds-cnn": "DS-CNN, spoken digits", "resnet-8": "ResNet-8, Fashion-MNIST"}
_LABELS = {
    "peer": "LiteRT's converter",
    "plain": "**halka**, plain int8",
    "search": "**halka**, within the limits",
    "narrow": "narrowed evenly, trained afresh",
}


def render(results: dict) -> str:
    tables, goals = [], []
    for name, found in ((name, results[name]) for name in _NAMES if name in results):
        stages = {stage: means(found[stage]) for stage in _LABELS}
        rows = [["float", "", "", "", f"{stages['peer']['float']:.2f}"]]
        rows += [_row(_LABELS[stage], each, found[stage]) for stage, each in stages.items()]
        header = [
            _NAMES[name],
            "flash, kB",
            "arena, kB",
            "multiplications, M",
            "accuracy",
            "by seed",
            "agreement",
        ]
        tables.append(table([*header, "minutes"], rows))
        goals += _goals(_NAMES[name].partition(",")[0], stages)
    return paragraphs(*tables, goals_text(goals))


def means(seeds: dict) -> dict[str, float]:
    keys = [key for key, value in next(iter(seeds.values())).items() if isinstance(value, int | float)]
    return {key: mean(each[key] for each in seeds.values()) for key in keys}


def _row(label: str, found: dict, seeds: dict) -> list[str]:
    return [
        label,
        *(f"{found[key] / 1e3:.1f}" for key in ("bytes", "arena")),
        f"{found['multiplications'] / 1e6:.2f}",
        f"{found['accuracy']:.2f}",
        ", ".join(f"{seeds[seed]['accuracy']:.1f}" for seed in sorted(seeds)),
        f"{found['agreement']:.2f}",
        f"{found['seconds'] / 60:.1f}" if "seconds" in found else "",
    ]


def _goals(name: str, stages: dict) -> list[tuple[str, bool]]:
    peer, plain, search, narrow = stages.values()
    lost, behind = search["float"] - search["accuracy"], narrow["accuracy"] - search["accuracy"]
    return [
        *((f"{name}'s plain {key}", plain[key] <= peer[key]) for key in ("bytes", "arena")),
        (f"{name}'s plain agreement", plain["agreement"] >= peer["agreement"] - 1e-9),
        *((f"{name}'s {key}", search[key] <= share * peer[key]) for key, share in SHARES.items()),
        (f"{name} loses {lost:.2f} points", lost <= _MOST_LOST + 1e-9),
        (f"{name} is {behind:.2f} points behind the narrowed network", behind <= 1e-9),
    ]


BENCHMARK = Benchmark(records.RESULTS / "micro.json", render)
