"""The commands and their flags. Each command's work is imported when it runs, so --help needs no torch."""

from importlib import import_module
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import halka
from halka.cli.screen import present

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _count(text: str) -> Any:
    return Option(min=1, metavar="N", help=text)


def _column(text: str) -> Any:
    return Option(metavar="NAME", help=f"The column of a table that holds {text}.")


Subject = Annotated[str, Argument(metavar="MODEL_OR_DIR", help="A model, or a folder that compress wrote.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON, and nothing else, on stdout.")]
Trust = Annotated[bool, Option("--trust", help="Allow remote code, and files that can unpickle.")]
Seed = Annotated[int, Option(min=0, metavar="N", help="Seeds the choice of samples, and all else.")]
Threads = Annotated[int | None, _count("The runtime's threads.  [default: one for each core]")]
TextColumn = Annotated[str | None, _column("the text")]
PairColumn = Annotated[str | None, _column("a pair's second text")]
ImageColumn = Annotated[str | None, _column("the image")]
AudioColumn = Annotated[str | None, _column("the audio")]
LabelColumn = Annotated[str | None, _column("the label, score or transcript")]
Encoding = Annotated[
    str | None,
    Option(
        metavar="NAME", help="That of text files without a byte-order mark, such as cp1250.  [default: UTF-8]"
    ),
]


def _run(module: str, arguments: dict[str, Any], function: str = "run") -> None:
    as_json = arguments.pop("as_json")
    present(lambda: getattr(import_module(f"halka.cli.{module}"), function)(**arguments), as_json)


def _version(asked: bool) -> None:
    if asked:
        print(f"halka {halka.__version__}")
        raise typer.Exit


@app.callback()
def root(
    version: Annotated[
        bool, Option("--version", callback=_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Make a trained neural network smaller and faster, and prove it.

    To see it work, with no download: halka demo
    """


@app.command()
def compress(
    model: Annotated[
        str,
        Argument(metavar="MODEL", help="A hub name, a folder, an .onnx file or package.module:function."),
    ],
    out: Annotated[Path, Option(metavar="DIR", help="The folder to write.")],
    data: Annotated[
        Path | None, Option(metavar="PATH", help="Typical inputs to calibrate on; labels are optional.")
    ] = None,
    eval_data: Annotated[
        Path | None,
        Option("--eval", metavar="PATH", help="Data to measure quality on.  [default: held out of --data]"),
    ] = None,
    recipe: Annotated[
        str | None,
        Option(
            metavar="NAME|FILE",
            help="A YAML file, or a name such as int8, int8-dynamic, int8-weights, int4-weights or fp16; "
            "for a language model, q4_0, q4_k_m, iq3_xxs, q8_0, fp8 and the like.  "
            "[default: int8, or q8_0 for gguf, backed off to hold a floor on quality]",
        ),
    ] = None,
    max_drop: Annotated[
        float | None, Option(metavar="X", help="Find the fastest model that loses at most X points.")
    ] = None,
    min_agreement: Annotated[
        float | None,
        Option(metavar="X", help="The same without labels: X percent of answers equal the original's."),
    ] = None,
    max_size: Annotated[
        str | None, Option(metavar="SIZE", help="Find the most accurate model within a size, such as 40MB.")
    ] = None,
    max_memory: Annotated[
        str | None, Option(metavar="SIZE", help="The same for the peak working memory of running the file.")
    ] = None,
    speedup: Annotated[
        float | None, Option(metavar="X", help="Find the most accurate model that is X times as fast.")
    ] = None,
    prefer: Annotated[
        str, Option(metavar="speed|size", help="What to make the most of, within a limit on quality.")
    ] = "speed",
    confidence: Annotated[
        float | None, Option(metavar="P", help="Such as 0.95: the interval's bound must fit the limit too.")
    ] = None,
    time_limit: Annotated[
        str | None,
        Option(
            metavar="TIME",
            help="Such as 30m. A search distills in what is left; a GGUF run stops, and can resume.",
        ),
    ] = None,
    whole_input: Annotated[
        bool, Option("--whole-input", help="Have the search keep every token and pixel.")
    ] = False,
    target: Annotated[
        str,
        Option(
            metavar="NAME",
            help="The file to write: onnx, openvino, executorch, litert (microcontrollers), "
            "gguf (llama.cpp), compressed-tensors (vLLM) or torch.",
        ),
    ] = "onnx",
    template: Annotated[
        Path | None,
        Option(metavar="FILE", help="For gguf: the model's unquantized file, for any other family."),
    ] = None,
    profile: Annotated[
        Path | None, Option(metavar="FILE", help="Predict latencies for the device that bench saved this on.")
    ] = None,
    samples: Annotated[
        int | None, _count("Samples to calibrate on.  [default: 256 images, 512 texts, 64 windows or clips]")
    ] = None,
    eval_samples: Annotated[int | None, _count("The most samples to measure quality on.")] = None,
    batch_size: Annotated[int | None, _count("The batch to time, and to read data in.  [timed: 1]")] = None,
    seq_len: Annotated[int | None, _count("The tokens to cut texts to, and to time.")] = None,
    threads: Threads = None,
    checkpoint: Annotated[
        Path | None, Option(metavar="DIR", help="Where a long run is saved, and resumes from.")
    ] = None,
    device: Annotated[
        str | None, Option(metavar="NAME", help="The PyTorch device to calibrate and train on.")
    ] = None,
    seed: Seed = 0,
    trust: Trust = False,
    text_column: TextColumn = None,
    pair_column: PairColumn = None,
    image_column: ImageColumn = None,
    audio_column: AudioColumn = None,
    label_column: LabelColumn = None,
    encoding: Encoding = None,
    include_samples: Annotated[
        bool, Option("--include-samples", help="Let the report show the samples whose answers changed.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Compress a model by a recipe or to a budget, and measure the file beside the original."""
    _run("compress", locals())


@app.command()
def evaluate(
    model: Subject,
    data: Annotated[Path, Option(metavar="PATH", help="The data to measure quality on.")],
    against: Annotated[
        str | None, Option(metavar="MODEL_OR_DIR", help="A reference to compare with, answer by answer.")
    ] = None,
    samples: Annotated[int | None, _count("The most samples to use.")] = None,
    batch_size: Annotated[int | None, _count("Samples in a batch.")] = None,
    seq_len: Annotated[int | None, _count("The tokens to cut texts to.")] = None,
    threads: Threads = None,
    seed: Seed = 0,
    trust: Trust = False,
    text_column: TextColumn = None,
    pair_column: PairColumn = None,
    image_column: ImageColumn = None,
    audio_column: AudioColumn = None,
    label_column: LabelColumn = None,
    encoding: Encoding = None,
    as_json: Json = False,
) -> None:
    """Measure a model's quality, alone or against another's."""
    _run("measuring", locals(), "evaluate")


@app.command()
def bench(
    models: Annotated[
        list[str] | None, Argument(metavar="MODEL_OR_DIR...", help="Models, or folders that compress wrote.")
    ] = None,
    batch_size: Annotated[int, _count("The batch to time.")] = 1,
    seq_len: Annotated[int | None, _count("The tokens to time.")] = None,
    threads: Threads = None,
    target: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="The runtime for float models and the profile: onnx, openvino, executorch or torch.  "
            "[default: the first folder's, or onnx]",
        ),
    ] = None,
    save_profile: Annotated[
        Path | None, Option(metavar="FILE", help="Write this device's timing tables, for compress --profile.")
    ] = None,
    trust: Trust = False,
    as_json: Json = False,
) -> None:
    """Measure size, latency or tokens a second, and memory, side by side."""
    _run("measuring", locals(), "bench")


@app.command()
def inspect(model: Subject, trust: Trust = False, as_json: Json = False) -> None:
    """List the layers and their costs, and the prunable groups."""
    _run("measuring", locals(), "inspect")


@app.command()
def predict(
    model: Subject,
    inputs: Annotated[
        list[str], Argument(metavar="INPUT...", help="Texts, or files of images, audio or arrays.")
    ],
    threads: Threads = None,
    trust: Trust = False,
    as_json: Json = False,
) -> None:
    """Run a model on a few inputs."""
    _run("predict", locals())


@app.command()
def demo(
    out: Annotated[Path | None, Option(metavar="DIR", help="A folder to keep the result in.")] = None,
    as_json: Json = False,
) -> None:
    """Train a small network and search for its fastest form, with no download."""
    _run("demo", locals())
