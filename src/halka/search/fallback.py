"""Backing off from the default recipe until the exported file holds the floor.

Which layers give way is decided by their error on calibration data. The evaluation data only passes or
fails each file, and says how far off it was.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from halka.calibration import Batch, count_flops
from halka.calibration.data import work_in
from halka.errors import DiskFullError, reason
from halka.kernels import unannounced
from halka.layers import (
    CompressedConv,
    CompressedLinear,
    is_table,
    make_plain,
    manifest_of,
    unpack_sparse,
    weight_names,
    working_copy,
)
from halka.progress import say
from halka.search.build import selector_for
from halka.search.rounding import RoundingErrors, measure_rounding
from halka.session import Session, Solution
from halka.solvers.knapsack import Knapsack
from halka.spec import Option, Recipe, Target
from halka.text import count_text

_MEASURED_TRIES, _QAT_STEPS = 3, 500
_SAMPLES, _VALUES = 64, 2**23  # to measure the layers' errors on, at the most
_AIM = 0.5  # of the error that would be just within the floor
_LEAST_KEPT = 0.02  # of the error, by one try
_TIME = {"static": 1.0, "dynamic": 1.15, None: 2.5}  # for a multiplication; about what ONNX Runtime takes
_BYTES = {"int8": 1, "fp16": 2, "fp32": 4}
_IN_FLOAT = "computes in float, to hold the floor on quality"


class _Choices(NamedTuple):
    """For layers that take one format: each way to give way, with less error and more cost than the last."""

    layers: list[str]
    options: list[Option]
    error: list[float]
    cost: list[float]


def hold_floor(session: Session, solution: Solution, build: Callable[[Recipe], Solution]) -> Solution:
    """`solution` is the default recipe's. `build` applies another recipe, and evaluates its result."""
    if not (missed := solution.candidate.floor_misses):
        return solution
    target = session.target
    say(f"With {target.default_recipe}, {missed[0].text}. Backing off.")
    if target.all_integer:
        return _trained(solution, build)
    notes, seconds = list[str](), solution.seconds
    first, reasons = settled_step(session, solution.model), manifest_of(solution.model).left_in_float
    try:
        choices = _of_blocks(solution.model) if target.blockwise else _measure(session, solution.model)
    except DiskFullError:
        raise
    except Exception as error:  # the formats for all layers alike need no gradient
        choices = []
        notes.append(f"Each layer's share of the error is not known ({reason(error)}).")

    def steps() -> Iterator[tuple[dict[str, Any], dict[str, Option]]]:
        allowed, last = sum(each.error[0] for each in choices), dict[str, Option]()
        for _ in range(_MEASURED_TRIES if choices else 0):
            allowed *= max(_AIM * min(miss.room for miss in solution.candidate.floor_misses), _LEAST_KEPT)
            if (formats := _within(choices, allowed)) != last:
                yield _with_overrides(first, last := formats), formats
        floats = {
            name: Option(last.get(name, each.options[0]).weights) for each in choices for name in each.layers
        }
        if target.narrow_floats and not target.blockwise and floats and floats != last:
            yield _with_overrides(first, floats), floats
        yield from (({"weights": name}, {}) for name in target.last_resorts)

    for step, formats in steps():
        del solution.model  # or two would be in memory
        solution = build(Recipe.load({"steps": [{"quantize": step}]}))
        seconds += solution.seconds
        solution.given_up = _told(formats) or f"all layers compute in float, on {step['weights']} weights"
        manifest, modules = manifest_of(solution.model), dict(solution.model.named_modules())
        for name, option in formats.items():
            if option.activations is None and name in modules and not is_table(modules[name]):
                manifest.left_in_float.setdefault(name, _IN_FLOAT)
        manifest.left_in_float |= reasons if formats else {}
        if not (misses := solution.candidate.floor_misses):
            break
        say(f"Where {solution.given_up}, {misses[0].text}.")
    solution.default_misses, solution.seconds = missed, seconds
    solution.candidate.notes += notes
    return solution


def _trained(solution: Solution, build: Callable[[Recipe], Solution]) -> Solution:
    """With no float to fall back on, QAT is all that is left."""
    steps = [(manifest_of(solution.model).recipe or {})["steps"][-1], {"finetune": {"steps": _QAT_STEPS}}]
    trained = build(Recipe.load({"steps": steps}))
    trained.default_misses = solution.candidate.floor_misses
    trained.given_up = "it was trained on its grids (QAT)"
    trained.seconds += solution.seconds
    return trained


def _of_blocks(model: nn.Module) -> list[_Choices]:
    """By the errors that the solver found. A cost is a number of weights in fp16."""
    return [
        _Choices([name], [Option(each["type"]), Option("fp16")], [each["kl"], 0], [0, each["weights"]])
        for name, each in manifest_of(model).diagnosis.items()
    ]


def _measure(session: Session, int8: nn.Module) -> list[_Choices]:
    calibration, target, batches = session.data.calibration, session.target, list[Batch]()
    assert calibration is not None
    for index in reversed(range(len(calibration))):
        batches.append(calibration[index])
        values = sum(max(map(work_in, each.tensors.values())) for each in batches)
        if sum(each.size for each in batches) >= _SAMPLES or values >= _VALUES:
            break
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.no_grad(), unannounced():
        torch.manual_seed(0)
        plain = make_plain(unpack_sparse(working_copy(session.task.model))[0])
        score, agreement = (
            session.evaluation.budget_metrics(session.example) if session.evaluation else (None, None)
        )
        judged = score or (agreement if session.task.labels else None)
        classes = judged is not None and judged.of_classes
        rounding = measure_rounding(int8, plain, batches, target, classes)
        return _choices(rounding, plain, count_flops(plain, batches[0]), target)


def _choices(
    rounding: RoundingErrors, plain: nn.Module, flops: dict[str, int], target: Target
) -> list[_Choices]:
    """A cost is the share of the model's time, plus that of its bytes."""
    by_mode: dict[str | None, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for site in rounding.sites:
        for name in site.layers:
            by_mode["static"][name] += site.static / len(site.layers)
            by_mode["dynamic"][name] += site.dynamic / len(site.layers)
    found, all_weights = [], sum(x.numel() for x in plain.parameters())
    for family in rounding.families:
        layers = list(map(plain.get_submodule, family.layers))
        weights = {layer.get_parameter(name) for layer in layers for name in weight_names(layer)}
        size = sum(x.numel() for x in weights) / all_weights
        time = sum(flops.get(name, 0) for name in family.layers) / max(sum(flops.values()), 1)
        found.append(each := _Choices(family.layers, [], [], []))
        for option, error in zip(target.options[family.role], family.weights, strict=True):
            error += sum(by_mode[option.activations][name] for name in family.layers)
            if option.weights in _BYTES and (not each.options or error < each.error[-1]):
                each.options.append(option)
                each.error.append(error)
                each.cost.append(time * _TIME[option.activations] + size * _BYTES[option.weights])
    return found


def _within(choices: list[_Choices], allowed: float) -> dict[str, Option]:
    """The layers that must give way for the error to be at most `allowed`, at the least cost."""

    knapsack = Knapsack()
    for each in choices:
        knapsack.add([knapsack.item(len(each.options))], np.array([each.error, each.cost], dtype=float).T)
    chosen = knapsack.solve(np.array([0, 1.0]), np.array([allowed, np.inf]))
    chosen = chosen or [len(each.options) - 1 for each in choices]
    pairs = zip(choices, chosen, strict=True)
    return {name: each.options[level] for each, level in pairs if level for name in each.layers}


def settled_step(session: Session, small: nn.Module) -> dict[str, Any]:
    """The quantize step that made `small`, with the slow findings of its float fallback spelled out."""
    step = (manifest_of(small).recipe or {})["steps"][-1]["quantize"]
    if session.target.blockwise or step.get("max_error", "auto") is None:
        return step
    known = dict(make_plain(working_copy(session.task.model)).named_modules())
    layers = {name: layer for name, layer in small.named_modules() if name in known}
    by_mode = defaultdict(list)
    for name, layer in layers.items():
        if isinstance(layer, CompressedLinear | CompressedConv):
            by_mode[layer.input_quantizer and layer.input_quantizer.mode].append(selector_for(name))
    by_mode.pop(step.get("activations"), None)
    overrides = [
        *step.get("overrides", []),
        *({"layers": x, "activations": mode} for mode, x in by_mode.items()),
    ]
    skip = [selector_for(name) for name, layer in layers.items() if weight_names(layer)]
    return step | {"max_error": None} | {k: x for k, x in (("overrides", overrides), ("skip", skip)) if x}


def _with_overrides(step: dict[str, Any], formats: dict[str, Option]) -> dict[str, Any]:
    by_option = defaultdict(list)
    for name, option in formats.items():
        by_option[option].append(name if ".*." in name else selector_for(name))  # all of a block's experts
    overrides = [
        {"layers": names, "weights": option.weights, "activations": option.activations}
        for option, names in by_option.items()
    ]
    return step | {"overrides": [*step.get("overrides", []), *overrides]}


def _told(formats: dict[str, Option]) -> str:
    def kind(option: Option) -> str:
        return (
            "a scale for each token"
            if option.activations
            else f"float arithmetic on {option.weights} weights"
        )

    counts = Counter(map(kind, formats.values()))
    return ", and ".join(
        f"{count_text(count, 'layer')} {'has' if count == 1 else 'have'} {what}"
        for what, count in counts.items()
    )
