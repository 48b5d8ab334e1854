"""Every row that can be rerun, with its data and its peers."""

from pathlib import Path
from typing import NamedTuple

import environments
import library_cases
import records
from cases import CASES
from pruning_cases import PRUNING_CASES
from search_cases import SEARCHES


class Row(NamedTuple):
    """The module `benchmark` measures it, in its function `row(case, place)`."""

    benchmark: str
    case: str
    data: tuple[str, ...] = ()
    peers: environments.Environment | None = None

    @property
    def results(self) -> Path:
        return records.RESULTS / f"{self.benchmark}.json"

    def saved(self) -> dict:
        return records.read(self.results).get(self.case, {})

    def save(self, entry: dict) -> None:
        records.write(self.results, records.read(self.results) | {self.case: entry})


def _data(*paths: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(path.partition("/")[0] for path in paths))


def _rows(benchmark: str, cases: dict, environment: environments.Environment | None = None) -> list[Row]:
    return [
        Row(benchmark, name, _data(x.calibration, x.evaluation), environment) for name, x in cases.items()
    ]


_BOTH = {name: CASES[name] for name in ("distilbert", "resnet18")}
_TEXTS = "wikitext2", "chat"
ROWS = {
    f"{row.benchmark}/{row.case}": row
    for row in (
        *_rows("search", {name: case.source for name, case in SEARCHES.items()}, environments.NNCF),
        *_rows("quantization", CASES, environments.NNCF),
        *_rows("libraries", library_cases.CASES, environments.OPTIMUM),
        Row("onnx_files", "minilm", ("wikitext2", "stsb"), environments.ONNX_TOOLS),
        Row("onnx_files", "ocr", ("wikitext2",), environments.ONNX_TOOLS),
        Row("onnx_files", "voice", ("wikitext2",), environments.ONNX_TOOLS),
        Row("onnx_files", "resnet18", ("imagenet",), environments.ONNX_TOOLS),
        *_rows("phones", _BOTH),
        Row("micro", "ds-cnn", ("spoken-digits",), environments.TENSORFLOW),
        Row("micro", "resnet-8", ("fashion-mnist",), environments.TENSORFLOW),
        Row("language", "135M", _TEXTS, environments.AUTO_ROUND),
        Row("language", "360M", _TEXTS, environments.AUTO_ROUND),
        Row("language", "gpt2", _TEXTS, environments.AUTO_ROUND),
        Row("language", "w4a16", _TEXTS, environments.LLM_COMPRESSOR),
        Row("language", "tinyllama", ("wikitext2",)),
        Row("language", "llama3-8b-cuda", ("wikitext2",)),
        Row("language", "perplexity", ("wikitext2",)),
        *_rows("cpu_kernels", _BOTH),
        Row("cpu_kernels", "layers"),
        Row("cpu_kernels", "curves"),
        *_rows(
            "pruning", {name: case.source for name, case in PRUNING_CASES.items()}, environments.TORCH_PRUNING
        ),
        Row("training", "fashion", ("fashion-mnist",), environments.BREVITAS),
        Row("training", "distilbert", ("sst2",)),
        Row("training", "cost", (), environments.BREVITAS),
        *_rows("migration", _BOTH),
        Row("architectures", "all"),
        Row("scaling", "depth"),
        Row("scaling", "memory"),
    )
}
