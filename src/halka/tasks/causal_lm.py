"""Language models that predict the next token. A sample is a window of running text."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from halka.calibration import Batch
from halka.data.options import ReadOptions
from halka.data.samples import spread
from halka.data.tables import Source
from halka.data.texts import read_corpus
from halka.errors import DataError
from halka.graph.kv_cache import MASK, POSITIONS, Step
from halka.tasks import reading
from halka.tasks.chats import rendered
from halka.tasks.dataset import Dataset
from halka.tasks.display import Change, Prediction, changed_answer
from halka.tasks.greedy import ENDED, greedy_search
from halka.tasks.inputs import ModelInputs
from halka.tasks.metrics import KL, Limit, Metric, Quality, counted, linear_error, mean_percent, square_error
from halka.tasks.processors import TOKENS, Tokenizer
from halka.tasks.tally import Sides, Tally, label_of
from halka.tasks.task import Library, SampleCounts, Served, Task

WINDOW = 512
NEW_TOKENS = 32
_CORPUS_CHARACTERS = 4_000_000, 64_000_000  # always read up to the first, never more than the second
_CHUNK = 1 << 22  # log-probabilities over a large vocabulary are taken this many values at a time
_CONTEXT_TOKENS = 40  # shown before one that changed
_LARGEST_LOSS = 700  # whose exponential is a float

PERPLEXITY = Metric(
    "perplexity",
    "Perplexity",
    "{:,.2f}",
    "%",
    rises=True,
    figure=lambda rows: 100 * math.expm1(min(mean_percent(rows) / 100, _LARGEST_LOSS)),
    floor=Limit(3, "perplexity rises by {:.1f}%, where the floor allows {:g}%", 1),
    error_for=linear_error(0.003),
)
TOP_TOKEN = Metric(
    "top_token", "Same top token", figure=mean_percent, answers=counted, error_for=square_error(0.03)
)


class WindowScores(NamedTuple):
    """Means over the `tokens` predictions of each window, from a runtime that scores by itself.

    Each is [windows]. The last three are None without a reference.
    """

    tokens: int
    loss: Tensor
    reference_loss: Tensor | None = None
    kl: Tensor | None = None  # in nats
    same_top: Tensor | None = None


class TokenTally(Tally):
    def count(self, batch: Batch, sides: Sides) -> None:
        """The logits are [batch, tokens, vocabulary], and position t predicts token t + 1."""
        logits, label = [side[0] for side in sides], label_of(batch)
        ids, shape = batch.inputs.get(TOKENS) if label is None else label, logits[0].shape[:2]
        real, targets = _real(batch, shape), torch.full(shape, -100)
        if ids is not None and ids.shape == shape:
            targets[:, :-1] = ids.cpu().masked_fill(~real, -100)[:, 1:]
        rise, predicted, kept = torch.zeros(3, shape[0], dtype=torch.float64)  # by sample
        for rows in real.flatten().nonzero()[:, 0].split(max(1, _CHUNK // logits[0].shape[-1])):
            chunks = [side.flatten(0, 1)[rows] for side in logits]
            wanted = targets.flatten()[rows]
            losses = [F.cross_entropy(chunk, wanted, reduction="none") for chunk in chunks]
            for side, loss in enumerate(losses):
                self.add_mean(PERPLEXITY.name, loss[wanted >= 0], side)
            if len(chunks) == 2:
                self.add_mean(TOP_TOKEN.name, same := chunks[0].argmax(-1) == chunks[1].argmax(-1))
                self.add_divergence(*chunks)
                for total, part in ((rise, losses[0] - losses[1]), (predicted, wanted >= 0), (kept, same)):
                    total.index_add_(0, rows // shape[1], part.double())
        self.paired.add(PERPLEXITY, rise, predicted)
        self.paired.add(TOP_TOKEN, kept, real.sum(1))

    def add_scores(self, found: WindowScores) -> None:
        self.samples += len(found.loss)
        self.add_mean(PERPLEXITY.name, found.loss)
        if found.reference_loss is None or found.kl is None or found.same_top is None:
            return
        self.add_mean(PERPLEXITY.name, found.reference_loss, side=1)
        self.add_mean(TOP_TOKEN.name, found.same_top)
        self.add_mean(KL.name, found.kl)
        tokens = torch.full_like(found.loss, found.tokens)
        self.paired.add(PERPLEXITY, tokens * (found.loss - found.reference_loss), tokens)
        self.paired.add(TOP_TOKEN, tokens * found.same_top, tokens)

    def conclude(self, quality: Quality) -> None:
        for side, scores in enumerate((quality.scores, quality.reference_scores)):
            if (loss := self.mean(PERPLEXITY.name, side)) is not None:
                scores[PERPLEXITY.name] = math.exp(min(loss, _LARGEST_LOSS))
        if (same := self.mean(TOP_TOKEN.name)) is not None:
            quality.agreement[TOP_TOKEN.name] = 100 * same


class CausalLM(Task):
    kind = "causal-lm"
    metrics = (PERPLEXITY, TOP_TOKEN, KL)
    tally_class = TokenTally
    usage = ("next_token = output[:, -1].argmax(-1)",)

    @property
    def library(self) -> Library | None:
        return Library("CausalLM", "text-generation", "'Your text here.', max_new_tokens=32")

    @classmethod
    def recognises(cls, found: ModelInputs, classes: Sequence[str]) -> bool:
        causal = any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in classes)
        model: Any = found.model
        return causal and isinstance(found.processor, Tokenizer) and bool(found.ports or model.can_generate())

    @property
    def default_samples(self) -> SampleCounts:
        return SampleCounts(64, 16, 128)

    @property
    def rows_at_once(self) -> int:
        return 1

    def generates_from(self, batch: Batch) -> bool:
        return not self.ports and {TOKENS} <= batch.tensors.keys() <= {TOKENS, MASK, POSITIONS}

    def read_raw(self, path: Source, options: ReadOptions) -> Dataset:
        size = self.tokenizer.length(options.seq_len or WINDOW)
        least, most = _CORPUS_CHARACTERS
        words = self.tokenizer.tokenizer
        template = partial(rendered, words) if words.chat_template else None
        corpus = read_corpus(path, options, min(max(least, 8 * size * options.limit), most), template)
        windows = self.tokenizer.windows(corpus.inputs, size) if any(map(str.strip, corpus.inputs)) else []
        total = len(windows) * corpus.total // max(len(corpus.inputs), 1)  # a guess if some was not read
        indices = spread(len(windows), options.limit, options.seed)
        chosen = [windows[index] for index in indices]
        whole = len(corpus.inputs) == corpus.total
        places = [f"{path.name}, window {index + 1}" for index in indices] if whole else []
        notes = corpus.notes + reading.sampling_note(len(chosen), total, options)
        if size < (options.seq_len or 0):
            notes.append(f"Windows have {size} tokens, the most that the model takes.")

        def collate(rows: list[np.ndarray]) -> dict[str, Tensor]:
            batch = self.tokenizer.pad([{TOKENS: row} for row in rows])
            labels = batch[TOKENS].masked_fill(batch["attention_mask"] == 0, -100)
            return self.complete(batch) | ({"labels": labels} if options.labelled else {})

        rows = options.batch_size or max(1, WINDOW // size)
        return Dataset(chosen, collate, rows, total, notes, self_labelled=options.labelled, places=places)

    def changes(self, batch: Batch, new: Tensor, old: Tensor, may_quote: bool) -> Iterator[Change]:
        """In each text, the place where the next token changed most. Its answers give its text away."""
        tokens = batch.inputs.get(TOKENS)
        if not (may_quote and isinstance(tokens, Tensor) and tokens.shape == new.shape[:-1]):
            yield from super().changes(batch, new, old, may_quote)
            return
        tokens, real = tokens.cpu(), _real(batch, tokens.shape)
        differs = (new.argmax(-1) != old.argmax(-1)) & real
        for row in differs.any(1).nonzero()[:, 0].tolist():
            places = differs[row].nonzero()[:, 0]
            moved = (new[row, places].softmax(-1) - old[row, places].softmax(-1)).abs().sum(-1)
            at = int(places[moved.argmax()])
            truth = int(tokens[row, at + 1]) if real[row, at + 1 : at + 2].any() else None
            size, describe = changed_answer(new[row, at], old[row, at], truth, self._token)
            context = tokens[row, : at + 1][real[row, : at + 1]]
            text = self.decoded(context[-_CONTEXT_TOKENS:])
            text = f"…{text}" if text and len(context) > _CONTEXT_TOKENS else text
            yield size, row, (describe() | {"text": text}).copy

    def predict(self, model: Served, given: str) -> Iterator[Prediction]:
        """Greedy decoding."""
        prompt = self.fitted(given, model.longest)[TOKENS][0].tolist()
        count = min(NEW_TOKENS, self.tokenizer.length(model.longest) + 1 - len(prompt))
        step = model.steps(Batch({})) or self._uncached(model)
        settings = {"eos_token_id": self.tokenizer.tokenizer.eos_token_id}
        tokens, _ = greedy_search(step, torch.tensor([prompt]), settings, len(prompt) + count)
        new = [token for token in tokens[0, len(prompt) :].tolist() if token != ENDED]
        yield continued(self.decode([*prompt, *new])[len(self.decode(prompt)) :])

    def on_long_text(self, count: int, kept: int) -> None:
        """It would go on from the middle of the text."""
        raise DataError(f"The text has {count:,} tokens, and the model takes at most {kept:,}.")

    def _uncached(self, model: Served) -> Step:
        """Each step runs the whole text again."""
        seen: list[int] = []

        def step(tokens: Tensor) -> Tensor:
            seen.extend(tokens[0].tolist())
            outputs = self.answer(model, self.complete(self.tokenizer.pad([{TOKENS: seen}])))
            return next(iter(outputs.values())).cpu()

        return step

    def _token(self, token: int) -> str:
        text = self.decoded([token])
        return (text.strip() or repr(text)) if text else f"token {token}"


def continued(text: str) -> Prediction:
    return {"continuation": text}, [text.strip()]


def _real(batch: Batch, shape: torch.Size) -> Tensor:
    mask = batch.mask
    return mask.cpu() if mask is not None and mask.shape == shape else torch.ones(shape, dtype=torch.bool)
