"""The lines of Python that run an ONNX file from its folder, without halka."""

import numpy as np

from halka.backends.onnx.file import OnnxFile
from halka.backends.usage import Preparation, numpy_inputs, script
from halka.calibration import Batch

ANY_FILE = """import onnxruntime

session = onnxruntime.InferenceSession('model.onnx')
print([(each.name, each.type, each.shape) for each in session.get_inputs()])
# outputs = session.run(None, {name: array, ...})
"""
_GENERATING = """import numpy as np
import onnxruntime
from transformers import AutoTokenizer

session, tokenizer = onnxruntime.InferenceSession({name!r}), AutoTokenizer.from_pretrained('.')
sizes = {{x.name: [n if isinstance(n, int) else 0 for n in x.shape[1:]] for x in session.get_inputs()[3:]}}
past = {{name: np.zeros((1, *rest), np.float32) for name, rest in sizes.items()}}
tokens, seen = tokenizer('Your text here.')['input_ids'], 0
for _ in range(32):
    feed = {{
        'input_ids': np.array([tokens[seen:]], np.int64),
        'attention_mask': np.ones((1, len(tokens)), np.int64),
        'position_ids': np.arange(seen, len(tokens), dtype=np.int64)[None],
    }}
    logits, *present = session.run(None, feed | past)
    past, seen = dict(zip(past, present)), len(tokens)
    tokens.append(int(logits[0, -1].argmax()))
text = tokenizer.decode(tokens)
"""


def usage_lines(
    runner: OnnxFile, name: str, batch: Batch, prepared: Preparation | None, ending: list[str]
) -> str:
    if runner.caches:
        return _GENERATING.format(name=name)
    feed = runner.feed(batch.tensors)
    imports, lines, inputs, _ = numpy_inputs(feed, prepared, runner.io_grids)
    entries = [f"    {key!r}: {_narrowed(inputs[key], runner, key, x.dtype)}," for key, x in feed.items()]
    output = runner.session.get_outputs()[0].name
    last = [f"output = session.run([{output!r}], feed)[0]"]
    if grid := runner.io_grids.get(output):
        last.append(f"output = (output.astype(np.float32) - {grid['zero_point']}) * {grid['scale']!r}")
    body = [f"session = onnxruntime.InferenceSession({name!r})", *lines, "feed = {", *entries, "}", *last]
    return script(["import onnxruntime", *imports], [*body, *ending])


def _narrowed(expression: str, runner: OnnxFile, name: str, dtype: np.dtype) -> str:
    """The expression, on the grid of an 8-bit input."""
    if not (grid := runner.io_grids.get(name)):
        return expression
    codes, limits = f"np.round({expression} / {grid['scale']!r}) + {grid['zero_point']}", np.iinfo(dtype)
    return f"np.clip({codes}, {limits.min}, {limits.max}).astype(np.{dtype})"
