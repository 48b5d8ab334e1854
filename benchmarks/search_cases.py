"""The models of the search benchmark, their goals, and the split of the data into seen and unseen."""

import csv
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

from cases import CASES, Case

MAX_DROP = 1
_WITHHELD_IMAGES = 300


@dataclass(frozen=True)
class SearchCase:
    source: Case
    speed: float  # the least, as a multiple of the fastest peer's
    minutes: float = 20
    size: int | None = None  # the most MB, as a budget
    memory: int | None = None  # likewise
    unseen_drop: float | None = None  # the most


_MOBILENET = replace(CASES["resnet18"], title="MobileNetV3-Large", model="timm/mobilenetv3_large_100.ra_in1k")
SEARCHES = {
    "distilbert": SearchCase(CASES["distilbert"], 2.8, size=22, memory=50, unseen_drop=1.2),
    "vit": SearchCase(CASES["vit"], 1.5, minutes=40),
    "minilm": SearchCase(CASES["minilm"], 1.4),
    "resnet50": SearchCase(CASES["resnet50"], 1.3),
    "resnet18": SearchCase(CASES["resnet18"], 1.1),
    "mobilenet": SearchCase(_MOBILENET, 1.1),
}


def split(case: Case, data: Path, work: Path) -> tuple[Path, Path, Path]:
    """What the run calibrates on, what it chooses by, and what it never sees."""
    calibration, evaluation = data / case.calibration, data / case.evaluation
    if calibration.is_dir():
        seen, unseen, files = work / "seen", work / "unseen", sorted(calibration.iterdir())
        withheld = {files[index * len(files) // _WITHHELD_IMAGES] for index in range(_WITHHELD_IMAGES)}
        for file in files:
            (folder := unseen if file in withheld else seen).mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, folder / file.name)
        return seen, evaluation, unseen
    if (test := evaluation.with_stem("test")).exists():
        return calibration, evaluation, test
    with evaluation.open(newline="", encoding="utf-8") as file:
        header, *rows = csv.reader(file)
    for start, name in enumerate(("chooses.csv", "unseen.csv")):
        with (work / name).open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([header, *rows[start::2]])
    return calibration, work / "chooses.csv", work / "unseen.csv"
