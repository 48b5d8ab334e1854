"""`compress`: a model in; an exported file out, measured beside the original."""

import os
from typing import Any, Literal

import torch
from torch import nn

from halka.api.models import check_counts
from halka.api.training import checkpoint_folder
from halka.calibration import Forward
from halka.data.in_memory import as_table
from halka.data.options import ReadOptions
from halka.pipeline.destination import Result
from halka.pipeline.plan import Request
from halka.pipeline.run import run
from halka.progress import showing_in_notebooks
from halka.scratch import long_work
from halka.spec import Recipe
from halka.steps.run import checked_device
from halka.tasks.user_metric import UserMetric


@long_work()
@showing_in_notebooks()
def compress(
    model: nn.Module | str | os.PathLike[str],
    data: Any = None,
    *,
    eval_data: Any = None,
    metric: UserMetric | None = None,
    target: str = "onnx",
    recipe: Recipe | str | os.PathLike[str] | dict[str, Any] | None = None,
    max_drop: float | None = None,
    min_agreement: float | None = None,
    max_size: int | str | None = None,
    max_memory: int | str | None = None,
    speedup: float | None = None,
    prefer: Literal["speed", "size"] = "speed",
    confidence: float | None = None,
    time_limit: float | str | None = None,
    whole_input: bool = False,
    layers: Any = None,
    skip: Any = None,
    forward: Forward | None = None,
    device: str | torch.device | None = None,
    seed: int = 0,
    samples: int | None = None,
    eval_samples: int | None = None,
    batch_size: int | None = None,
    seq_len: int | None = None,
    threads: int | None = None,
    profile: str | os.PathLike[str] | None = None,
    template: str | os.PathLike[str] | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    trust: bool = False,
    text_column: str | None = None,
    pair_column: str | None = None,
    image_column: str | None = None,
    audio_column: str | None = None,
    label_column: str | None = None,
    encoding: str | None = None,
    out: str | os.PathLike[str] | None = None,
    include_samples: bool = False,
) -> Result:
    """Compress `model` by `recipe` or to a budget, export it, and measure the file beside the original's.

    With `max_drop` or `min_agreement` the result is the fastest model within the budget (for GGUF, the
    smallest), and otherwise the most accurate. If nothing meets it, `BudgetError` is raised, and holds the
    `nearest`. Ctrl-C ends a search early, with the best so far.

    Args:
        model: A module, which is left as it was; or a Hugging Face or timm name, a folder, a LoRA adapter's
            folder or an ONNX file.
        data: Calibration data: a path, a list of texts or records, a DataFrame, a `datasets.Dataset`, or any
            iterable of batches. Labels are optional. A model for llama.cpp or vLLM can write its own.
        eval_data: Data to measure quality on. Without it, part of `data` is held out.
        metric: `metric(predict, eval_data)` returns a score where higher is better. `predict` takes a
            batch, or the model's own arguments, and returns what the model returns.
        target: "onnx" or "openvino"; "executorch" for a phone; "litert" for a watch or a microcontroller;
            "torch" for a checkpoint that runs on halka's kernels; or for a language model, "gguf" for
            llama.cpp and "compressed-tensors" for vLLM.
        recipe: A name, a YAML file or a `Recipe`. By default int8, or q8_0 for GGUF, backed off as far
            as the floor on quality needs.
        max_drop: The most points of accuracy, percent of perplexity or units of `metric` to lose.
        min_agreement: The least percentage of answers that equal the original's. It needs no labels.
        max_size: The file's most bytes, or a size such as "40MB".
        max_memory: The most working memory that opening and running the file may take, likewise. For
            litert, the tensor arena.
        speedup: How many times as fast as the float file it must run. For litert, by multiplications.
        prefer: "size" for the smallest model within the budget.
        confidence: Such as 0.95: the interval's bound must fit the budget, and not just the measured figure.
        time_limit: Seconds, or a time such as "30m". What the search leaves of it goes to distillation.
            A GGUF run stops at it, and can resume from `checkpoint`.
        whole_input: The search is to keep every token and pixel.
        layers, skip: The layers to compress, and to leave alone: names, globs, types or modules.
        forward: `forward(model, batch)` runs a batch that halka cannot match to the model's arguments.
        samples, eval_samples: How many samples to calibrate on, and to evaluate on.
        batch_size: The batch that the files are timed on (default 1), and that a path is read in.
        seq_len: The tokens that texts from a path are cut to, and that the files are timed on.
            These two are also the most that a .pte file takes.
        threads: The runtime's threads. By default, as many as PyTorch uses.
        profile: A file from `halka bench --save-profile`. Latencies are then predicted for its device.
        template: For GGUF, the model's unquantized file, if halka does not know its family.
        checkpoint: A folder in which a search, training or a GGUF run is saved, and from which it resumes.
        trust: Allow remote code, and files that can unpickle.
        text_column, pair_column, image_column, audio_column, label_column: The columns to read from a table.
        encoding: That of text files without a byte-order mark, such as "cp1250". By default UTF-8.
        out: A folder to write the result to. It is checked before the work starts, and a run resumes there.
        include_samples: Let the report show the texts and images whose answers changed.
    """
    limits = {
        "max_drop": max_drop,
        "min_agreement": min_agreement,
        "max_size": max_size,
        "max_memory": max_memory,
        "speedup": speedup,
        "prefer": None if prefer == "speed" else prefer,
        "confidence": confidence,
        "time_limit": time_limit,
        "whole_input": whole_input or None,
    }
    check_counts(
        samples=samples, eval_samples=eval_samples, batch_size=batch_size, seq_len=seq_len, threads=threads
    )
    reading = ReadOptions(
        samples=samples,
        batch_size=batch_size,
        seq_len=seq_len,
        seed=seed,
        text_column=text_column,
        pair_column=pair_column,
        image_column=image_column,
        audio_column=audio_column,
        label_column=label_column,
        encoding=encoding,
    )
    request = Request(
        model=model,
        data=data if forward else as_table(data, "data"),
        eval_data=eval_data if forward or metric else as_table(eval_data, "eval_data"),
        reading=reading,
        eval_samples=eval_samples,
        metric=metric,
        forward=forward,
        target=target,
        recipe=recipe,
        limits={name: value for name, value in limits.items() if value is not None},
        layers=layers,
        skip=skip,
        device=checked_device(device),
        threads=threads,
        profile=profile,
        template=template,
        checkpoint=checkpoint_folder(checkpoint),
        out=out,
        trust=trust,
        include_samples=include_samples,
    )
    return run(request)
