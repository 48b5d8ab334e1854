"""Opening the model and its data."""

import time
from contextlib import ExitStack
from dataclasses import replace

import torch
from torch import nn

from halka.backends.backend import Extent
from halka.deadline import start_time
from halka.kernels import unannounced
from halka.measure.profile import Forecast, Profile
from halka.models.embedding import is_sentence_transformer, save_sentence_transformer
from halka.pipeline.destination import Destination
from halka.pipeline.plan import Plan, Request
from halka.progress import announce, stage
from halka.scratch import scratch_folder
from halka.search import draw_for
from halka.session import Session
from halka.tasks import Task, load_task, task_for
from halka.tasks.decoders import load_decoder
from halka.tasks.preparing import Data, is_raw, prepare_data, usual_length
from halka.training import frozen


def open_session(request: Request, plan: Plan, destination: Destination, stack: ExitStack) -> Session:
    """`stack` owns what lasts as long as the run."""
    started, backend, reading = start_time(), plan.backend, request.reading
    threads = backend.start(request.threads or torch.get_num_threads())
    forecast = None if request.profile is None else Forecast(Profile.load(request.profile), backend, threads)
    if not backend.eager:
        stack.enter_context(unannounced())
    task = _open_task(request, plan, stack)
    backend.check_source(task.model)
    backend.accept(task)
    destination.check(task)
    if backend.missing:
        announce(f"The file will not be verified or timed. {backend.missing}")
    data = _read_data(request, plan, task, stack)
    standard = is_raw(request.data) or request.data is None
    # A free batch costs a transformer's file speed and memory, and a phone reads one text at a time.
    single = (standard and task.modality == "text") or bool(plan.budget and plan.budget.max_memory)
    return Session(
        task=task,
        data=data,
        backend=backend,
        scratch=stack.enter_context(scratch_folder()),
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
        return task_for(frozen(request.model))
    with stage("Loading the model"):
        if not plan.backend.target.only_blocks:
            return load_task(request.model, trust=request.trust)
        whole = len(plan.recipe.steps) > 1 or request.forward is not None
        return load_decoder(request.model, request.trust, whole)


def _read_data(request: Request, plan: Plan, task: Task, stack: ExitStack) -> Data:
    backend, draw = plan.backend, plan.recipe.draw
    if plan.budget and not backend.target.only_blocks:
        draw = draw_for(task, request.reading.samples)
    if draw or backend.target.only_blocks:
        # A loader that shuffles must give a rerun, and the recipe, the same batches.
        stack.enter_context(torch.random.fork_rng(devices=[]))
        torch.manual_seed(request.reading.seed)
    fewer = task.default_samples.held_out if backend.program else None  # a program is slow to score
    started = time.monotonic()
    data = prepare_data(
        task,
        request.data,
        request.eval_data,
        request.reading,
        eval_samples=request.eval_samples or fewer,
        for_metric=request.metric is not None,
        forward=request.forward,
        stack=stack,
        training=plan.recipe.training,
        draw=draw,
    )
    data.seconds = time.monotonic() - started
    return data
