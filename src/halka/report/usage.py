"""The lines of Python that run an exported file from its folder: the task's part of them."""

from contextlib import suppress

from halka.calibration import Batch
from halka.errors import HalkaError
from halka.targets.runtime import Preparation, Runner
from halka.tasks import Task
from halka.tasks.processors import SQUARE, TOKENS, ImageProcessor, TimmTransform, Tokenizer

_TEXT = "Your text here."


def usage_lines(task: Task, runner: Runner, batch: Batch) -> str:
    """With the task's own preprocessing if the file takes what that gives; else on inputs like `batch`."""
    prepared, ending = None, []
    with suppress(HalkaError):  # a model made in Python may have no preprocessing that halka can find
        prepared = _text(task, runner) or _image(task, runner)
    if task.kind.endswith("classification"):
        ending = ["answer = output.argmax(-1)  # the number of the class"]
    elif task.kind == "causal-lm":
        ending = ["next_token = output[:, -1].argmax(-1)"]
    return runner.usage(batch, prepared, ending)


def _text(task: Task, runner: Runner) -> Preparation | None:
    processor = task.processor
    if not isinstance(processor, Tokenizer):
        return None
    given, longest = processor.tokenizer(_TEXT), processor.length(runner.longest)
    runner(Batch(task.prepare([(_TEXT,)])))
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
    return Preparation(["from transformers import AutoTokenizer"], lines, inputs, tokens=True)


def _image(task: Task, runner: Runner) -> Preparation | None:
    from PIL import Image  # matplotlib requires it

    processor = task.processor
    if not isinstance(processor, ImageProcessor | TimmTransform):
        return None
    given = task.prepare([Image.new("RGB", (64, 64))])
    runner(Batch(given))
    if isinstance(processor, TimmTransform):
        config = processor.arguments
        lines = [
            "transform = create_transform(",
            *(f"    {key}={value!r}," for key, value in config.items()),
            ")",
            f"image = Image.open('photo.jpg').convert({'L' if config['input_size'][0] == 1 else 'RGB'!r})",
        ]
        imports = ["from PIL import Image", "from timm.data import create_transform"]
        return Preparation(imports, lines, dict.fromkeys(given, "transform(image)[None].numpy()"))
    lines = [
        "processor = AutoImageProcessor.from_pretrained('.')",
        "image = Image.open('photo.jpg').convert('RGB')" + f".resize({SQUARE})" * processor.keeps_shape,
        "pixels = processor(images=[image], return_tensors='np')",
    ]
    inputs = {key: f"pixels[{key!r}]" for key in given if key != "decoder_input_ids"}
    return Preparation(
        ["from PIL import Image", "from transformers import AutoImageProcessor"], lines, inputs
    )
