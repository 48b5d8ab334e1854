"""One finetune step from start to end."""

import copy
import math
import time
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from halka import processes
from halka.calibration import Forward
from halka.calibration.cache import BatchCache
from halka.calibration.shards import digest
from halka.errors import HalkaError, ModelError, RecipeError, brief
from halka.layers import Manifest, TrainingSummary, attach_manifest, is_table, manifest_of, stores_of
from halka.spec import FinetuneStep
from halka.training.convert import freeze_model, layers_in, thaw
from halka.training.distillation import Teacher
from halka.training.feed import Feed
from halka.training.gradual import Ramp, with_stores
from halka.training.loop import Loop, Position
from halka.training.objective import Loss, Objective
from halka.training.optimizer import Optimizer
from halka.training.precision import channels_last
from halka.training.resume import TrainingFile

_LARGE_TABLE = 2**20  # values
_GREAT_ERROR, _LEAST_BOLDNESS = 0.2, 0.03
_TO_RETRAIN = 10  # times the rates. On a pruned ResNet-8's held-back loss, 30 did worse


@dataclass(frozen=True)
class TrainingData:
    """What training takes that a recipe cannot hold."""

    data: Any = None
    teacher: nn.Module | None = None
    loss: Loss | None = None
    checkpoint: Path | None = None
    paced: bool = False  # record how the time limit was filled, so that the run can be repeated


def train_model(
    model: nn.Module,
    step: FinetuneStep,
    training_data: TrainingData,
    forward: Forward | None,
    device: torch.device | None,
) -> nn.Module:
    """A trained copy of `model`. `step.prune`, if there is one, is of zeros."""
    started, manifest = time.perf_counter(), copy.deepcopy(manifest_of(model))
    work, to_prune = freeze_model(model).to(device), list[str]()
    identity: dict[str, Any] = {"model": _digest(work)}
    if step.prune:
        work, to_prune = with_stores(work, step.prune, manifest)
    attach_manifest(work, manifest)
    selected = _layers_to_train(work, step)
    with ExitStack() as stack:
        stack.enter_context(
            torch.random.fork_rng(devices=[])
        )  # the loop reseeds, in each process its own way
        seed, turn = torch.initial_seed(), len(manifest.training)
        feed = Feed(
            work, training_data.data, forward, step.batch_size, seed, turn, stack.enter_context(BatchCache())
        )
        _note_whole_batches(feed, step, manifest)
        teacher = None
        if training_data.teacher is not None and step.distill:
            teacher = Teacher(training_data.teacher, work, feed.held, step, stack.enter_context(BatchCache()))
        thaw(work, selected)
        for each in [work, *([teacher.model] if teacher else [])] * step.retrain:
            stack.enter_context(channels_last(each, feed.held[0]))
        objective = Objective(work, step, teacher, training_data.loss, feed.held)
        _try_a_step(objective, feed)
        # Adam's noise grows with its rate, and would drown a small error.
        error = teacher.error if teacher and not (step.prune or step.loss) else math.inf
        boldness = max(_LEAST_BOLDNESS, min(1.0, error / _GREAT_ERROR))
        optimizer = Optimizer(work, step.lr, boldness * (_TO_RETRAIN if step.retrain else 1))
        file = None
        if training_data.checkpoint is not None:
            settings = step.model_dump(mode="json", exclude_defaults=True)
            identity |= {"data": feed.fingerprint, "settings": settings, "seed": seed}
            identity["teacher"] = (
                _digest(training_data.teacher) if teacher and training_data.teacher is not None else None
            )
            file = TrainingFile(training_data.checkpoint / f"training-{turn + 1}.safetensors", identity)
        ramp = Ramp(work, to_prune, step.prune) if step.prune else None
        end = Loop(objective, optimizer, feed, ramp, step, file, started, training_data.paced).run()
    manifest.with_zeros += [name for name in to_prune if name not in manifest.with_zeros]
    _record(end, sum(batch.size for batch in feed.held), manifest)
    return freeze_model(work)


def _digest(model: nn.Module) -> str:
    return digest(x for x in model.state_dict().values() if isinstance(x, torch.Tensor))


def _layers_to_train(model: nn.Module, step: FinetuneStep) -> set[str]:
    """Unless it is selected, a large embedding table stays: updating it costs much, and wins little."""
    selected = layers_in(model, step.layers, step.skip)
    for name, module in model.named_modules() if step.layers is None else ():
        weights = [*stores_of(module).values(), *module.parameters(recurse=False)]
        if is_table(module) and any(math.prod(x.shape) > _LARGE_TABLE for x in weights):  # type: ignore[arg-type]
            selected.discard(name)
    return selected


def _note_whole_batches(feed: Feed, step: FinetuneStep, manifest: Manifest) -> None:
    if not feed.batcher.separable and (step.batch_size or processes.count() > 1):
        manifest.note(
            "The batches' rows cannot be run apart, so training takes each batch as it comes, whatever "
            "batch_size is, and more processes make it no faster."
        )


def _try_a_step(objective: Objective, feed: Feed) -> None:
    try:
        with torch.enable_grad():
            loss = objective(feed.held[0])
            if not loss.isfinite():
                raise ModelError(f"The loss is {float(loss.detach())} before any training.")
            loss.backward()
    except HalkaError:
        raise
    except Exception as error:
        raise RecipeError(f"Cannot compute the loss and its gradient: {brief(error)}") from error
    objective.model.zero_grad()


def _record(end: Position, held: int, manifest: Manifest) -> None:
    summary = TrainingSummary(
        end.step, end.seconds, held, end.first_loss, end.best_loss, end.best_step, end.pace
    )
    manifest.training.append(asdict(summary))
    kept = (
        f"the best state, from step {end.best_step:,}" if end.best_step else "the weights as they were given"
    )
    if end.diverged:
        manifest.notes.append(
            f"The loss turned NaN or inf at step {end.step:,}. Training stopped, and kept {kept}. "
            "Try a lower lr."
        )
    elif not end.step:
        manifest.notes.append(f"The time ran out before the first training step, so the model has {kept}.")
    elif not end.best_step:
        manifest.notes.append(
            f"{end.step:,} training steps did not lower the held-back loss, so the model has {kept}."
        )
