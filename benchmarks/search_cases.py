"""The models of the search benchmark, their goals, and the split of the data into seen and unseen."""

import csv
import shutil
from dataclasses import dataclass
from pathlib import Path

from cases import CASES, Case

MAX_DROP = 1
_WITHHELD_IMAGES = 300


@dataclass(frozen=True)
class SearchCase:
    source: Case
    smaller: float  # than the float file, at the least; it is passed as --max-size
    speed: float | None  # the least speed, as a multiple of the fastest peer's
    minutes: float = 30
    prefer: str = "speed"
    unseen_drop: float | None = None  # the most
    peer_samples: int | None = None  # that the peers are evaluated on, to save time

    @property
    def title(self) -> str:
        return self.source.title + f", `--prefer {self.prefer}`" * (self.prefer != "speed")


SEARCHES = {
    "distilbert": SearchCase(CASES["distilbert"], 10, 2.5, unseen_drop=1.5),
    "vit": SearchCase(CASES["vit"], 4.5, 1.15, minutes=60, peer_samples=200),
    "minilm": SearchCase(CASES["minilm"], 4.5, 1.15),
    "resnet50": SearchCase(CASES["resnet50"], 4.5, 1.15),
    "resnet18": SearchCase(CASES["resnet18"], 3.9, 0.95),
    "resnet18-size": SearchCase(CASES["resnet18"], 6.5, None, prefer="size"),
}


def split(case: Case, data: Path, work: Path) -> tuple[Path, Path, Path]:
    """What the run calibrates on, what it chooses by, and what it never sees."""
    calibration, evaluation = data / case.calibration, data / case.evaluation
    if calibration.is_dir():
        seen, unseen, files = work / "seen", work / "unseen", sorted(calibration.iterdir())
        withheld = {files[index * len(files) // _WITHHELD_IMAGES] for index in range(_WITHHELD_IMAGES)}
        for file in files if not unseen.exists() else ():
            (folder := unseen if file in withheld else seen).mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, folder / file.name)
        return seen, evaluation, unseen
    if (test := evaluation.with_stem("test")).exists():
        return calibration, evaluation, test
    with evaluation.open(newline="", encoding="utf-8") as file:
        header, *rows = csv.reader(file)
    work.mkdir(parents=True, exist_ok=True)
    for start, name in enumerate(("chooses.csv", "unseen.csv")):
        with (work / name).open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([header, *rows[start::2]])
    return calibration, work / "chooses.csv", work / "unseen.csv"
