"""A compressed-tensors folder in transformers."""

import io
from collections.abc import Sequence
from contextlib import redirect_stderr
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from halka.backends.compressed_tensors.write import EXTRA
from halka.backends.memory import Memory
from halka.backends.runner import Logits, ProgramRunner, Speed
from halka.calibration import Batch
from halka.errors import ExportError, HalkaError, brief, require
from halka.models.hub import quiet, read_json
from halka.progress import track
from halka.tasks.causal_lm import WindowScores
from halka.tasks.processors import load_tokenizer

UNTIMED = "transformers expands these weights, so its speed says nothing of vLLM's. Use `vllm bench`."


class TransformersRunner(ProgramRunner):
    """It loads the folder as a user does, and so computes in the 16-bit type that its config.json names."""

    @cached_property
    def opened(self) -> Any:
        require("compressed_tensors", EXTRA)
        auto = require("transformers", EXTRA).AutoModelForCausalLM
        try:
            with quiet(), redirect_stderr(io.StringIO()), torch.no_grad():  # where the library draws its bars
                model, report = auto.from_pretrained(self.path.parent, output_loading_info=True)
                model.to(self.device)(
                    torch.zeros(1, 1, dtype=torch.long, device=self.device)
                )  # which expands them
        except Exception as error:
            raise ExportError(f"transformers cannot load {self.path.name}: {brief(error)}") from error
        if wrong := sorted({*report["missing_keys"], *report["unexpected_keys"]}):
            raise ExportError(f"transformers does not load {self.path.name} whole: {wrong[0]} has no match.")
        return model

    @property
    def vocabulary(self) -> int:
        return read_json(self.path.with_name("config.json"))["vocab_size"]

    def logits(self, window: Tensor, start: int = 0) -> Tensor:
        with torch.no_grad():
            return self.opened(window[None].to(self.device), use_cache=False).logits[0, start:].float()

    def score(self, windows: Sequence[Tensor], reference: Logits | None) -> WindowScores:
        start, rows = len(windows[0]) // 2, []
        theirs = None if reference is None else iter(reference(windows, start))
        with torch.no_grad():
            for window in track(windows, "Running the file in transformers"):
                ours, answers = (
                    self.logits(window, start)[:-1].log_softmax(1),
                    window[start + 1 :].to(self.device),
                )
                rows.append([F.nll_loss(ours, answers)])
                if theirs is not None:
                    exact = next(theirs)[:-1].to(ours).log_softmax(1)
                    kl = F.kl_div(ours, exact, reduction="batchmean", log_target=True)
                    rows[-1] += [
                        F.nll_loss(exact, answers),
                        kl,
                        (ours.argmax(1) == exact.argmax(1)).float().mean(),
                    ]
        columns = torch.stack([torch.stack(row) for row in rows]).cpu().double().T
        return WindowScores(len(windows[0]) - 1 - start, *columns)

    def speed(self, prompt_tokens: int) -> Speed:
        raise HalkaError(UNTIMED)

    def memory(self, batch: Batch) -> Memory | None:
        return None

    def complete(self, text: str, tokens: int) -> str:
        tokenizer = load_tokenizer(self.path.parent)
        prompt = tokenizer(text, return_tensors="pt").to(self.device)
        with quiet():
            [whole] = self.opened.generate(
                prompt["input_ids"],
                attention_mask=prompt["attention_mask"],
                max_new_tokens=tokens,
                do_sample=False,
            )
        given = tokenizer.decode(prompt["input_ids"][0], skip_special_tokens=True)
        return tokenizer.decode(whole, skip_special_tokens=True)[len(given) :]


class Unwritten(TransformersRunner):
    """The original, of which only the size is asked: that of its weights in 16 bits."""

    parameters = 0

    @property
    def bytes(self) -> int:
        return 2 * self.parameters
