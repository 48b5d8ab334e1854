"""Measuring a language model in a runtime that is a program, and scores and times it by itself."""

from collections.abc import Sequence
from functools import partial
from statistics import median

import torch
from torch import Tensor, nn

from halka.backends.runner import SHORTEST_WINDOW, Logits, ProgramRunner, Runner, Speed
from halka.calibration import Batch
from halka.calibration.shards import digest
from halka.calibration.windows import predictions
from halka.decoders import Decoder, Streamed
from halka.errors import DataError
from halka.measure.quality import Evaluation, Outcome
from halka.measure.results import Latency, Measurement, Throughput
from halka.progress import track
from halka.tasks import Task
from halka.tasks.causal_lm import PERPLEXITY, TOP_TOKEN, CausalLM, TokenTally
from halka.tasks.metrics import Metric
from halka.tasks.processors import TOKENS
from halka.tasks.tally import Tally

PROMPT_TOKENS = 128
SECOND_HALVES = "Quality is measured as llama-perplexity does it, on the second half of each window."
_IN_PYTORCH = "Quality was measured on the file's weights in PyTorch, and speed was not measured."


def time_programs(runners: Sequence[ProgramRunner], prompt_tokens: int, rounds: int = 3) -> list[Measurement]:
    """The files take turns, so that a change in the machine's load falls on them alike.

    The latency is that of one generated token.
    """
    speeds: dict[ProgramRunner, list[Speed]] = {runner: [] for runner in runners}
    for runner in track([*runners] * rounds, "Timing"):
        speeds[runner].append(runner.speed(prompt_tokens))
    return [_measurement(runner.bytes, speeds[runner]) for runner in runners]


def _measurement(size: int, speeds: list[Speed]) -> Measurement:
    times = [1000 / each.generation for each in speeds]
    prompt, generation = median(each.prompt for each in speeds), median(each.generation for each in speeds)
    return Measurement(
        bytes=size,
        latency=Latency(median_ms=median(times), low_ms=min(times), high_ms=max(times)),
        peak_memory_bytes=max(each.peak_bytes or 0 for each in speeds) or None,
        tokens_per_second=Throughput(prompt=prompt, generation=generation),
    )


def of_one_length(windows: Sequence[Tensor]) -> list[Tensor]:
    """A program scores windows of one length, so shorter texts are joined, and a remainder is dropped."""
    size = min(max([SHORTEST_WINDOW, *map(len, windows)]), sum(map(len, windows)))
    if size < SHORTEST_WINDOW:
        raise DataError(f"The evaluation data has {size} tokens, too few to measure on.")
    short = torch.cat([torch.zeros(0, dtype=torch.long), *(x.cpu() for x in windows if len(x) < size)])
    return [x.cpu() for x in (*windows, *short.split(size)) if len(x) == size]


def tally_of(runner: ProgramRunner, windows: Sequence[Tensor], reference: Logits | None) -> Tally:
    tally = TokenTally(CausalLM.metrics)
    tally.add_scores(runner.score(windows, reference))
    tally.notes.add(SECOND_HALVES)
    return tally


class WindowEvaluation(Evaluation):
    """The original is streamed. Where the program is not `installed`, the model stands in for its file."""

    def __init__(self, task: Task, original: Decoder, windows: Sequence[Tensor], installed: bool) -> None:
        self._original, self._windows, self._installed = original, of_one_length(windows), installed
        self.task, self.samples = task, len(self._windows)

    @property
    def fingerprint(self) -> object:
        return digest(self._windows), self._installed

    def budget_metrics(self, example: Batch) -> tuple[Metric | None, Metric | None]:
        return PERPLEXITY, TOP_TOKEN

    def measure(self, runner: Runner, model: nn.Module, confidence: float | None = None) -> Outcome:
        assert isinstance(runner, ProgramRunner)
        reference, runner.device = partial(predictions, Streamed(self._original)), self._original.device
        if self._installed:
            tally = tally_of(runner, self._windows, reference)
        else:
            tally = self._in_pytorch(
                partial(predictions, Streamed(Decoder(model, self._original.device))), reference
            )
        return self.outcome(tally, tally.result(), confidence)

    def _in_pytorch(self, ours: Logits, reference: Logits) -> Tally:
        tally, windows, start = self.task.tally(), self._windows, len(self._windows[0]) // 2
        for window, *sides in zip(
            track(windows, "Evaluating"), ours(windows, start), reference(windows, start), strict=True
        ):
            tally.add(Batch({TOKENS: window[None, start:]}), *({"logits": side[None]} for side in sides))
        tally.notes.add(_IN_PYTORCH)
        return tally
