"""The time that a language model takes for a generated token: by tables, and measured."""

import math
from collections.abc import Collection

from halka.backends.runner import ProgramRunner, Runner
from halka.backends.timing import Product
from halka.decoders import Decoder
from halka.files import remove
from halka.measure.machine import timings_here
from halka.measure.programs import time_programs
from halka.measure.results import Latency
from halka.memory import total_bytes
from halka.quantization.decoder.allocate import FLOAT
from halka.quantization.decoder.assemble import blank
from halka.quantization.decoder.footprint import Footprint, Types
from halka.session import Session

_MOST_WEIGHTS = 2**26  # that a type is timed on: more than most caches hold
_ROUNDS = 5


class BlockSpeed:
    """Making one times `kinds`, unless this machine's times are known."""

    def __init__(self, session: Session, decoder: Decoder, kinds: Collection[str]) -> None:
        self._session, self._decoder = session, decoder
        timings, width = timings_here(session.backend, session.threads), -(-decoder.width // 256) * 256
        rows = max(13 * width, min(decoder.parameters, _MOST_WEIGHTS) // width)
        products = {
            x: Product("dynamic", width, rows, (1,), weights=x.replace(FLOAT, "f16")) for x in (*kinds, FLOAT)
        }
        timings.expect(products.values())
        self._for_a_weight = {kind: timings.ms(product) / product.work for kind, product in products.items()}
        timings.save()
        original = Decoder(session.task.model)
        self.float_ms = sum(self._used(original, Footprint.of_module(original), x) for x in original.matrices)
        self.float_ms *= self._for_a_weight[FLOAT]

    def ms(self, footprint: Footprint, matrix: str, kind: str) -> float:
        return self._for_a_weight[kind] * self._used(self._decoder, footprint, matrix)

    def latencies(self, runner: Runner, ms: float) -> tuple[Latency, Latency]:
        """The original's, and that of a file which takes `ms` by the tables.

        An original that would not fit in memory is not run: its latency is predicted from the file's.
        """
        original = self._session.open_original()
        assert isinstance(original, ProgramRunner) and isinstance(runner, ProgramRunner)
        fits = original.bytes < total_bytes() / 2
        *others, own = (x.latency for x in time_programs([original] * fits + [runner], 1, _ROUNDS))
        assert own is not None
        predicted = own.median_ms * self.float_ms / ms
        guess = Latency(median_ms=predicted, low_ms=predicted, high_ms=predicted, predicted=True)
        return next(filter(None, others), guess), own

    def speedup(self, types: Types, ms: float) -> float:
        """Measured on a file of zeros in these types, which runs as long as any."""
        model = blank(self._decoder, {name: kind for name, kind in types.items() if kind != FLOAT})
        runner = self._session.reference(model, "blank")()
        before, after = self.latencies(runner, ms)
        remove(runner.path)
        return before.median_ms / after.median_ms

    @staticmethod
    def _used(decoder: Decoder, footprint: Footprint, matrix: str) -> float:
        """The weights that one token is multiplied by: none of a mere table, and those of its own experts."""
        experts = len(decoder.layers[matrix])
        share = min(experts, getattr(decoder.config, "num_experts_per_tok", None) or experts) / experts
        return (
            0 if matrix == decoder.embedding != decoder.head else share * math.prod(footprint.shapes[matrix])
        )
