"""What a report says of a language model in block types, whose runtime is a program."""

import math
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from halka.backends.backend import BlockBackend
from halka.backends.runner import ProgramRunner, Runner
from halka.decoders import Decoder
from halka.layers import BlockStore, Manifest, manifest_of, stores_of, summarize
from halka.measure.costs import timing_of
from halka.measure.details import Details
from halka.measure.programs import PROMPT_TOKENS, time_programs
from halka.measure.results import GgufSummary, Measurement, Totals
from halka.quantization.decoder.assemble import blank
from halka.quantization.decoder.choose import Errors, Types, by_recipe
from halka.session import Session, Solution
from halka.spec import Budget, Settings

_LARGEST_TIMED = 10**9  # bytes of an original. Running a larger one would take more memory than all the rest
_FASTEST = "q4_0"  # the usual recipe that a mix of types competes with


def measure_block_mix(
    session: Session, budget: Budget | None, solution: Solution, folder: Path, notes: list[str]
) -> dict[str, Any]:
    """The report's fields on costs and on layers. It adds to `notes`."""
    backend, model, kl = session.backend, solution.model, solution.candidate.export_error
    assert isinstance(backend, BlockBackend)
    original, small, diagnosis = Decoder(session.task.model), Decoder(model), manifest_of(model).diagnosis
    errors = {name: diagnosis[path]["kl"] for name, path in small.paths.items() if path in diagnosis}
    stores = {name: stores_of(small.layer(name)).get("weight") for name in small.matrices}
    types = {name: store.kind.name for name, store in stores.items() if isinstance(store, BlockStore)}
    runners = {"original": session.open_original(), "compressed": session.open(folder)}
    plain = by_recipe(
        small, dict.fromkeys(errors or types, Settings(weights=_FASTEST)), True, errors, Manifest()
    )
    if budget and not backend.missing:
        runners["plain"] = session.reference(blank(small, plain), "plain")()
    measured = _measure(session, runners, notes)
    sizes: Counter[str] = Counter()
    for name in small.matrices:
        sizes[types.get(name, "f16")] += backend.layer_bytes(small, name, types.get(name))
    pruned = small.shapes != original.shapes
    return {
        "original": measured["original"],
        "compressed": measured["compressed"],
        "timing": timing_of(session.timed, session.threads, backend),
        "layers": summarize(model),
        "original_totals": Totals(parameters=original.parameters, flops=None, sparsity=0) if pruned else None,
        "details": Details(usage=backend.usage),
        "gguf": GgufSummary(
            verified=not math.isnan(kl),
            runtime_kl=None if math.isnan(kl) else kl,
            bits_per_weight=8 * solution.candidate.bytes / small.parameters,
            types=dict(sizes.most_common()),
            max_size=budget.max_size if budget else None,
            estimated_kl=_estimate(errors, types),
            plain=measured.get("plain"),
            plain_estimated_kl=_estimate(errors, plain) if "plain" in measured else None,
        ),
    }


def _measure(session: Session, runners: Mapping[str, Runner], notes: list[str]) -> dict[str, Measurement]:
    measured = {key: Measurement(bytes=runner.bytes) for key, runner in runners.items()}
    if session.backend.missing:
        return measured
    timed = {key: runner for key, runner in runners.items() if isinstance(runner, ProgramRunner)}
    if measured["original"].bytes > _LARGEST_TIMED:
        del timed["original"]
        notes.append("The original is large, and was not run. To time it: halka bench ORIGINAL THIS_FOLDER")
    return measured | dict(zip(timed, time_programs(list(timed.values()), PROMPT_TOKENS), strict=True))


def _estimate(errors: Errors, types: Types) -> float | None:
    return sum(errors[name][kind] for name, kind in types.items()) if errors else None
