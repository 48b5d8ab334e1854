"""The last measurements of a compressed file, and the rest of its folder."""

from pathlib import Path

from halka import processes
from halka.layers import TrainingSummary, ledger_of
from halka.report.details import gather_details
from halka.report.folder import write_report, write_sources
from halka.report.machine import this_machine
from halka.report.measure import measure, timing_of
from halka.report.schema import Floor, Report, Totals
from halka.report.setting import HELD_OUT, Candidate, Setting
from halka.report.survey import summarize_groups, survey_layers
from halka.spec import Recipe


def finish(setting: Setting, candidate: Candidate, folder: Path) -> Report:
    """`folder` holds the candidate's exported file."""
    task, small, threads, search = setting.task, candidate.model, setting.threads, candidate.search
    runtime, ledger = setting.runtime, ledger_of(small)
    before, after = setting.open(setting.original_file), setting.open(folder / runtime.file_name)
    timed, traced = (setting.batch_for(after, size) for size in (setting.batch_size, 2))
    modules = [] if runtime.eager or setting.forecast else [(task.model, timed)]
    with processes.in_turn():
        (original, compressed), pytorch = measure([(before, timed), (after, timed)], modules, threads)
    timing = timing_of(timed, threads, runtime)
    if setting.forecast:
        timing.predicted_for = setting.forecast.profile.device
        for found, model in ((original, task.model), (compressed, small)):
            assert found.latency is not None
            found.latency_here, found.latency = found.latency, setting.latency(found.latency, model)
    if search:  # the verdict and the table must rest on one measurement
        rung = search.rungs[search.chosen]
        if search.budget.speedup:
            original.latency, compressed.latency = rung.original_latency, rung.latency
        if search.budget.max_memory:
            compressed.working_memory_bytes = rung.working_memory_bytes

    recipe = Recipe.load(ledger.recipe or {})
    write_sources(task, small, folder)
    notes = [*setting.data.notes, *ledger.notes, *candidate.notes, *[HELD_OUT] * setting.held_out]
    notes += filter(None, [runtime.handicap, *after.notes])
    original_totals = groups = None
    earlier = ledger_of(task.model)  # its own steps and edits are in its shapes already
    steps = recipe.steps[len(earlier.recipe["steps"]) if earlier.recipe else 0 :]
    if pruning := [step.cut for step in steps if step.cut]:
        original_totals = Totals.of(survey_layers(task.model, timed))
        groups, why_not = summarize_groups(task.model, traced, ledger.edits[len(earlier.edits) :])
        notes += why_not + runtime.target.notices(pruning)
    report = Report(
        model=task.name,
        task=task.kind,
        target=runtime.target.name,
        recipe=ledger.recipe or {},
        compress_seconds=candidate.seconds,
        calibration_samples=ledger.samples,
        original=original,
        compressed=compressed,
        pytorch_latency=pytorch[0] if pytorch else None,
        timing=timing,
        quality=candidate.quality,
        held_out=setting.held_out,
        floor=_floor(candidate),
        export_error=candidate.export_error,
        operators=candidate.operators,
        layers=survey_layers(small, timed),
        original_totals=original_totals,
        groups=groups,
        frozen=ledger.frozen,
        training=[TrainingSummary(**each) for each in ledger.training],
        left_in_float=ledger.left_in_float,
        search=search,
        details=gather_details(
            task,
            small,
            after,
            setting.data.calibration,
            timed,
            candidate.changed,
            before,
            setting.data.cut_to,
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
