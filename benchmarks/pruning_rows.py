"""Building one model's rows into a folder for each, and timing the files that are there."""

import math
import shutil
import time
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import records
from feeds import Feed, calibration_batches, evaluation_batches, shape_of, timed_feed
from pruning_cases import BASELINE, Cut, PruningCase
from pruning_peers import cut_with_torch_pruning, mask_with_torch, total_flops, weighted_layers
from runtimes import THREADS, latencies, onnx_runtime, predict_all
from scores import score
from torch import nn

import halka
from halka.backends.onnx.backend import OnnxRunner
from halka.calibration import to_batch
from halka.layers import manifest_of, stores_of
from halka.tasks import Dataset, Task, load_task

_FILE, _CHECKPOINT, _OUTPUTS, _FACTS = "model.onnx", "model.safetensors", "outputs.npy", "built.json"
_SCORES = "samples", "quality", "fp32_quality", "agreement"
_FP32_BYTES = 4


class Rows:
    """The model and its data are read only when a row needs them."""

    def __init__(self, case: PruningCase, data: Path, work: Path) -> None:
        self.case, self.source, self.data = case, case.source, data
        self.work = work / f"{self.source.calibration_samples}-{self.source.samples or 'all'}-samples"

    @cached_property
    def task(self) -> Task:
        return load_task(self.source.model)

    @cached_property
    def calibration(self) -> Dataset:
        return calibration_batches(self.task, self.source, self.data)

    @cached_property
    def evaluation(self) -> tuple[list[Feed], np.ndarray]:
        return evaluation_batches(self.task, self.source, self.data)

    def cached(self, cut: Cut) -> dict:
        """Empty if the row is not built."""
        return records.read(self.work / cut.name / _FACTS)

    def build(self, cut: Cut) -> dict:
        """Prune, export and predict. The baseline, and the row that `cut` quantizes, must be there."""
        model, facts = self._make(cut)
        folder = self.work / cut.name
        followers = [each for each in self.case.cuts if each.weights and each.unquantized.name == cut.name]
        for stale in (cut, *followers):
            shutil.rmtree(self.work / stale.name, ignore_errors=True)
        folder.mkdir(parents=True)
        if cut.tool == "halka":
            halka.save(model, folder / _CHECKPOINT)
        halka.export(model, folder / _FILE, self.task.example(2, 16))

        (feeds, labels), predict = self.evaluation, onnx_runtime(folder / _FILE)
        outputs = predict_all(cut.name, predict, feeds)
        np.save(folder / _OUTPUTS, outputs)
        scores = score(outputs, np.load(self.work / BASELINE / _OUTPUTS), labels)
        facts |= {name: scores[name] for name in _SCORES} | _weight_facts(model, cut)
        facts["flops"] = total_flops(model, to_batch(model, self.task.example(1, 128)))
        facts["threads"] = THREADS
        facts["bytes"] = OnnxRunner(folder / _FILE, None).bytes
        records.write(folder / _FACTS, facts)
        return facts

    def time(self) -> tuple[dict[str, dict], list[int]]:
        """The latency of every row that is built, and the shape of the input."""
        names = [name for name, cut in self.case.rows.items() if self.cached(cut)]
        feed = timed_feed(self.task)
        found = latencies({name: partial(onnx_runtime(self.work / name / _FILE), feed) for name in names})
        return {name: latency.model_dump() for name, latency in found.items()}, shape_of(feed)

    def _make(self, cut: Cut) -> tuple[nn.Module, dict]:
        original = self.task.model
        if cut.tool == BASELINE:
            return original, {}
        if cut.tool == "torch":
            return mask_with_torch(original, cut)
        if cut.tool == "torch-pruning":
            return cut_with_torch_pruning(self.task, self.case, cut, self.calibration)
        if cut.weights:
            pruned = halka.load(self.work / cut.unquantized.name / _CHECKPOINT, original)
            started = time.perf_counter() - self.cached(cut.unquantized)["seconds"]
            model = halka.quantize(pruned, weights=cut.weights)
        else:
            started = time.perf_counter()
            model = halka.prune(
                original,
                self.calibration,
                structure=cut.structure,
                keep_flops=cut.keep_flops,
                amount=cut.amount,
                layers=cut.layers,
                samples=self.source.calibration_samples,
            )
        return model, {"seconds": time.perf_counter() - started, "calibrated_on": manifest_of(model).samples}


def _weight_facts(model: nn.Module, cut: Cut) -> dict:
    """For the layers that the cut selects: the zeros, and the bytes as a share of fp32's, in percent."""
    weights = kept = size = 0
    for layer in weighted_layers(model, cut.layers).values():
        store = stores_of(layer).get("weight")
        weights += math.prod((store or layer.weight).shape)
        kept += int((store.matrix.kept() if store else layer.weight).count_nonzero())
        size += (store.matrix if store else layer.weight).nbytes
    return {"sparsity": 100 * (1 - kept / weights), "weight_bytes": 100 * size / (_FP32_BYTES * weights)}
