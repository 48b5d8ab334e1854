"""What `evaluate`, `bench` and `inspect` find. Each shows itself, and its fields are its command's JSON."""

from pydantic import BaseModel
from rich.console import Group, RenderableType
from rich.text import Text

from halka.layers import LayerSummary
from halka.measure.results import GroupSummary, Latency, Machine, Measurement, Timing
from halka.report import terminal, wording
from halka.report.listing import render_groups, render_layers
from halka.report.terminal import bullets, plain_text, render_reasons
from halka.report.wording import machine_text
from halka.tasks.causal_lm import NEW_TOKENS
from halka.tasks.intervals import Interval
from halka.tasks.metrics import Quality


class Findings(BaseModel):
    def __rich__(self) -> RenderableType:
        raise NotImplementedError

    def __repr__(self) -> str:
        return plain_text(self.__rich__())

    __str__ = __repr__


class Scores(Findings):
    """The fields after `task` are a `Quality`'s."""

    model: str
    against: str | None
    task: str
    samples: int
    scores: dict[str, float]
    reference_scores: dict[str, float]
    agreement: dict[str, float]
    accuracy_drop_interval: Interval | None
    drop_intervals: dict[str, Interval]
    notes: list[str]

    def __rich__(self) -> RenderableType:
        quality = Quality(**self.model_dump(exclude={"model", "against", "task", "notes"}))
        rows = wording.quality_rows(quality)
        if self.against is None:
            title, scores = Text(self.model, "bold"), terminal.table(["", "Model"], [x[::2] for x in rows])
        else:
            title = Text.assemble((self.model, "bold"), " against ", (self.against, "bold"))
            scores = terminal.table(["", "Reference", "Model", "Change"], rows, left=(0, 3))
        return Group(
            title, "", scores, "", Text(wording.quality_text(quality)), *bullets("Notes", self.notes)
        )


class Benched(Measurement):
    model: str
    pytorch_latency: Latency | None = None
    timing: Timing


class Benchmark(Findings):
    models: list[Benched]
    machine: Machine
    profile: str | None = None  # the file that was written

    def __rich__(self) -> RenderableType:
        parts: list[RenderableType] = []
        names, timings = [each.model for each in self.models], [each.timing for each in self.models]
        if whole_calls := any(each.gzip_bytes for each in self.models):  # a program gives only its rates
            pytorch = {at: x.pytorch_latency for at, x in enumerate(self.models) if x.pytorch_latency}
            parts += ["", terminal.render_bench(names, self.models, pytorch, timings, self.machine)]
        if any(each.tokens_per_second for each in self.models):
            parts += ["", terminal.render_throughput(names, self.models)]
        if timings and not whole_calls:
            [(_, prompt)], timing = timings[0].inputs.values(), timings[0]
            where = machine_text(self.machine, timing.threads, timing.runtime)
            parts += ["", Text(f"Timed on {prompt} given tokens and {NEW_TOKENS} new ones, in {where}.")]
        if self.profile:
            parts += [
                "",
                Text.assemble("Wrote this machine's timing tables to ", (self.profile, "bold"), "."),
            ]
        return Group(*parts[1:])


class Inspection(Findings):
    model: str
    task: str
    layers: list[LayerSummary]
    inputs: dict[str, list[int]] | None = None  # the shapes that FLOPs were counted on
    groups: list[GroupSummary] | None = None
    left_in_float: dict[str, str] = {}
    frozen: dict[str, str] = {}
    notes: list[str] = []
    parameters: int
    flops: int | None
    sparsity: float
    bytes: int
    _of_output: bool = False  # whose groups are those from before it was pruned

    def __rich__(self) -> RenderableType:
        shapes = self.inputs and wording.shapes_text(self.inputs)
        heading = "The original's groups" if self._of_output else "Groups"
        listed = {group.writers[0] for group in self.groups or () if group.frozen}
        return Group(
            terminal.title(self.model, self.task),
            "",
            render_layers(self.layers),
            *([Text(), Text(f"FLOPs are for one sample of an input of {shapes}.")] if shapes else []),
            *([] if self.groups is None else render_groups(self.groups, heading)),
            *render_reasons("Not pruned", {k: why for k, why in self.frozen.items() if k not in listed}),
            *render_reasons("Left in float", self.left_in_float),
            *bullets("Notes", self.notes),
        )
