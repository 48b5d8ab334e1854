"""Deciding, before any calibration, what happens to each layer."""

from collections import defaultdict
from dataclasses import dataclass, field

from torch import Tensor, nn
from torch.jit import ScriptModule

from halka.errors import ModelError
from halka.graph import matching
from halka.layers import (
    CONVS,
    ActivationQuantizer,
    Manifest,
    WeightStore,
    make_plain,
    role_of,
    weight_matrix,
    weight_names,
    working_copy,
)
from halka.layers.manifest import NOT_SELECTED
from halka.numerics import Format, count_overflow
from halka.numerics.format import as_format
from halka.spec import QuantizeStep, Settings, Target

_COMPUTING_ROLES = ("linear", "conv", "depthwise")
_LARGE_MATRIX = 4096  # smaller parameters outside layers are not worth a line in the report


class NothingToQuantize(ModelError):
    """No selected layer is in float."""


@dataclass(eq=False)
class Job:
    """One layer on its way from float to compressed."""

    name: str
    layer: nn.Module
    settings: Settings
    role: str
    weights: Format
    activations: str | None = None  # "static" or "dynamic"
    activation_format: Format | None = None
    all_integer: bool = False  # whether it hands on integers whatever its role, as a convolution may
    tied: list["Job"] = field(default_factory=list)  # the other users of its weight
    # Filled in by calibration and solving:
    rows: int = 0  # input vectors seen
    gain: Tensor | None = None
    input_quantizer: ActivationQuantizer | None = None
    output_quantizer: ActivationQuantizer | None = None
    stores: dict[str, WeightStore] = field(default_factory=dict)
    bias: Tensor | None = None

    @property
    def is_integer_conv(self) -> bool:
        return self.activations == "static" and isinstance(self.layer, CONVS)

    @property
    def has_integer_bias(self) -> bool:
        return self.is_integer_conv or self.all_integer

    @property
    def may_equalize(self) -> bool:
        if self.all_integer and self.role == "linear":  # its gain would be a float operator
            return False
        # A fixed range describes the inputs as they are, and a tied weight cannot absorb one user's gain.
        wanted = self.settings.equalize and isinstance(self.settings.calibration, str) and not self.tied
        return wanted and self.activation_format is not None and self.activation_format.kind == "int"

    def set_activations(self, activations: str | None, target: Target) -> None:
        self.activations = activations
        self.activation_format = activations and target.activation_format(  # type: ignore[assignment]
            self.settings.activation_format, activations, self.weights
        )


def choose_layers(model: nn.Module, step: QuantizeStep, manifest: Manifest) -> dict[str, Settings]:
    """The settings of each layer to quantize, by path. The reason for leaving out another is recorded."""
    plain = make_plain(working_copy(model))
    layers = {name: module for name, module in plain.named_modules() if weight_names(module)}
    views = (model, plain)
    selected = set(layers) if step.layers is None else matching(step.layers, layers, views, "layers")
    selected -= matching(step.skip, layers, views, "skip")
    overrides = [(item, matching(item.layers, layers, views, "overrides")) for item in step.overrides]
    chosen = {
        name: step.settings([item for item, names in overrides if name in names])
        for name in layers
        if name in selected
    }
    reasons = dict.fromkeys((name for name in layers if name not in selected), NOT_SELECTED)

    users = defaultdict(list)
    for path, module in plain.named_modules():
        for name, parameter in module.named_parameters(path, recurse=False):
            users[parameter].append(path)
            if path in selected and not parameter.isfinite().all():
                raise ModelError(f"{name} holds NaN or inf. Repair the model first.")
            if path not in layers and parameter.squeeze().ndim > 1 and parameter.numel() >= _LARGE_MATRIX:
                reasons[name] = "a bare parameter, not the weight of a known kind of layer"
    for path, module in plain.named_modules():
        if isinstance(module, ScriptModule) and next(module.parameters(recurse=False), None) is not None:
            reasons[path] = "it is TorchScript, and halka needs the unscripted module"
    for name, settings in chosen.items():
        if reason := _overflow(layers[name], settings.weights):
            reasons[name] = reason
    for name in chosen:
        for weight in weight_names(layers[name]):
            others = [path for path in users[getattr(layers[name], weight)] if path != name]
            if left := [path for path in others if path not in chosen or path in reasons]:
                reasons.setdefault(
                    name, f"its weight is tied to {left[0] or 'the model'}, which stays in float"
                )

    chosen = {name: settings for name, settings in chosen.items() if name not in reasons}
    if not chosen:
        why = [
            f"{name or 'the layer'}: {reason}" for name, reason in reasons.items() if reason != NOT_SELECTED
        ]
        raise NothingToQuantize(
            "Nothing to quantize: "
            + (why[0] if why else "no float linear, convolution, embedding or recurrent layer is selected")
            + "."
        )
    manifest.left_in_float = {
        name: why for name, why in (reasons | manifest.left_in_float).items() if name not in chosen
    }
    return chosen


def _overflow(layer: nn.Module, weights: str | Format) -> str | None:
    grid = as_format(weights)
    if grid.scaled:
        return None
    count = sum(count_overflow(weight_matrix(layer, name), grid) for name in weight_names(layer))
    return f"{count} of its weights overflow {grid.name}" if count else None


def plan_jobs(model: nn.Module, chosen: dict[str, Settings], target: Target, manifest: Manifest) -> list[Job]:
    """A job for each chosen layer, with its formats settled."""
    jobs = []
    for name, settings in chosen.items():
        layer = model.get_submodule(name)
        role = role_of(layer)
        activations = target.activations_for(role, settings.activations)
        if activations and (role == "other" or (isinstance(layer, nn.Conv3d) and not target.integer_volumes)):
            manifest.left_in_float[name] = float_compute(f"{type(layer).__name__} has no integer kernel")
        elif (
            activations
            and (role, activations) in target.float_roles
            and not takes_windows(layer, settings, target)
        ):
            manifest.left_in_float[name] = float_compute(target.float_roles[role, activations])
        if role not in _COMPUTING_ROLES or name in manifest.left_in_float:
            activations = None
        job = Job(name, layer, settings, role, target.weight_format(settings.weights, role, activations))
        job.all_integer = target.all_integer
        job.set_activations(activations, target)
        jobs.append(job)
    _tie(jobs, target, manifest)
    short = defaultdict(list)
    for job in jobs:
        size = job.weights.group_size
        if size and any(getattr(job.layer, name)[0].numel() % size for name in weight_names(job.layer)):
            short[size].append(job.name)
    for size, names in short.items():
        manifest.note(f"the rows are no multiple of {size} long, so each ends in a short group.", names)
    return jobs


def takes_windows(layer: nn.Module, settings: Settings, target: Target) -> bool:
    """Whether a convolution can have dynamic activations, with a scale for each window as for a token."""
    in_int8 = settings.weights == settings.activation_format == "int8"
    return in_int8 and isinstance(layer, CONVS) and target.takes_windows(layer.weight.shape, layer.groups)


def float_compute(reason: str) -> str:
    return f"computes in float, with compressed weights: {reason}"


def _tie(jobs: list[Job], target: Target, manifest: Manifest) -> None:
    """Layers that share a weight share its grid: that of one which computes in integers, if any does."""
    users = defaultdict(list)
    for job in jobs:
        users[getattr(job.layer, weight_names(job.layer)[0])].append(job)
    for tied in users.values():
        leader = max(tied, key=lambda job: job.activations is not None)
        for job in tied:
            job.tied = [other for other in tied if other is not job]
            if job.settings.weights != leader.settings.weights:
                manifest.note(f"shares its weight with {leader.name}, and so its format too.", [job.name])
            job.weights = leader.weights
            job.set_activations(job.activations, target)
