"""The lines of Python that run an exported file from its folder, without halka."""

from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from halka.errors import HalkaError
from halka.targets.onnx import Runner
from halka.tasks import Task
from halka.tasks.processors import TOKENS, ImageProcessor, TimmTransform, Tokenizer

_TEXT = "Your text here."
_GENERATING = """import numpy as np
import onnxruntime
from transformers import AutoTokenizer

session, tokenizer = onnxruntime.InferenceSession({name!r}), AutoTokenizer.from_pretrained('.')
past = {{x.name: np.zeros((1, x.shape[1], 0, x.shape[3]), np.float32) for x in session.get_inputs()[3:]}}
tokens, seen = tokenizer('Your text here.')['input_ids'], 0
for _ in range(32):
    feed = {{
        'input_ids': np.array([tokens[seen:]]),
        'attention_mask': np.ones((1, len(tokens)), np.int64),
        'position_ids': np.arange(seen, len(tokens))[None],
    }}
    logits, *present = session.run(None, feed | past)
    past, seen = dict(zip(past, present)), len(tokens)
    tokens.append(int(logits[0, -1].argmax()))
text = tokenizer.decode(tokens)
"""


class _Preparation(NamedTuple):
    imports: list[str]
    lines: list[str]
    inputs: dict[str, str]  # an expression for each input of the file


def usage_lines(task: Task, runner: Runner, name: str, feed: Mapping[str, np.ndarray]) -> str:
    """With the task's own preprocessing if the file takes what that gives; else arrays like `feed`."""
    if runner.caches:
        return _GENERATING.format(name=name)
    found = None
    with suppress(HalkaError):  # a model made in Python may have no preprocessing that halka can find
        found = _text(task, runner) or _image(task, runner)
    fits = found is not None and feed.keys() <= found.inputs.keys()
    imports, lines, inputs = found if found and fits else _arrays(feed, runner)
    entries = [f"    {key!r}: {_narrowed(inputs[key], runner, key, x.dtype)}," for key, x in feed.items()]
    output = runner.session.get_outputs()[0].name
    last = [f"output = session.run([{output!r}], feed)[0]"]
    if grid := runner.io_grids.get(output):
        last.append(f"output = (output.astype(np.float32) - {grid['zero_point']}) * {grid['scale']!r}")
    if task.kind.endswith("classification") and len(task.labels or ()) > 1:
        last.append("answer = output.argmax(-1)  # the number of the class")
    elif task.kind == "causal-lm":
        last.append("next_token = output[:, -1].argmax(-1)")
    body = [f"session = onnxruntime.InferenceSession({name!r})", *lines, "feed = {", *entries, "}", *last]
    numpy = ["import numpy as np"] * any("np." in line for line in body)
    return "\n".join([*numpy, "import onnxruntime", *imports, "", *body]) + "\n"


def _narrowed(expression: str, runner: Runner, name: str, dtype: np.dtype) -> str:
    """The expression, on the grid of an 8-bit input."""
    if not (grid := runner.io_grids.get(name)):
        return expression
    codes, limits = f"np.round({expression} / {grid['scale']!r}) + {grid['zero_point']}", np.iinfo(dtype)
    return f"np.clip({codes}, {limits.min}, {limits.max}).astype(np.{dtype})"


def _arrays(feed: Mapping[str, np.ndarray], runner: Runner) -> _Preparation:
    dtypes = {name: "float32" if name in runner.io_grids else x.dtype for name, x in feed.items()}
    inputs = {name: f"np.ones({x.shape}, '{dtypes[name]}')" for name, x in feed.items()}
    return _Preparation([], ["# Put your own inputs here, preprocessed as for the original model."], inputs)


def _text(task: Task, runner: Runner) -> _Preparation | None:
    processor = task.processor
    if not isinstance(processor, Tokenizer):
        return None
    given, longest = processor.tokenizer(_TEXT), processor.length(None)
    runner(task.prepare([(_TEXT,)]))
    text = f"{processor.prompt!r} + text" if processor.prompt else "text"
    text = f"({text}).lower()" if processor.lower_case else text
    lines = [
        "tokenizer = AutoTokenizer.from_pretrained('.')",
        f"text = {_TEXT!r}",
        f"tokens = tokenizer([{text}], truncation=True, max_length={longest}, return_tensors='np')",
    ]
    inputs = {"attention_mask": f"np.ones_like(tokens[{TOKENS!r}])"} | {
        key: f"tokens[{key!r}]" for key in given
    }
    if task.decoder_start is not None:
        inputs["decoder_input_ids"] = f"np.array([[{task.decoder_start}]])"
    if any(item.type != "tensor(int64)" for item in runner.session.get_inputs()):
        return None
    return _Preparation(["from transformers import AutoTokenizer"], lines, inputs)


def _image(task: Task, runner: Runner) -> _Preparation | None:
    from PIL import Image  # matplotlib requires it

    processor = task.processor
    if not isinstance(processor, ImageProcessor | TimmTransform):
        return None
    given = task.prepare([Image.new("RGB", (64, 64))])
    runner(given)
    if isinstance(processor, TimmTransform):
        config = {key: tuple(x) if isinstance(x, list) else x for key, x in processor.config.items()}
        lines = [
            "transform = create_transform(",
            *(f"    {key}={value!r}," for key, value in config.items()),
            ")",
            f"image = Image.open('photo.jpg').convert({'L' if config['input_size'][0] == 1 else 'RGB'!r})",
        ]
        imports = ["from PIL import Image", "from timm.data import create_transform"]
        return _Preparation(imports, lines, dict.fromkeys(given, "transform(image)[None].numpy()"))
    lines = [
        "processor = AutoImageProcessor.from_pretrained('.')",
        "image = Image.open('photo.jpg').convert('RGB')" + ".resize((800, 800))" * processor.keeps_shape,
        "pixels = processor(images=[image], return_tensors='np')",
    ]
    inputs = {key: f"pixels[{key!r}]" for key in given if key != "decoder_input_ids"}
    return _Preparation(
        ["from PIL import Image", "from transformers import AutoImageProcessor"], lines, inputs
    )
