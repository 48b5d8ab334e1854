"""`LlamaCpp`: what stock llama.cpp makes of a file, on the CPU."""

import json
import re
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path

import torch
from torch import Tensor

from halka.backends.gguf import divergence
from halka.backends.gguf.header import Header, read_header
from halka.backends.gguf.programs import Output, find_folder, run
from halka.backends.runner import SHORTEST_WINDOW, Logits, Speed
from halka.errors import DataError, ExportError
from halka.progress import track
from halka.scratch import scratch_folder
from halka.tasks.causal_lm import WindowScores

_ON_CPU = "-dev", "none"
_BUFFER = re.compile(r"(\S+ +(?:model|KV|output|compute)) buffer size = *([\d.]+) MiB")
_KEPT_FREE = 4  # places in the context that llama-completion does not let a prompt have


@dataclass(frozen=True)
class LlamaCpp:
    folder: Path

    @classmethod
    def find(cls) -> "LlamaCpp | None":
        """In the folder that $HALKA_LLAMA_CPP names, or without that variable on the PATH."""
        folder = find_folder()
        return None if folder is None else cls(folder)

    @cached_property
    def version(self) -> str:
        """The build's number and commit."""
        output = run(self.folder, "llama-perplexity", "--version")
        found = re.search(r"^version: (.+)", output.log + output.text, re.MULTILINE)
        return found[1].strip() if found else "unknown"

    def tokenize(self, file: Path, text: str) -> list[int]:
        """As a prompt: special tokens are recognized, and BOS comes first if the file asks for that."""
        with _scratch_file(text) as prompt:
            output = run(self.folder, "llama-tokenize", "-m", file, "-f", prompt, "--ids", "--no-escape")
        found = re.search(r"^\[[\d, ]*\]", output.text, re.MULTILINE)
        if found is None:
            raise ExportError(f"llama-tokenize gave no tokens: {output.complaint}")
        return json.loads(found[0])

    def compare(
        self,
        file: Path,
        windows: Sequence[Tensor],
        reference_logits: Logits | None,
        threads: int,
        batch: int = 512,
    ) -> WindowScores:
        """Score the second half of each window. If the file asks for BOS, that replaces each first token.

        llama.cpp computes `batch` tokens at once. From 32 on, a build with BLAS decodes weights to float.
        """
        header = read_header(file)
        vocabulary, windows = header.vocabulary, prepared(windows, header)
        length, rows, reference = len(windows[0]), [], []
        logits = None if reference_logits is None else iter(reference_logits(windows, length // 2))
        step = divergence.windows_at_once(length, vocabulary)
        for start in track(range(0, len(windows), step), "Running the file in llama.cpp"):
            part = windows[start : start + step]
            with _scratch_file() as base, torch.no_grad():
                reference += divergence.write_base(
                    base, part, vocabulary, logits and islice(logits, len(part))
                )
                rows.append(self._score(file, base, part, threads, batch))
        tokens, (loss, kl, same_top) = divergence.scored(length), torch.cat(rows).T
        if logits is None:
            return WindowScores(tokens, loss)
        # Rounding the reference to 16 bits can leave a divergence just below zero.
        return WindowScores(tokens, loss, loss.new_tensor(reference), kl.clamp(min=0), same_top)

    def speed(self, file: Path, threads: int, prompt_tokens: int, new_tokens: int) -> Speed:
        options = "-t", threads, *_ON_CPU, "-ngl", 0, "-p", prompt_tokens, "-n", new_tokens
        with _plainly_named(file) as path:
            arguments = "-m", path, *options, "-r", 1, "-o", "jsonl", "-v"
            output = run(self.folder, "llama-bench", *arguments, threads=threads)
        rows = [json.loads(line) for line in output.text.splitlines() if line.startswith("{")]
        rates = {bool(row["n_gen"]): row["avg_ts"] for row in rows}
        if len(rates) < 2:
            raise ExportError(f"llama-bench gave no result: {output.complaint}")
        return Speed(rates[False], rates[True], output.peak_bytes, _buffer_bytes(output.log))

    def generation_rates(self, files: Sequence[Path], threads: int, tokens: int) -> list[float]:
        """Tokens a second, for files in one scratch folder."""
        options = "-t", threads, *_ON_CPU, "-ngl", 0, "-p", 0, "-n", tokens, "-r", 1, "-o", "jsonl"
        output = run(
            self.folder,
            "llama-bench",
            *(x for file in files for x in ("-m", file)),
            *options,
            threads=threads,
        )
        rates = [json.loads(line)["avg_ts"] for line in output.text.splitlines() if line.startswith("{")]
        if len(rates) != len(files):
            raise ExportError(f"llama-bench gave no result: {output.complaint}")
        return rates

    def sample(self, file: Path, prompt: str, count: int, tokens: int, threads: int) -> list[str]:
        """So many texts that begin with `prompt`, drawn as the model predicts, of at most `tokens`.

        They are not seeded, since llama-batched would give each of them the same seed.
        """
        drawing = "--temp", 1, "--top-k", 0, "--top-p", 1
        sizes = "-np", count, "-n", tokens, "--kv-unified", "--no-escape"

        def texts(output: Output) -> list[str]:
            found = re.split(r"^sequence \d+:\n\n", output.text, flags=re.MULTILINE)[1:]
            return [text.removesuffix("\n\n") for text in found] if len(found) >= count else []

        with _scratch_file(prompt) as path:
            options = "-m", file, "-t", threads, "-tb", threads, *_ON_CPU, "-bf", path, *drawing, *sizes
            return texts(run(self.folder, "llama-batched", *options, threads=threads, whole=texts))

    def generate(self, file: Path, prompt: str, tokens: int, threads: int) -> str:
        """The greedy continuation of `prompt`, to which no chat template is applied.

        It ends early at a token that ends the text, and at the end of the model's context.
        """
        context, used = read_header(file).context, len(self.tokenize(file, prompt))
        if not 0 < used <= context - _KEPT_FREE:
            raise DataError(
                f"The prompt has {used:,} tokens, and this model takes 1 to {context - _KEPT_FREE:,}."
            )
        if tokens < 1:  # llama.cpp would take that for no limit
            return ""
        tokens = min(tokens, context - used)
        options = "-c", used + tokens + _KEPT_FREE, "-n", tokens, "--temp", 0, "--repeat-penalty", 1
        raw = "-no-cnv", "--no-escape", "--no-display-prompt", "--simple-io"
        with _scratch_file(prompt) as path:  # -f would drop a final newline
            output = self._run(
                "llama-completion", file, threads, "-bf", path, *options, *raw, whole=_has_timings
            )
        return output.text.removesuffix("\n\n").removesuffix(" [end of text]\n")

    def _score(self, file: Path, base: Path, windows: list[Tensor], threads: int, batch: int) -> Tensor:
        def is_whole(output: Output) -> bool:
            return divergence.read_rows(output.text, len(windows)) is not None

        length = len(windows[0])
        sizes = "-c", length, "-b", length, "-ub", min(batch, length)
        as_given = "--override-kv", "tokenizer.ggml.add_bos_token=bool:false"
        against = "--kl-divergence", "--kl-divergence-base", base
        output = self._run("llama-perplexity", file, threads, *sizes, *as_given, *against, whole=is_whole)
        table = divergence.read_rows(output.text, len(windows))
        assert table is not None
        return table

    def _run(
        self, name: str, file: Path, threads: int, *options: object, whole: Callable[[Output], object]
    ) -> Output:
        machine = "-t", threads, "-tb", threads, *_ON_CPU, "-fit", "off", "--no-warmup", "--offline"
        arguments = "-m", file, *machine, "--log-colors", "off", *options
        return run(self.folder, name, *arguments, threads=threads, whole=whole)


def _buffer_bytes(log: str) -> int | None:
    """The weights, the KV cache and the room to compute in. Each buffer counts at its largest."""
    sizes: dict[str, float] = defaultdict(float)
    for buffer, mebibytes in _BUFFER.findall(log):
        sizes[buffer] = max(sizes[buffer], float(mebibytes))
    return round(sum(sizes.values()) * 2**20) or None


def _has_timings(output: Output) -> bool:
    """They are printed after the text."""
    return "eval time" in output.log


def prepared(windows: Sequence[Tensor], header: Header) -> list[Tensor]:
    """The windows as llama-perplexity runs them."""
    lengths = sorted({len(window) for window in windows})
    if len(lengths) != 1 or not SHORTEST_WINDOW <= lengths[0] <= header.context:
        raise DataError(
            f"llama.cpp scores windows of one length, from {SHORTEST_WINDOW} to {header.context:,} "
            f"tokens for this model, and these have {lengths or 'none'}."
        )
    stacked = torch.stack(list(windows))
    if stacked.min() < 0 or stacked.max() >= header.vocabulary:
        raise DataError(f"The text has tokens that are not among the file's {header.vocabulary:,}.")
    if header.first_token is not None:
        stacked[:, 0] = header.first_token
    return list(stacked)


@contextmanager
def _scratch_file(text: str = "") -> Iterator[Path]:
    with scratch_folder() as scratch:
        path = scratch / "input"
        path.write_bytes(text.encode(errors="replace"))
        yield path


@contextmanager
def _plainly_named(file: Path) -> Iterator[Path]:
    """llama-bench takes a comma for the start of another file's name."""
    if "," not in str(file):
        yield file
        return
    with scratch_folder() as scratch:
        plain = scratch / "model.gguf"
        try:
            plain.symlink_to(file.absolute())
        except OSError:  # on Windows, that takes a privilege
            shutil.copyfile(file, plain)
        yield plain
