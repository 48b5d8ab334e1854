"""Extractive questions: the answer is a span of the context, which is read in overlapping windows."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from halka.calibration import Batch
from halka.data.cells import checked
from halka.data.options import ReadOptions
from halka.data.questions import Question, read_questions
from halka.data.tables import Source
from halka.errors import DataError, require
from halka.tasks import reading
from halka.tasks.dataset import Dataset
from halka.tasks.display import Prediction
from halka.tasks.inputs import ModelInputs
from halka.tasks.metrics import (
    DIFFERENCES,
    Limit,
    Metric,
    Quality,
    exact_share,
    linear_error,
    mean_percent,
    square_error,
)
from halka.tasks.processors import Tokenizer
from halka.tasks.tally import Sides, Tally
from halka.tasks.task import Library, Served, Task, is_model_with

# In tokens: BERT's settings for SQuAD (Devlin et al., 2019), which most such models were trained with.
_WINDOW, _OVERLAP, _LONGEST_QUESTION, _LONGEST_ANSWER = 384, 128, 64, 30

F1 = Metric(
    "answer_f1",
    "Answer F1",
    "{:.2f}",
    " points",
    figure=mean_percent,
    answers=len,
    floor=Limit(1, "F1 falls by {:.2f} points, where the floor allows {:g}", 2),
    error_for=linear_error(0.007),
)
EXACT_MATCH = Metric("exact_match", "Exact match", unit=" points", figure=mean_percent, answers=len)
# Most answers that change do so by a word at one end, so it takes more of them to lose a point.
SAME_ANSWER = Metric(
    "same_answer",
    "Same answer",
    figure=mean_percent,
    exact_interval=exact_share,
    floor=Limit(5, "{:.1f}% of the answers change, where the floor allows {:g}%", 2),
    error_for=square_error(0.02),
    stands_alone=True,
)


class Window(NamedTuple):
    question: Question
    number: int


class Span(NamedTuple):
    """A window's best answer, by the characters of the context."""

    score: float
    start: int
    end: int
    no_answer: float  # the score of the first token, which stands for that
    probability: float


def windows_of(tokenizer: Tokenizer, question: str, context: str, length: int) -> list[Any]:
    """The encodings of the question with each part of the context."""
    asked = tokenizer.located(question, add_special_tokens=False, verbose=False)[0]
    if len(asked) > (most := min(_LONGEST_QUESTION, length // 2)):
        question = question[: asked.offsets[most - 1][1]]
    room = length - min(len(asked), most) - tokenizer.tokenizer.num_special_tokens_to_add(pair=True)
    if room < 2:
        raise DataError(f"{length} tokens leave no room for a context beside its question. Raise --seq-len.")
    overlap = min(_OVERLAP, room // 2)
    return tokenizer.located(question, context, truncation="only_second", max_length=length, stride=overlap)


def context_of(encoding: Any) -> Tensor:
    """[tokens, 2]: where each begins and ends in the context, or -1 for those that are not of it."""
    pairs = zip(encoding.offsets, encoding.sequence_ids, strict=True)
    return torch.tensor([offsets if text == 1 else (-1, -1) for offsets, text in pairs])


def best_span(starts: Tensor, ends: Tensor, context: Tensor) -> Span:
    """The logits of one window, with any padding."""
    count, inside = len(context), context[:, 0] >= 0
    starts, ends = starts[:count], ends[:count]
    allowed = (inside[:, None] & inside).triu().tril(_LONGEST_ANSWER - 1)
    scores = (starts[:, None] + ends).where(allowed, -torch.inf)
    first, last = divmod(int(scores.argmax()), count)
    inside[0] = True
    shares = [x.where(inside, -torch.inf).softmax(0)[at] for x, at in ((starts, first), (ends, last))]
    place = max(int(context[first, 0]), 0), max(int(context[last, 1]), 0)
    return Span(float(scores[first, last]), *place, float(starts[0] + ends[0]), float(shares[0] * shares[1]))


def answer_of(spans: Sequence[Span], context: str, may_abstain: bool) -> str:
    best = max(spans)
    abstains = may_abstain and min(span.no_answer for span in spans) > best.score
    return "" if abstains else context[best.start : best.end].strip()


def _squad(answer: str, right: Sequence[str]) -> tuple[float, float]:
    """F1 and exact match, from 0 to 1, against the nearest of the `right` answers."""
    squad = require("torchmetrics.functional.text", "text").squad
    found = squad({"prediction_text": answer, "id": ""}, {"answers": {"text": list(right) or [""]}, "id": ""})
    return float(found["f1"]) / 100, float(found["exact_match"]) / 100


class AnswerTally(Tally):
    """`side_data` has each window's `Question` and `context_of`. Without it, outputs alone are compared."""

    def __init__(self, metrics: Sequence[Metric], side_data: Any = None) -> None:
        super().__init__(metrics, side_data)
        self._spans: dict[Question, list[list[Span]]] = defaultdict(list)  # by window, and then by model

    def count(self, batch: Batch, sides: Sides) -> None:
        self.add_differences(batch, sides)
        for row, (question, context) in enumerate(self.aside(batch) or ()):
            self._spans[question].append([best_span(side[0][row], side[1][row], context) for side in sides])

    def conclude(self, quality: Quality) -> None:
        if not self._spans:
            return
        quality.samples, may_abstain = len(self._spans), any(each.answers == () for each in self._spans)
        answers = {
            question: [answer_of(own, question.context, may_abstain) for own in zip(*spans, strict=True)]
            for question, spans in self._spans.items()
        }
        if pairs := [each for each in answers.values() if len(each) == 2]:
            self.paired.add(SAME_ANSWER, torch.tensor([ours == theirs for ours, theirs in pairs]))
            quality.agreement[SAME_ANSWER.name] = self.paired.value(SAME_ANSWER.name)
        judged = [[_squad(x, q.answers) for x in own] for q, own in answers.items() if q.answers is not None]
        by_metric = torch.tensor(judged, dtype=torch.float64).permute(2, 1, 0) if judged else ()
        for metric, found in zip((F1, EXACT_MATCH), by_metric, strict=False):
            self.conclude_score(quality, metric, found)

    def budget_metrics(self, quality: Quality) -> tuple[Metric | None, list[Metric]]:
        labelled = any(question.answers is not None for question, _ in self.side_data or ())
        return F1 if labelled else None, super().budget_metrics(quality)[1]


class QuestionAnswering(Task):
    kind = "question-answering"
    needs = "torchmetrics", "text"
    metrics = (F1, EXACT_MATCH, SAME_ANSWER, *DIFFERENCES)
    tally_class = AnswerTally
    usage = (
        "# With the question as the text and the context as its pair, that scores each token as the answer's",
        "# first. The second output scores each as its last.",
    )

    @property
    def library(self) -> Library | None:
        example = "question='Your question?', context='A text that answers it.'"
        return Library("QuestionAnswering", "question-answering", example)

    @classmethod
    def recognises(cls, found: ModelInputs, classes: Sequence[str]) -> bool:
        reads = is_model_with("ForQuestionAnswering", Tokenizer, found, classes)
        return reads and "decoder_input_ids" not in found.arguments

    def read_texts(self, path: Source, options: ReadOptions) -> Dataset:
        """A sample is a window."""
        if (samples := read_questions(path, options)) is None:
            return super().read_texts(path, options)
        length = self.tokenizer.length(options.seq_len or _WINDOW)

        @lru_cache(maxsize=64)
        def encodings(question: Question) -> list[Any]:
            return windows_of(self.tokenizer, question.text, question.context, length)

        def collate(windows: list[Window]) -> dict[str, Tensor]:
            return self.complete(self.tokenizer.batch_of([encodings(each)[at] for each, at in windows]))

        def characters(window: Window) -> int:
            return len(window.question.text) + len(window.question.context)

        windows = [Window(each, at) for each in samples.inputs for at in range(len(encodings(each)))]
        self.raw = "pairs"
        return replace(
            reading.dataset_of_texts(self, path, windows, collate, characters, options),
            notes=samples.notes + reading.sampling_note(len(samples.inputs), samples.total, options),
            places=[samples.places[question.number] for question, _ in windows],
            aside=lambda window: (window.question, context_of(encodings(window.question)[window.number])),
            labelled_aside=any(question.answers for question in samples.inputs),
            group=lambda window: window.question.number,
        )

    def predict(self, model: Served, given: str) -> Iterator[Prediction]:
        question, _, context = checked(given, "The text").partition("\t")
        if not (question.strip() and context.strip()):
            raise DataError("This model takes a question and its context, with a tab between them.")
        length, spans = self.tokenizer.length(min(model.longest or _WINDOW, _WINDOW)), []
        for encoding in windows_of(self.tokenizer, question, context, length):
            starts, ends, *_ = self.answer(model, self.complete(self.tokenizer.batch_of([encoding]))).values()
            spans.append(best_span(starts[0].float(), ends[0].float(), context_of(encoding)))
        best, answer = max(spans), answer_of(spans, context, may_abstain=False)
        start = context.index(answer, best.start)
        fields = {
            "answer": answer,
            "start": start,
            "end": start + len(answer),
            "probability": best.probability,
        }
        yield fields, [f"{best.probability:6.1%}  {answer}"]
