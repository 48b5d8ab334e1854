"""Making the activation quantizers: inside layers, and on the edges of a captured graph."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn

from halka.calibration import CalibrationData, Watcher, observe, own_batches, sum_up
from halka.graph import Placement, StaticModel, place_edges
from halka.graph.integer import IntegerGraph
from halka.layers import ActivationQuantizer
from halka.numerics import Calibration, Format, RangeObserver, grid_for_range
from halka.quantization.groups import Group
from halka.quantization.jobs import Job

_IO_FORMAT = Format("int8", symmetric=False, granularity="tensor")


@dataclass
class Edges:
    """The calibrated quantizers of a graph's edges, by address. Empty for a model without a graph."""

    quantizers: dict[str, ActivationQuantizer] = field(default_factory=dict)
    boundary: list[str] = field(default_factory=list)  # the model's 8-bit inputs and outputs

    def placement(self, model: nn.Module, jobs: Collection[Job]) -> Placement:
        if not isinstance(model, StaticModel):
            return Placement()
        if any(job.all_integer for job in jobs):
            return IntegerGraph(model).placement()
        return place_edges(
            model.captured_graph, {job.name for job in jobs if job.is_integer_conv}, self.boundary
        )

    def install(self, model: nn.Module, jobs: Collection[Job]) -> None:
        """Quantize exactly the edges that these jobs need."""
        if isinstance(model, StaticModel):
            edges = self.placement(model, jobs).edges
            model.edge_quantizers = nn.ModuleDict(
                {edge: self.quantizers[grid] for edge, grid in edges.items()}
            )


@dataclass(eq=False)
class _Site:
    """A tensor whose range is wanted."""

    format: Format
    calibration: Calibration
    observer: RangeObserver = field(default_factory=RangeObserver)

    def quantizer(self, device: torch.device) -> ActivationQuantizer:
        fixed = not isinstance(self.calibration, str)
        ends = self.calibration if fixed else self.observer.range(self.format, self.calibration)
        low, high = (torch.tensor([[end]], device=device) for end in ends)
        return ActivationQuantizer(self.format, grid_for_range(low, high, self.format))


def _site(job: Job) -> _Site:
    assert job.activation_format is not None
    return _Site(job.activation_format, job.settings.calibration)


def make_quantizers(
    model: nn.Module, batches: CalibrationData | None, groups: list[Group], boundary: list[str]
) -> Edges:
    """Give each job its quantizers, and return those of the graph's edges."""
    device = next(model.parameters()).device
    jobs = {job.name: job for group in groups for job in group}
    edges = Edges(boundary=boundary)
    placement = edges.placement(model, jobs.values())
    sites = {placement.edges[address]: _site(jobs[name]) for address, name in placement.owners.items()}
    for address, calibration in placement.ranges.items():
        sites[address].calibration = calibration
    on_edges = {address: sites[placement.edges[address]] for address in placement.owners}
    on_edges |= {address: _Site(_IO_FORMAT, "minmax") for address in boundary}
    static = [group for group in groups if group[0].activations == "static"]
    inputs = {group[0]: _site(group[0]) for group in static if group[0].name not in placement.sources}
    outputs = {job: _site(job) for job in jobs.values() if job.is_integer_conv and not placement.edges}

    def watch_layer(job: Job, x: Tensor, y: Tensor, real: Callable[[Tensor], Tensor]) -> None:
        if job in inputs:
            x = real(x) if job.role == "linear" else x
            inputs[job].observer.update(x if job.gain is None else x * job.gain)
        if job in outputs:
            outputs[job].observer.update(y)

    def watch_edge(site: _Site, x: Tensor, *_: object) -> None:
        site.observer.update(x)

    watchers: dict[nn.Module, Watcher] = {job.layer: partial(watch_layer, job) for job in (*inputs, *outputs)}
    if isinstance(model, StaticModel):
        model.edge_quantizers = nn.ModuleDict({address: nn.Identity() for address in on_edges})
        watchers |= {
            model.edge_quantizers[address]: partial(watch_edge, site) for address, site in on_edges.items()
        }
    if watchers and batches is not None:
        observe(model, own_batches(batches), watchers, "Calibrating ranges")
        sum_up(x.observer for x in dict.fromkeys([*inputs.values(), *outputs.values(), *on_edges.values()]))
    if isinstance(model, StaticModel):
        model.edge_quantizers.clear()

    edges.quantizers = {address: site.quantizer(device) for address, site in on_edges.items()}
    for group in groups:
        leader = group[0]
        if leader in inputs:
            quantizer = inputs[leader].quantizer(device)
        elif leader.activations == "static":
            quantizer = edges.quantizers[placement.sources[leader.name]]
        elif leader.activation_format is not None:
            quantizer = ActivationQuantizer(leader.activation_format)
        else:
            continue
        for job in group:
            job.input_quantizer = quantizer
            job.output_quantizer = outputs[job].quantizer(device) if job in outputs else None
    return edges
