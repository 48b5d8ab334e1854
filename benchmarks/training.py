"""halka's training beside Brevitas. docs/benchmarks.md has the method."""

import copy
import time
from collections.abc import Callable

import fashion
import torch
from cases import CASES
from feeds import calibration_batches, evaluation_batches, shape_of, training_texts
from place import Place
from pruning_cases import PRUNING_CASES
from runtimes import median_ms, onnx_runtime, predict_all
from scores import score
from torch import Tensor, nn

import halka
from halka.graph import named_outputs
from halka.layers import manifest_of
from halka.tasks import load_task

_FLOAT_STEPS, _STEPS = 7500, 2000  # the first is 8 passes
_CUT, _MINUTES = {"structure": ["neurons", "heads"], "keep_flops": 0.2}, 15
_PEER_RATES = (1e-3, 4e-3)
_VALIDATION = 2000
_BITS = {(4, 4): 0.7, (2, 4): 2.0}  # of weights and activations: the most that accuracy should fall


def _quantized(model: nn.Module, images: Tensor, weight_bits: int, activation_bits: int) -> nn.Module:
    formats = {"weights": f"int{weight_bits}", "activation_format": f"int{activation_bits}"}
    return halka.quantize(model, images[:1024].split(64), activations="static", **formats)


def _brevitas(model: nn.Module, bits: tuple[int, int], train: tuple, test: tuple) -> dict:
    validation, rest = [x[:_VALIDATION] for x in train], [x[_VALIDATION:] for x in train]
    peers = {
        lr: fashion.fit(fashion.brevitas_network(model, *bits), *rest, _STEPS, lr, model)
        for lr in _PEER_RATES
    }
    best = max(peers, key=lambda lr: fashion.accuracy(peers[lr], *validation))
    return {"brevitas": fashion.accuracy(peers[best], *test), "brevitas_lr": best}


def fashion_accuracy(place: Place) -> dict:
    (images, labels), test = map(fashion.read, ("train", "t10k"))
    model = fashion.fit(fashion.network(fashion.FloatParts()), images, labels, _FLOAT_STEPS, 6e-3)
    file, rows = place.work / "fashion.onnx", []
    for bits, allowed in _BITS.items():
        torch.manual_seed(0)
        small = _quantized(model, images, *bits)
        options = {"loss": "labels", "steps": _STEPS, "batch_size": fashion.BATCH}
        halka.export(halka.finetune(small, [(images, labels)], teacher=model, **options), file, images[:8])
        predict = onnx_runtime(file)
        ours = fashion.accuracy(lambda x, run=predict: torch.from_numpy(run({"input": x.numpy()})), *test)
        facts = {"bits": bits, "allowed": allowed, "before": fashion.accuracy(small, *test), "halka": ours}
        rows.append(facts | _brevitas(model, bits, (images, labels), test))
        print(rows[-1], flush=True)
    return {"fp32": fashion.accuracy(model, *test), "steps": _STEPS, "rows": rows}


def distilbert(place: Place) -> dict:
    task = load_task((case := PRUNING_CASES["distilbert"].source).model)
    calibration, texts = calibration_batches(task, case, place.data), training_texts(task, case, place.data)
    pruned = halka.prune(task.model, calibration, samples=calibration.samples, **_CUT)
    started = time.perf_counter()
    tuned = halka.finetune(pruned, texts, teacher=task.model, hidden=True, time_limit=60 * _MINUTES)
    facts = {"seconds": time.perf_counter() - started, "steps": manifest_of(tuned).training[-1]["steps"]}

    feeds, labels = evaluation_batches(task, case, place.data)
    file, outputs = place.work / "model.onnx", []
    for model in (task.model, pruned, tuned):
        halka.export(model, file, task.example(2, 16))
        outputs.append(predict_all("DistilBERT", onnx_runtime(file), feeds))
    before, after = (score(each, outputs[0], labels) for each in outputs[1:])
    return facts | {"cut": _CUT, "before": before, "after": after, "bytes": file.stat().st_size}


def _stepper(model: nn.Module, inputs: dict) -> Callable[[], None]:
    optimizer = torch.optim.AdamW(model.train().parameters(), 1e-6, fused=True)

    def step() -> None:
        optimizer.zero_grad()
        next(iter(named_outputs(model(**inputs)).values())).square().mean().backward()
        optimizer.step()

    return step


def step_cost(place: Place) -> dict:
    small, images = fashion.network(fashion.FloatParts()).eval(), torch.rand(fashion.BATCH, 1, 28, 28)
    peer = fashion.brevitas_network(small, 4, 4)
    with torch.no_grad():
        for _ in range(301):  # until it has stopped gathering statistics
            peer.train()(images[:4])
    cases = {"the small CNN, 4 bits": ({"input": images}, [small, _quantized(small, images, 4, 4), peer])}
    for title, name, shape in (
        ("ResNet-18, int8", "resnet18", (8, None)),
        ("DistilBERT, int8", "distilbert", (16, 64)),
    ):
        task = load_task(CASES[name].model)
        inputs = task.example(*shape)
        cases[title] = (
            inputs,
            [
                task.model,
                halka.quantize(task.model, [inputs], activations="static", method="round", max_error=None),
            ],
        )
    rows = []
    for title, (inputs, (model, quantized, *peers)) in cases.items():
        models = [copy.deepcopy(model), halka.make_trainable(quantized), *peers]
        named = zip(("float", "halka", "brevitas"), models, strict=False)
        times = median_ms({name: _stepper(each, inputs) for name, each in named})
        rows.append({"model": title, "shape": shape_of(inputs), **times})
    return {"rows": rows}


def row(name: str, place: Place) -> dict:
    return {"fashion": fashion_accuracy, "distilbert": distilbert, "cost": step_cost}[name](place)
