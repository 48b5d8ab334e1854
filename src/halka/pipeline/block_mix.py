"""What a report says of a language model that was solved a block at a time."""

import math
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from halka.backends.backend import BlockBackend
from halka.backends.runner import ProgramRunner, Runner
from halka.decoders import Decoder
from halka.layers import BlockStore, manifest_of, stores_of, summarize
from halka.measure.costs import timing_of
from halka.measure.details import Details
from halka.measure.programs import PROMPT_TOKENS, time_programs
from halka.measure.results import GgufSummary, Latency, Measurement, Totals
from halka.quantization.decoder.assemble import blank
from halka.session import Session, Solution
from halka.spec import Budget

_LARGEST_TIMED = 10**9  # bytes of an original. Running a larger one would take more memory than all the rest


def measure_block_mix(
    session: Session, budget: Budget | None, solution: Solution, folder: Path, notes: list[str]
) -> dict[str, Any]:
    """The report's fields on costs and on layers. It adds to `notes`."""
    backend, model = session.backend, solution.model
    original, small = Decoder(session.task.model), Decoder(model)
    runners = {"original": session.open_original(), "compressed": session.open(folder)}
    diagnosis = manifest_of(model).diagnosis
    if (
        diagnosis
        and not backend.missing
        and (budget or "mix" in (manifest_of(model).recipe or {})["steps"][-1]["quantize"])
    ):
        plain = {name: each["plain_type"] for name, each in diagnosis.items()}
        runners["plain"] = session.reference(blank(small, plain), "plain")()
    measured = _measure(session, runners, notes)
    if (search := solution.search) and search.budget.speedup:  # the verdict and the table must agree
        chosen = search.rungs[search.chosen]
        _retime(measured, chosen.original_latency, chosen.latency)
    pruned = small.shapes != original.shapes
    return {
        "original": measured["original"],
        "compressed": measured["compressed"],
        "timing": timing_of(session.timed, session.threads, backend),
        "layers": summarize(model),
        "original_totals": Totals(parameters=original.parameters, flops=None, sparsity=0) if pruned else None,
        "details": Details(usage=backend.usage),
    } | _of_the_file(session, budget, solution, small, measured.get("plain"))


def _of_the_file(
    session: Session, budget: Budget | None, solution: Solution, small: Decoder, plain: Measurement | None
) -> dict[str, Any]:
    kl, diagnosis = solution.candidate.export_error, manifest_of(solution.model).diagnosis.values()
    if not isinstance(session.backend, BlockBackend):
        return {"export_error": kl}
    footprint, sizes = session.backend.footprint(small), Counter[str]()
    for name, [layer, *_] in small.layers.items():
        store = stores_of(small.layer(layer)).get("weight")
        kind = store.kind.name if isinstance(store, BlockStore) else None
        sizes[kind or "f16"] += footprint.bytes_of(name, kind)
    summary = GgufSummary(
        verified=not math.isnan(kl),
        runtime_kl=None if math.isnan(kl) else kl,
        bits_per_weight=8 * solution.candidate.bytes / small.parameters,
        types=dict(sizes.most_common()),
        max_size=budget.max_size if budget else None,
        estimated_kl=sum(each["kl"] for each in diagnosis) if diagnosis else None,
        plain=plain,
        plain_estimated_kl=sum(each["plain_kl"] for each in diagnosis) if plain else None,
    )
    return {"gguf": summary}


def _retime(measured: Mapping[str, Measurement], original: Latency | None, own: Latency | None) -> None:
    """Give these two their latencies. Another file keeps its ratio to the compressed one."""
    assert own is not None and original is not None
    factor = own.median_ms / measured["compressed"].ms
    for key, each in measured.items():
        ms = each.ms * factor
        each.latency = {"original": original, "compressed": own}.get(
            key, Latency(median_ms=ms, low_ms=ms, high_ms=ms)
        )
        if each.tokens_per_second:
            each.tokens_per_second.generation = 1000 / each.ms


def _measure(session: Session, runners: Mapping[str, Runner], notes: list[str]) -> dict[str, Measurement]:
    measured = {key: Measurement(bytes=runner.bytes) for key, runner in runners.items()}
    if session.backend.missing or not isinstance(session.backend, BlockBackend):
        return measured
    timed = {key: runner for key, runner in runners.items() if isinstance(runner, ProgramRunner)}
    if measured["original"].bytes > _LARGEST_TIMED:
        del timed["original"]
        notes.append("The original is large, and was not run. To time it: halka bench ORIGINAL THIS_FOLDER")
    return measured | dict(zip(timed, time_programs(list(timed.values()), PROMPT_TOKENS), strict=True))
