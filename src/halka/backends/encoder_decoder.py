"""An encoder's file and its decoder's, which stand for one model."""

from collections.abc import Callable, Collection
from pathlib import Path

import torch

from halka.backends.memory import Memory
from halka.backends.runner import InputShapes, LayerRun, LibraryRunner
from halka.backends.usage import Preparation
from halka.calibration import Batch
from halka.calibration.calling import Outputs
from halka.graph.kv_cache import DECODER_TOKENS, STATES, TOKENS, Step, context_of, one_by_one, source_in


class EncoderDecoderRunner(LibraryRunner):
    """Time is that of a generation: the encoder, and a step for each of the batch's `DECODER_TOKENS`."""

    def __init__(self, encoder: LibraryRunner, decoder: LibraryRunner) -> None:
        super().__init__(encoder.path, encoder.threads)
        self._encoder, self._decoder = encoder, decoder

    @property
    def files(self) -> list[Path]:
        return [*self._encoder.files, *self._decoder.files]

    @property
    def dtypes(self) -> dict[str, torch.dtype]:
        return self._encoder.dtypes | {DECODER_TOKENS: torch.int64}

    @property
    def caches(self) -> bool:
        return True

    def close(self) -> None:
        self._encoder.close()
        self._decoder.close()

    def shapes(self, example: Batch) -> InputShapes:
        return self._encoder.shapes(example) | {DECODER_TOKENS: ["batch", "decoder_sequence"]}

    def __call__(self, batch: Batch) -> Outputs:
        given = self._for_decoder(batch)
        return self._decoder(given) | {"encoder_last_hidden_state": given.inputs[STATES]}

    def steps(self, batch: Batch) -> Step:
        step = self._decoder.steps(self._for_decoder(batch))
        assert step is not None
        return step

    def timed(self, batch: Batch) -> Callable[[], object]:
        return lambda: one_by_one(self.steps(batch), batch.inputs[DECODER_TOKENS].cpu())

    def memory(self, batch: Batch) -> Memory | None:
        """The files are open together, in one process."""
        given = self._for_decoder(batch)
        self.close()
        encoder, decoder = self._encoder.memory(Batch(source_in(batch.inputs))), self._decoder.memory(given)
        if encoder is None or decoder is None:
            return None
        return Memory(
            encoder.process and encoder.process + decoder.working, encoder.working + decoder.working
        )

    def profile(self, batch: Batch, layers: Collection[str]) -> dict[str, LayerRun]:
        found = self._decoder.profile(self._for_decoder(batch), layers)
        for name, run in self._encoder.profile(Batch(source_in(batch.inputs)), layers).items():
            other = found.get(name, LayerRun(0, 0))
            found[name] = LayerRun(run.ms + other.ms, run.outputs + other.outputs)
        return found

    def usage(self, batch: Batch, prepared: Preparation | None, ending: list[str]) -> None:
        return None

    def _for_decoder(self, batch: Batch) -> Batch:
        source = source_in(batch.inputs)
        context = context_of(source, self._encoder(Batch(source)))
        return Batch({TOKENS: batch.inputs.get(DECODER_TOKENS), **context})
