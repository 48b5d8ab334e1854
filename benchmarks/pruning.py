"""halka's pruning beside its peers'. docs/benchmarks.md has the method."""

import math
import time
from functools import partial

from feeds import calibration_batches, evaluation_batches, shape_of, timed_feed
from place import Place
from pruning_cases import BASELINE, PRUNING_CASES, Cut, PruningCase
from pruning_peers import cut_with_torch_pruning, mask_with_torch, total_flops, weighted_layers
from runtimes import latencies, onnx_runtime, predict_all
from scores import score
from torch import nn

import halka
from halka.calibration import to_batch
from halka.layers import stores_of
from halka.tasks import Dataset, Task, load_task

_SCORES = "samples", "quality", "fp32_quality", "agreement"
_FP32_BYTES = 4


def _pruned(task: Task, case: PruningCase, cut: Cut, calibration: Dataset) -> tuple[nn.Module, dict]:
    if cut.tool == BASELINE:
        return task.model, {}
    if cut.tool == "torch":
        return mask_with_torch(task.model, cut)
    if cut.tool == "torch-pruning":
        return cut_with_torch_pruning(task, case, cut, calibration)
    started = time.perf_counter()
    model = halka.prune(
        task.model,
        calibration,
        structure=cut.structure,
        keep_flops=cut.keep_flops,
        amount=cut.amount,
        layers=cut.layers,
        samples=case.source.calibration_samples,
    )
    return model, {"seconds": time.perf_counter() - started}


def _quantized(pruned: nn.Module, seconds: float, weights: str) -> tuple[nn.Module, dict]:
    started = time.perf_counter()
    return halka.quantize(pruned, weights=weights), {"seconds": seconds + time.perf_counter() - started}


def row(name: str, place: Place) -> dict:
    case, task = PRUNING_CASES[name], load_task(PRUNING_CASES[name].source.model)
    calibration = calibration_batches(task, case.source, place.data)
    (feeds, labels), example = evaluation_batches(task, case.source, place.data), timed_feed(task)
    models, rows, outputs, calls = {}, {}, {}, {}
    for label, cut in case.rows.items():
        if cut.weights:
            earlier = cut.unquantized.name
            model, facts = _quantized(models[earlier], rows[earlier]["seconds"], cut.weights)
        else:
            model, facts = _pruned(task, case, cut, calibration)
        halka.export(model, file := place.work / f"{label}.onnx", task.example(2, 16))
        predict = onnx_runtime(file)
        models[label], calls[label] = model, partial(predict, example)
        outputs[label] = predict_all(label, predict, feeds)
        scores = score(outputs[label], outputs[BASELINE], labels)
        facts |= {key: scores[key] for key in _SCORES} | _weight_facts(model, cut)
        flops = total_flops(model, to_batch(model, task.example(1, 128)))
        rows[label] = facts | {"flops": flops, "bytes": file.stat().st_size}
        print(label, rows[label], flush=True)
    for label, latency in latencies(calls).items():
        rows[label]["latency"] = latency.model_dump()
    return {"rows": rows, "timed_shape": shape_of(example)}


def _weight_facts(model: nn.Module, cut: Cut) -> dict:
    """For the layers that the cut selects: the zeros, and the bytes as a share of fp32's, in percent."""
    weights = kept = size = 0
    for layer in weighted_layers(model, cut.layers).values():
        store = stores_of(layer).get("weight")
        weights += math.prod((store or layer.weight).shape)
        kept += int((store.matrix.kept() if store else layer.weight).count_nonzero())
        size += (store.matrix if store else layer.weight).nbytes
    return {"sparsity": 100 * (1 - kept / weights), "weight_bytes": 100 * size / (_FP32_BYTES * weights)}
