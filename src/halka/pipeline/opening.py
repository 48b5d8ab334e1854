"""Opening the model and its data."""

import math
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from halka.backends.backend import Backend, ExportOptions, Extent
from halka.deadline import OutOfTime, start_time, within
from halka.decoders import Decoder
from halka.errors import BudgetError, require
from halka.kernels import unannounced
from halka.measure.profile import Forecast, Profile
from halka.models.embedding import is_sentence_transformer, save_sentence_transformer
from halka.pipeline.destination import Destination
from halka.pipeline.own_text import OWN_TEXT, own_windows
from halka.pipeline.plan import Plan, Request
from halka.progress import announce, stage
from halka.quantization.decoder.choose import is_rounded
from halka.scratch import scratch_folder
from halka.search import draw_for
from halka.session import Session
from halka.steps.block_types import takes_blocks
from halka.tasks import Task, load_task, task_for
from halka.tasks.causal_lm import WINDOW, CausalLM
from halka.tasks.decoders import load_decoder, text_only
from halka.tasks.preparing import Data, is_raw, prepare_data, usual_length
from halka.tasks.processors import TOKENS
from halka.training import frozen

_CALIBRATING_FOR_A_TEST = 8  # windows of a model's own text, for each that it is measured on


def open_session(request: Request, plan: Plan, destination: Destination, stack: ExitStack) -> Session:
    """`stack` owns what lasts as long as the run."""
    started, backend, reading = start_time(), plan.backend, request.reading
    threads = backend.start(request.threads or torch.get_num_threads())
    forecast = None if request.profile is None else Forecast(Profile.load(request.profile), backend, threads)
    if not backend.eager:
        stack.enter_context(unannounced())
    task = _open_task(request, plan, stack)
    if task.needs:
        require(*task.needs)
    backend.check_source(task.model)
    backend.accept(task)
    destination.check(task)
    if backend.missing:
        announce(f"The file will not be verified or timed. {backend.missing}")
    scratch, own_started = stack.enter_context(scratch_folder()), time.monotonic()
    if writes := request.data is None and _writes_its_own(task, plan):
        limit = plan.time_limit or (plan.budget and plan.budget.time_limit) or math.inf
        with within(limit - (time.monotonic() - started)):
            request = _with_own_text(request, backend, task, destination.state or scratch, threads)
    data = _read_data(request, plan, task, stack)
    data.seconds = time.monotonic() - own_started
    data.notes += [OWN_TEXT] * writes
    standard = is_raw(request.data) or request.data is None or writes
    # A free batch costs a transformer's file speed and memory, and a phone reads one text at a time.
    single = (standard and task.modality == "text") or bool(plan.budget and plan.budget.max_memory)
    return Session(
        task=task,
        data=data,
        backend=backend,
        scratch=scratch,
        state=destination.state,
        started=started,
        threads=threads,
        device=request.device,
        seed=reading.seed,
        layers=request.layers,
        skip=request.skip,
        samples=reading.samples,
        metric=request.metric,
        forward=request.forward,
        batch_size=reading.batch_size or 1,
        seq_len=reading.seq_len or usual_length(task, data),
        standard=standard,
        extent=Extent(reading.batch_size or (1 if single else None), reading.seq_len),
        forecast=forecast,
        include_samples=request.include_samples,
    )


def _open_task(request: Request, plan: Plan, stack: ExitStack) -> Task:
    if is_sentence_transformer(request.model) and (is_raw(request.data) or is_raw(request.eval_data)):
        name = save_sentence_transformer(request.model, folder := stack.enter_context(scratch_folder()))
        return replace(load_task(folder, trust=request.trust), name=name)
    if isinstance(request.model, nn.Module):
        task = task_for(frozen(request.model))
        return text_only(task, request.trust) if plan.backend.target.blockwise else task
    with stage("Loading the model"):
        if not plan.backend.target.blockwise:
            return load_task(request.model, trust=request.trust)
        whole = len(plan.recipe.steps) > 1 or request.forward is not None
        return load_decoder(request.model, request.trust, whole, plan.backend.check_class)


def _writes_its_own(task: Task, plan: Plan) -> bool:
    """Whether a language model is to be solved a block at a time, with use for data, and has a tokenizer."""
    step = plan.recipe.steps[-1].quantize
    if step is None or not takes_blocks(step, plan.backend.target):
        return False
    calibrates = any(is_rounded(each) and each.method == "gptq" for each in step.variants)
    return (
        (calibrates or len(plan.recipe.steps) > 1)
        and isinstance(task, CausalLM)
        and task.tokenizer.source != ""
    )


def _with_own_text(request: Request, backend: Backend, task: Task, state: Path, threads: int) -> Request:
    assert isinstance(task, CausalLM)
    decoder, reading = Decoder(task.model, request.device), request.reading
    count = reading.samples or task.default_samples.calibration
    tests = (
        0 if request.eval_data is not None else request.eval_samples or -(-count // _CALIBRATING_FOR_A_TEST)
    )
    shape, options = (
        (count + tests, task.tokenizer.length(reading.seq_len or WINDOW)),
        ExportOptions.of(task, threads),
    )
    try:
        windows = own_windows(decoder, task.tokenizer.tokenizer, shape, backend, options, state, reading.seed)
    except OutOfTime:
        raise BudgetError(
            "The time limit came while the model wrote its calibration text. Allow more, or give --data."
        ) from None
    batches = [task.complete({TOKENS: x, "attention_mask": torch.ones_like(x)}) for x in windows.split(1)]
    return replace(request, data=batches[:count], eval_data=batches[count:] or request.eval_data)


def _read_data(request: Request, plan: Plan, task: Task, stack: ExitStack) -> Data:
    backend, draw = plan.backend, plan.recipe.draw
    if plan.budget and not backend.target.blockwise:
        draw = draw_for(task, request.reading.samples, backend.target)
    retrains = plan.budget is not None and backend.target.all_integer
    if draw or backend.target.blockwise:
        # A loader that shuffles must give a rerun, and the recipe, the same batches.
        stack.enter_context(torch.random.fork_rng(devices=[]))
        torch.manual_seed(request.reading.seed)
    fewer = task.default_samples.held_out if backend.program else None  # a program is slow to score
    return prepare_data(
        task,
        request.data,
        request.eval_data,
        request.reading,
        eval_samples=request.eval_samples or fewer,
        for_metric=request.metric is not None,
        forward=request.forward,
        stack=stack,
        training=retrains or bool(plan.recipe.training),
        with_labels=retrains or any(step.loss for step in plan.recipe.training),
        draw=draw,
    )
