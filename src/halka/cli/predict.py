"""halka predict"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.text import Text
from torch import Tensor

from halka.backends.onnx.backend import OnnxRunner
from halka.backends.onnx.decoding import greedy
from halka.backends.pytorch.eager import torch_threads
from halka.calibration import to_batch
from halka.cli.language import runtime_for
from halka.cli.screen import Answer
from halka.cli.subjects import ExportedModel, open_subject
from halka.errors import DataError, ModelError, warn
from halka.measure.quality import module_predictor
from halka.tasks import Task
from halka.tasks.processors import TOKENS, Tokenizer

_TOP_CLASSES = 5
_NEW_TOKENS = 32
_VALUES_SHOWN = 6

# What one input gives: its fields for --json, and its lines for people.
Prediction = tuple[dict[str, Any], list[str]]


def run(model: str, inputs: list[str], threads: int | None, trust: bool) -> Answer:
    results: list[dict[str, Any]] = []
    view: list[RenderableType] = []
    kind, predict = _predictor(model, threads, trust)
    with torch_threads(threads):
        for given in inputs:
            for fields, lines in predict(given):
                results.append({"input": given, **fields})
                view += [Text(given, "bold"), Padding.indent(Text("\n".join(lines)), 2)]
    return Answer({"model": model, "task": kind, "predictions": results}, Group(*view))


def _predictor(
    model: str, threads: int | None, trust: bool
) -> tuple[str, Callable[[str], Iterable[Prediction]]]:
    if runtime := runtime_for(model):
        llama, file = runtime
        count = threads or torch.get_num_threads()
        return "causal-lm", lambda given: [_continued(llama.generate(file, given, _NEW_TOKENS, count))]
    task = open_subject(model, trust, threads)
    return task.kind, lambda given: _PREDICTORS.get(task.kind, _values)(task, _encode(task, given))


def _encode(task: Task, given: str) -> dict[str, Tensor]:
    """A text is cut only where the original model would have it cut."""
    inputs = task.encode([given])
    if not isinstance(task.processor, Tokenizer):
        return inputs
    count, kept, bound = task.processor.count(given), inputs[TOKENS].shape[1], _bound(task)
    if bound and kept > bound:
        raise DataError(
            f"The text has {count:,} tokens, and the file takes at most {bound:,}. Shorten it, or compress "
            "the model with a larger --seq-len."
        )
    if kept < count and task.kind == "causal-lm":  # it would go on from the middle of the text
        raise DataError(f"The text has {count:,} tokens, and the model takes at most {kept:,}.")
    if kept < count:
        warn(f"A text of {count:,} tokens was cut to {kept:,}, the most that the model reads.")
    return inputs


def _bound(task: Task) -> int | None:
    return task.model.runner.longest if isinstance(task.model, ExportedModel) else None


def _outputs(task: Task, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    if not (outputs := module_predictor(task.model)(to_batch(task.model, inputs))):
        raise ModelError("The model returns no tensor, so there is nothing to show.")
    return outputs


def _first_output(task: Task, inputs: dict[str, Tensor]) -> Tensor:
    return next(iter(_outputs(task, inputs).values())).float()


def _classes(task: Task, inputs: dict[str, Tensor]) -> Iterator[Prediction]:
    for logits in _first_output(task, inputs):
        shares = logits.sigmoid() if task.kind == "multi-label" else logits.softmax(-1)
        top = shares.topk(min(max(_TOP_CLASSES, int((shares > 0.5).sum())), len(logits)))
        classes = [
            {"label": (task.labels or [])[index], "index": index, "probability": probability}
            for probability, index in zip(top.values.tolist(), top.indices.tolist(), strict=True)
        ]
        yield {"classes": classes}, [f"{entry['probability']:6.1%}  {entry['label']}" for entry in classes]


def _embedding(task: Task, inputs: dict[str, Tensor]) -> Iterator[Prediction]:
    for vector in _first_output(task, inputs):
        yield {"embedding": vector.tolist()}, [_preview("embedding", vector)]


def _continuation(task: Task, inputs: dict[str, Tensor]) -> Iterator[Prediction]:
    """Greedy decoding. Without a KV cache, each token runs the whole text again."""
    assert isinstance(task.processor, Tokenizer)
    longest, end = task.processor.length(_bound(task)), task.processor.tokenizer.eos_token_id
    prompt = inputs[TOKENS][0].tolist()
    runner = task.model.runner if isinstance(task.model, ExportedModel) else None
    tokens = list(prompt)
    if isinstance(runner, OnnxRunner) and runner.opened.caches:
        tokens += greedy(runner.opened, prompt, min(_NEW_TOKENS, longest + 1 - len(prompt)), [end])
    else:
        for _ in range(min(_NEW_TOKENS, longest + 1 - len(prompt))):
            window = task.complete(task.processor.pad([{TOKENS: tokens}]))
            token = int(_first_output(task, window)[0, -1].argmax())
            if token == end:
                break
            tokens.append(token)
    yield _continued(task.decode(tokens)[len(task.decode(prompt)) :])


def _continued(text: str) -> Prediction:
    return {"continuation": text}, [text.strip()]


def _values(task: Task, inputs: dict[str, Tensor]) -> Iterator[Prediction]:
    outputs = _outputs(task, inputs)
    if task.activation:
        outputs["score"] = next(iter(outputs.values())).sigmoid()
    lines = [_preview(name, tensor) for name, tensor in outputs.items()]
    first = next(iter(outputs.values()))
    if first.ndim == 2 and first.shape[1] > 1:
        lines.append(_preview("index of the highest", first.argmax(-1)))
    yield {"outputs": {name: tensor.tolist() for name, tensor in outputs.items()}}, lines


def _preview(name: str, tensor: Tensor) -> str:
    values = [f"{value:.4g}" for value in tensor.flatten()[:_VALUES_SHOWN].to(torch.float64).tolist()]
    return (
        f"{name} {list(tensor.shape)}: {' '.join(values)}{' ...' if tensor.numel() > _VALUES_SHOWN else ''}"
    )


_PREDICTORS: dict[str, Callable[[Task, dict[str, Tensor]], Iterator[Prediction]]] = {
    "image-classification": _classes,
    "text-classification": _classes,
    "multi-label": _classes,
    "embedding": _embedding,
    "causal-lm": _continuation,
}
