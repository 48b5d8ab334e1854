"""The last measurements of a compressed file, its report, and the rest of its folder."""

from pathlib import Path
from typing import Any

from torch import nn

from halka import processes
from halka.backends.runner import LibraryRunner
from halka.calibration import Batch
from halka.checkpoint import CHECKPOINT, save_checkpoint
from halka.errors import printable, without_paths
from halka.layers import TrainingSummary, manifest_of
from halka.measure.costs import measure, timing_of
from halka.measure.details import gather_details
from halka.measure.layers import list_layers, summarize_groups
from halka.measure.library_usage import library_lines
from halka.measure.machine import this_machine
from halka.measure.results import Floor, Totals
from halka.models.hub import write_json
from halka.pipeline.block_mix import measure_block_mix
from halka.pipeline.output import CHECKSUMS, PAGE, RECIPE, write_checksums
from halka.pipeline.plan import Plan
from halka.report import Report
from halka.report.html import write_html
from halka.report.report import REPORT
from halka.session import HELD_OUT, Session, Solution
from halka.spec import Recipe
from halka.tasks import describe


def finish(session: Session, plan: Plan, solution: Solution, folder: Path) -> Report:
    """`folder` holds the solution's exported files."""
    task, manifest, candidate = session.task, manifest_of(solution.model), solution.candidate
    notes = [*session.data.notes, *manifest.notes, *candidate.notes, *candidate.facts]
    notes += [HELD_OUT] * session.held_out
    if session.backend.program:
        measured = measure_block_mix(session, plan.budget, solution, folder, notes)
    else:
        measured = _measure(session, solution, folder, notes)
    if (search := solution.search) and search.budget.max_memory:  # as the verdict has it
        measured["compressed"].working_memory_bytes = search.rungs[search.chosen].working_memory_bytes
    _write_sources(session, solution.model, folder)
    report = Report(
        model=task.name,
        task=task.kind,
        target=session.target.name,
        recipe=manifest.recipe or {},
        compress_seconds=solution.seconds,
        calibration_samples=manifest.samples,
        quality=candidate.outcome.quality if candidate.outcome else None,
        held_out=session.held_out,
        floor=_floor(solution),
        frozen=manifest.frozen,
        training=[TrainingSummary(**each) for each in manifest.training],
        left_in_float=manifest.left_in_float,
        search=search,
        notes=list(dict.fromkeys(notes)),
        files=[],
        machine=this_machine(session.backend),
        **measured,
    )
    return _write_report(report, folder)


def _measure(session: Session, solution: Solution, folder: Path, notes: list[str]) -> dict[str, Any]:
    """The report's fields on costs and on layers. It adds to `notes`."""
    task, small, backend, outcome = session.task, solution.model, session.backend, solution.candidate.outcome
    before, after = session.open_original(), session.open(folder)
    assert isinstance(before, LibraryRunner) and isinstance(after, LibraryRunner)
    timed = session.batch_for(after, session.batch_size)
    untimed = backend.eager or session.forecast or task.ports or after.multiplications is not None
    modules = [] if untimed else [(task.model, timed)]
    with processes.in_turn():
        (original, compressed), pytorch = measure([(before, timed), (after, timed)], modules, session.threads)
    timing = timing_of(timed, session.threads, backend)
    if session.forecast:
        timing.predicted_for = session.forecast.profile.device
        for found, model in ((original, task.model), (compressed, small)):
            assert found.latency is not None
            found.latency_here, found.latency = found.latency, session.latency(found.latency, model)
    if (search := solution.search) and search.budget.speedup:  # the verdict and the table must agree
        chosen = search.rungs[search.chosen]
        original.latency, compressed.latency = chosen.original_latency, chosen.latency
    notes += filter(None, [backend.handicap, *after.notes])
    changed = outcome.changed if outcome else []
    data = session.data
    details = gather_details(task, small, after, data.calibration, timed, changed, before, data.cut_to)
    details.library_usage = library_lines(task, small, backend, after)
    return {
        "original": original,
        "compressed": compressed,
        "pytorch_latency": pytorch[0] if pytorch else None,
        "timing": timing,
        "export_error": solution.candidate.export_error,
        "operators": solution.candidate.operators,
        "layers": list_layers(small, timed),
        "details": details,
        **_before_pruning(session, small, after, timed, notes),
    }


def _before_pruning(
    session: Session, small: nn.Module, file: LibraryRunner, timed: Batch, notes: list[str]
) -> dict[str, Any]:
    original, manifest = session.task.model, manifest_of(small)
    earlier = manifest_of(original)  # its own steps and edits are in its shapes already
    steps = Recipe.load(manifest.recipe or {}).steps[len(earlier.recipe["steps"]) if earlier.recipe else 0 :]
    if not (pruning := [step.cut for step in steps if step.cut]):
        return {}
    traced = session.batch_for(file, session.task.fixed_rows or 2)
    groups, why_not = summarize_groups(original, traced, manifest.edits[len(earlier.edits) :])
    notes += why_not + session.target.notices(pruning)
    return {"original_totals": Totals.of(list_layers(original, timed)), "groups": groups}


def _floor(solution: Solution) -> Floor | None:
    if solution.candidate.outcome is None or (solution.search and solution.search.budget.limits_quality):
        return None
    misses, earlier = (
        [miss.text for miss in x] for x in (solution.candidate.floor_misses, solution.default_misses)
    )
    return Floor(misses=misses, default_misses=earlier, given_up=solution.given_up)


def _write_sources(session: Session, model: nn.Module, folder: Path) -> None:
    """The preprocessing, the checkpoint and the recipe."""
    (task := session.task).save_assets(folder, model)
    if task.config and (settings := session.backend.settings_for(folder, model)):
        write_json(folder / "config.json", task.config | settings)
    if not (folder / CHECKPOINT).exists():  # a search has written it, or it is the exported file
        save_checkpoint(model, folder / CHECKPOINT, describe(model))
    (folder / RECIPE).write_text(Recipe.load(manifest_of(model).recipe or {}).to_yaml(), encoding="utf-8")


def _write_report(report: Report, folder: Path) -> Report:
    """The report lists the folder's files, so it comes last but for the checksums."""
    for notes in (report.notes, report.details.notes if report.details else []):
        notes[:] = (printable(without_paths(note)) for note in notes)  # they quote other libraries' errors
    for reasons in (report.frozen, report.left_in_float):
        reasons |= {name: without_paths(why) for name, why in reasons.items()}
    for group in report.groups or ():
        group.frozen = group.frozen and without_paths(group.frozen)
    report.files = sorted({REPORT, PAGE, CHECKSUMS, *(entry.name for entry in folder.iterdir())})
    write_html(report, folder / PAGE)
    report.save(folder / REPORT)
    write_checksums(folder, report.target, missed_budget=bool(report.search and not report.search.met))
    return report
