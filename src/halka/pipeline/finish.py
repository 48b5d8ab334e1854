"""The last measurements of a compressed file, and the rest of its folder."""

from pathlib import Path

from halka import processes
from halka.layers import TrainingSummary, manifest_of
from halka.measure.costs import measure, timing_of
from halka.measure.details import gather_details
from halka.measure.layers import list_layers, summarize_groups
from halka.measure.machine import this_machine
from halka.measure.results import Floor, Totals
from halka.pipeline.folder import write_report, write_sources
from halka.report import Report
from halka.session import HELD_OUT, Candidate, Session
from halka.spec import Recipe


def finish(session: Session, candidate: Candidate, folder: Path) -> Report:
    """`folder` holds the candidate's exported file."""
    task, small, threads, search = session.task, candidate.model, session.threads, candidate.search
    runtime, manifest = session.runtime, manifest_of(small)
    before, after = session.open(session.original_file), session.open(folder / runtime.file_name)
    timed, traced = (session.batch_for(after, size) for size in (session.batch_size, 2))
    modules = [] if runtime.eager or session.forecast else [(task.model, timed)]
    with processes.in_turn():
        (original, compressed), pytorch = measure([(before, timed), (after, timed)], modules, threads)
    timing = timing_of(timed, threads, runtime)
    if session.forecast:
        timing.predicted_for = session.forecast.profile.device
        for found, model in ((original, task.model), (compressed, small)):
            assert found.latency is not None
            found.latency_here, found.latency = found.latency, session.latency(found.latency, model)
    if search:  # the verdict and the table must rest on one measurement
        chosen = search.rungs[search.chosen]
        if search.budget.speedup:
            original.latency, compressed.latency = chosen.original_latency, chosen.latency
        if search.budget.max_memory:
            compressed.working_memory_bytes = chosen.working_memory_bytes

    recipe = Recipe.load(manifest.recipe or {})
    write_sources(task, small, folder)
    notes = [*session.data.notes, *manifest.notes, *candidate.notes, *[HELD_OUT] * session.held_out]
    notes += filter(None, [runtime.handicap, *after.notes])
    original_totals = groups = None
    earlier = manifest_of(task.model)  # its own steps and edits are in its shapes already
    steps = recipe.steps[len(earlier.recipe["steps"]) if earlier.recipe else 0 :]
    if pruning := [step.cut for step in steps if step.cut]:
        original_totals = Totals.of(list_layers(task.model, timed))
        groups, why_not = summarize_groups(task.model, traced, manifest.edits[len(earlier.edits) :])
        notes += why_not + runtime.target.notices(pruning)
    report = Report(
        model=task.name,
        task=task.kind,
        target=runtime.target.name,
        recipe=manifest.recipe or {},
        compress_seconds=candidate.seconds,
        calibration_samples=manifest.samples,
        original=original,
        compressed=compressed,
        pytorch_latency=pytorch[0] if pytorch else None,
        timing=timing,
        quality=candidate.quality,
        held_out=session.held_out,
        floor=_floor(candidate),
        export_error=candidate.export_error,
        operators=candidate.operators,
        layers=list_layers(small, timed),
        original_totals=original_totals,
        groups=groups,
        frozen=manifest.frozen,
        training=[TrainingSummary(**each) for each in manifest.training],
        left_in_float=manifest.left_in_float,
        search=search,
        details=gather_details(
            task,
            small,
            after,
            session.data.calibration,
            timed,
            candidate.changed,
            before,
            session.data.cut_to,
        ),
        notes=list(dict.fromkeys(notes)),
        files=[],
        machine=this_machine(),
    )
    return write_report(report, folder)


def _floor(candidate: Candidate) -> Floor | None:
    if candidate.quality is None or (candidate.search and candidate.search.budget.limits_quality):
        return None
    misses, earlier = ([miss.text for miss in each] for each in (candidate.misses, candidate.int8_misses))
    return Floor(misses=misses, default_misses=earlier, given_up=candidate.given_up)
