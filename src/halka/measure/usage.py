"""The lines of Python that run an exported file from its folder: the task's part of them."""

from contextlib import suppress
from pathlib import Path

from halka.backends.runner import LibraryRunner
from halka.backends.usage import Preparation
from halka.calibration import Batch
from halka.errors import HalkaError
from halka.tasks import Task
from halka.tasks.processors import (
    SQUARE,
    TOKENS,
    AudioProcessor,
    ImageProcessor,
    Plain,
    TimmTransform,
    Tokenizer,
)

_TEXT = "Your text here."
# The steps of `open_image`.
_OPEN_IMAGE = [
    "image = ImageOps.exif_transpose(Image.open('photo.jpg'))  # upright, as a viewer shows it",
    "if image.mode.startswith('I'):  # 16 bits",
    "    image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))",
    "if image.has_transparency_data:",
    "    image = Image.alpha_composite(Image.new('RGBA', image.size, 'white'), image.convert('RGBA'))",
    "image = image.convert('RGB')",
]
_PILLOW = "from PIL import Image, ImageOps"


def usage_lines(task: Task, runner: LibraryRunner, batch: Batch, seq_len: int | None = None) -> str | None:
    """With the task's own preprocessing if the file takes what that gives; else on inputs like `batch`.

    `seq_len` is what the texts were cut to when the file was measured.
    """
    prepared = None
    with suppress(HalkaError):  # a model made in Python may have no preprocessing that halka can find
        prepared = _text(task, runner, seq_len) or _image(task, runner) or _audio(task) or _plain_image(task)
    ending = list(task.usage)
    if task.activation:
        ending.append("score = 1 / (1 + np.exp(-np.asarray(output)))")
    if task.columns:
        ending.append(f"# Each row of the input is the columns {task.columns!r}.")
    return runner.usage(batch, prepared, ending)


def _text(task: Task, runner: LibraryRunner, seq_len: int | None) -> Preparation | None:
    processor = task.processor
    if not isinstance(processor, Tokenizer):
        return None
    given = processor.tokenizer(_TEXT)
    longest = processor.length(min(filter(None, (seq_len, runner.longest)), default=None))
    runner(Batch(task.prepare([(_TEXT,)])))
    names = ["text", "pair"] if task.raw == "pairs" else ["text"]
    texts = [f"{processor.prompt!r} + text" if processor.prompt else "text", *names[1:]]
    listed = ", ".join(f"[({text}).lower()]" if processor.lower_case else f"[{text}]" for text in texts)
    lines = [
        "tokenizer = AutoTokenizer.from_pretrained('.')",
        *(f"{name} = {_TEXT!r}" for name in names),
        f"tokens = tokenizer({listed}, truncation=True, max_length={longest}, return_tensors='np')",
    ]
    inputs = {"attention_mask": f"np.ones_like(tokens[{TOKENS!r}])"} | {
        key: f"tokens[{key!r}]" for key in given
    }
    if task.decoder_start is not None:
        inputs["decoder_input_ids"] = f"np.array([[{task.decoder_start}]])"
    return Preparation(["from transformers import AutoTokenizer"], lines, inputs, tokens=True)


def _image(task: Task, runner: LibraryRunner) -> Preparation | None:
    from PIL import Image  # matplotlib requires it

    processor = task.processor
    if not isinstance(processor, ImageProcessor | TimmTransform):
        return None
    given = task.prepare([Image.new("RGB", (64, 64))])
    runner(Batch(given))
    if isinstance(processor, TimmTransform):
        config = processor.arguments
        lines = ["transform = create_transform(", *(f"    {k}={v!r}," for k, v in config.items()), ")"]
        lines += [*_OPEN_IMAGE, *["image = image.convert('L')"] * (config["input_size"][0] == 1)]
        imports = [_PILLOW, "from timm.data import create_transform"]
        return Preparation(imports, lines, dict.fromkeys(given, "transform(image)[None].numpy()"))
    lines = [
        "processor = AutoImageProcessor.from_pretrained('.')",
        *_OPEN_IMAGE,
        *[f"image = image.resize({SQUARE})"] * processor.keeps_shape,
        "pixels = processor(images=[image])",
    ]
    inputs = {key: f"np.stack(pixels[{key!r}])" for key in given if key != "decoder_input_ids"}
    if task.decoder_start is not None:
        inputs["decoder_input_ids"] = f"np.array([[{task.decoder_start}]])"
    return Preparation([_PILLOW, "from transformers import AutoImageProcessor"], lines, inputs)


def _audio(task: Task) -> Preparation | None:
    if not isinstance(processor := task.processor, AudioProcessor):
        return None
    lines = [
        "extractor = AutoFeatureExtractor.from_pretrained('.')",
        "wave, rate = soundfile.read('clip.wav', dtype='float32', always_2d=True)",
        f"wave = resample_poly(wave.mean(1), {processor.rate}, rate)",
        f"features = extractor(wave, sampling_rate={processor.rate}, return_tensors='np')",
    ]
    imports = [
        "import soundfile",
        "from scipy.signal import resample_poly",
        "from transformers import AutoFeatureExtractor",
    ]
    return Preparation(imports, lines, {task.arguments[0]: f"features[{task.arguments[0]!r}]"})


def _plain_image(task: Task) -> Preparation | None:
    """For a model of the user's own, which halka fed with pictures."""
    processor = task.processor
    if not isinstance(processor, Plain) or task.raw != "images":
        return None
    if processor.source:
        module, function = processor.source.rsplit(":", 1)
        module = Path(module).stem if module.endswith(".py") else module
        lines = [f"_, preprocess = importlib.import_module({module!r}).{function}()  # your own code"]
        pixels, imports = "np.asarray(preprocess(image), np.float32)[None]", ["import importlib", _PILLOW]
    else:
        image = "image.convert('L')" if processor.grey else "image"
        pixels = f"np.atleast_3d({image}).transpose(2, 0, 1)[None] / np.float32(255)"
        imports, lines = [_PILLOW], []
    return Preparation(imports, [*lines, *_OPEN_IMAGE, f"pixels = {pixels}"], {processor.argument: "pixels"})
