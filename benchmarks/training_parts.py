"""The measurements of the training benchmark. Each takes the command's arguments, and returns its figures."""

import copy
import time
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path

import fashion
import records
import torch
from cases import CASES
from feeds import calibration_batches, evaluation_batches, shape_of, training_texts
from pruning_cases import PRUNING_CASES
from runtimes import median_ms, onnx_runtime, predict_all
from safetensors.torch import load_file, save_file
from scores import score
from torch import Tensor, nn

import halka
from halka.graph import named_outputs
from halka.layers import manifest_of
from halka.tasks import load_task

_FLOAT_STEPS = 7500  # 8 passes
_PEER_RATES = (1e-3, 4e-3)
_VALIDATION = 2000
_BITS = {(4, 4): 0.7, (2, 4): 2.0}  # of weights and activations: the most that accuracy should fall


def _quantized(model: nn.Module, images: Tensor, weight_bits: int, activation_bits: int) -> nn.Module:
    formats = {"weights": f"int{weight_bits}", "activation_format": f"int{activation_bits}"}
    return halka.quantize(model, images[:1024].split(64), activations="static", **formats)


def _float_network(work: Path, images: Tensor, labels: Tensor) -> nn.Module:
    model, file = fashion.network(fashion.FloatParts()), work / "fashion.safetensors"
    if not file.exists():
        save_file(fashion.fit(model, images, labels, _FLOAT_STEPS, 6e-3).state_dict(), file)
    model.load_state_dict(load_file(file))
    return model.eval()


def _brevitas(model: nn.Module, bits: tuple[int, int], steps: int, train: tuple, test: tuple) -> dict:
    validation, rest = [x[:_VALIDATION] for x in train], [x[_VALIDATION:] for x in train]
    peers = {
        lr: fashion.fit(fashion.brevitas_network(model, *bits), *rest, steps, lr, model) for lr in _PEER_RATES
    }
    best = max(peers, key=lambda lr: fashion.accuracy(peers[lr], *validation))
    return {"brevitas": fashion.accuracy(peers[best], *test), "brevitas_lr": best}


def fashion_accuracy(arguments: Namespace) -> dict:
    (images, labels), test = (fashion.read(arguments.fashion, part) for part in ("train", "t10k"))
    model, file, rows = _float_network(arguments.work, images, labels), arguments.work / "fashion.onnx", []
    for bits, allowed in _BITS.items():
        torch.manual_seed(0)
        small = _quantized(model, images, *bits)
        options = {"loss": "labels", "steps": arguments.steps, "batch_size": fashion.BATCH}
        tuned = halka.finetune(small, [(images, labels)], teacher=model, **options)
        halka.export(tuned, file, images[:8])
        predict = onnx_runtime(file)
        peer = arguments.work / f"brevitas-{bits[0]}-{bits[1]}-{arguments.steps}.json"
        if not peer.exists():
            records.write(peer, _brevitas(model, bits, arguments.steps, (images, labels), test))
        rows.append(
            {
                "bits": bits,
                "allowed": allowed,
                "before": fashion.accuracy(small, *test),
                "halka": fashion.accuracy(
                    lambda x, run=predict: torch.from_numpy(run({"input": x.numpy()})), *test
                ),
                **records.read(peer),
            }
        )
        print(rows[-1], flush=True)
    return {"fp32": fashion.accuracy(model, *test), "steps": arguments.steps, "rows": rows}


def distilbert(
    name: str, cut: dict, quantize: bool, minutes: float, goal: float, arguments: Namespace
) -> dict:
    case, minutes = PRUNING_CASES["distilbert"].source, arguments.minutes or minutes
    task, start = load_task(case.model), arguments.work / f"{name}.safetensors"
    calibration = calibration_batches(task, case, arguments.data)
    if not start.exists():
        halka.save(halka.prune(task.model, calibration, samples=calibration.samples, **cut), start)
    pruned = halka.load(start)
    texts = training_texts(task, case, arguments.data)
    started = time.perf_counter()
    tuned = halka.finetune(pruned, texts, teacher=task.model, hidden=True, time_limit=60 * minutes)
    seconds = time.perf_counter() - started
    if quantize:
        pruned, tuned = (halka.quantize(x, recipe="int8-dynamic") for x in (pruned, tuned))

    feeds, labels = evaluation_batches(task, case, arguments.data)
    file, outputs = start.with_suffix(".onnx"), []
    for model in (task.model, pruned, tuned):
        halka.export(model, file, task.example(2, 16))
        outputs.append(predict_all(name, onnx_runtime(file), feeds))
    before, after = (score(each, outputs[0], labels) for each in outputs[1:])
    facts = {
        "minutes": seconds / 60,
        "steps": manifest_of(tuned).training[-1]["steps"],
        "bytes": file.stat().st_size,
    }
    return {"cut": cut, "int8": quantize, "goal": goal, "before": before, "after": after, **facts}


def _stepper(model: nn.Module, inputs: dict) -> Callable[[], None]:
    optimizer = torch.optim.AdamW(model.train().parameters(), 1e-6, fused=True)

    def step() -> None:
        optimizer.zero_grad()
        next(iter(named_outputs(model(**inputs)).values())).square().mean().backward()
        optimizer.step()

    return step


def step_cost(arguments: Namespace) -> dict:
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


_BLOCKS = {"structure": "1x4", "amount": 0.8, "layers": ["distilbert.transformer"]}
PARTS = {
    "fashion": fashion_accuracy,
    "distilbert-flops": partial(
        distilbert, "flops", {"structure": ["neurons", "heads"], "keep_flops": 0.2}, False, 15, 90.0
    ),
    "distilbert-blocks": partial(distilbert, "blocks", _BLOCKS, True, 30, 89.0),
    "cost": step_cost,
}
