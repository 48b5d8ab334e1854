"""One quantize step on a decoder: from checks, through both passes, to the compressed module."""

import copy
import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from halka.calibration.shards import digest
from halka.decoders import Decoder, Streamed
from halka.errors import DataError, ModelError, RecipeError
from halka.journal import Journal
from halka.layers import attach_manifest, hiding, manifest_of, stores_of
from halka.memory import release_memory
from halka.numerics.blocks import BLOCK_TYPES, BlockType
from halka.progress import track
from halka.quantization.decoder import choose
from halka.quantization.decoder.allocate import BYTES, ERROR, Allocator
from halka.quantization.decoder.assemble import assemble
from halka.quantization.decoder.block_sensitivity import Equalizing
from halka.quantization.decoder.block_solver import UNREACHED
from halka.quantization.decoder.choose import Choice
from halka.quantization.decoder.footprint import Footprint, Types
from halka.quantization.decoder.sensitivity import measure_blocks
from halka.quantization.decoder.solve import TUNED, solve
from halka.quantization.decoder.stage import TABLES, Stage
from halka.quantization.decoder.tune import Schedule
from halka.quantization.decoder.type_errors import TypeErrors
from halka.spec import QuantizeStep, Settings, Target

_SENSITIVITY_TOKENS = 8192
_FEWEST_TOKENS = 32
_FINGERPRINTED = 4096  # values of each tensor, and its sum
_FASTEST = "q4_0"  # the usual recipe that a mix of types competes with


class Solver:
    """Making one checks the model and the step. Work is kept in `folder`, and the same work resumes there.

    The first of `footprints` has no padding.
    """

    def __init__(
        self,
        decoder: Decoder,
        windows: Sequence[Tensor] | None,
        step: QuantizeStep,
        target: Target,
        footprints: Sequence[Footprint],
        folder: Path,
        seed: int,
    ) -> None:
        if any(map(stores_of, decoder.model.modules())):
            raise ModelError("This model is already quantized, or has zeros. Start from the float model.")
        if isinstance(step.tune, list) and len(step.tune) != decoder.depth:
            raise RecipeError(
                f"tune has steps for {len(step.tune)} blocks, and the model has {decoder.depth}."
            )
        self.decoder, self.step, self.folder, self.seed = decoder, step, folder, seed
        self._target, self.footprints = target, footprints
        self.manifest = copy.deepcopy(manifest_of(decoder.model))
        selected = choose.settings_of(decoder, step, target, self.manifest)
        self.settings = {name: each for name, each in selected.items() if choose.is_rounded(each)}
        self._formats = (
            {} if target.block_types else choose.in_formats(decoder, self.settings, target, self.manifest)
        )
        for name, leader in footprints[0].leaders.items():
            if _format_of(self.settings.get(name)) != _format_of(self.settings.get(leader)):
                raise RecipeError(
                    f"{target.kernels} runs '{leader}' and '{name}' as one, so give them one format."
                )
        self._equalizing = self._equalizing_for(selected)
        self.windows, tokens = list(windows or ()), sum(map(len, windows or ()))
        if windows is None and self.settings:
            self.manifest.note(
                "With no data, the weights were only rounded. Some text makes them much better."
            )
        elif windows is not None and tokens < _FEWEST_TOKENS:
            raise DataError(
                f"The data has {tokens} tokens. Give running text: 30,000 tokens is a good amount."
            )
        elif self.settings and tokens < (widest := max(columns for _, columns in decoder.matrices.values())):
            self.manifest.note(
                f"{tokens:,} tokens are few for layers with {widest:,} inputs. Calibrate on more."
            )
        self.fingerprint = fingerprint(decoder)

    @cached_property
    def findings(self) -> Stage | None:
        if not self.windows or not self.settings:
            return None
        spacing = -(-sum(map(len, self.windows)) // _SENSITIVITY_TOKENS)
        stage = self._stage("sensitivity", self.windows[::spacing], self._equalizing, self.seed)
        with torch.inference_mode(False), torch.no_grad():
            measure_blocks(Streamed(self.decoder), stage, self._equalizing, self.seed)
        return stage

    @cached_property
    def errors(self) -> TypeErrors | None:
        """None without data."""
        if self.findings is None:
            return None
        entries = {"": TABLES} | {self.decoder.in_block(index): index for index in range(self.decoder.depth)}
        return TypeErrors(
            {
                prefix + key: x.to(self.decoder.device, copy=True)
                for prefix, entry in entries.items()
                for key, x in self.findings.mapped(entry).items()
                if ".sample_" in key
            }
        )

    def by_recipe(self) -> nn.Module:
        """The module's tensors may be mapped from files in the folder."""
        if not self._target.block_types:
            return self._solve(self._formats)
        overrides = [x for x in self.step.overrides if "weights" in x.model_fields_set]
        named = choose.named(self.decoder, [each for x in overrides for each in x.layers], "overrides")
        footprint = choose.footprint_for(self.footprints, self.step, self.settings)
        is_free = self.decoder.head not in named
        return self.solve(
            choose.by_recipe(self.decoder, footprint, self.settings, is_free, self.errors, self.manifest)
        )

    def by_mix(self, theirs: Types) -> nn.Module:
        """The most accurate that is no larger than with the types `theirs`; without data, with those."""
        theirs, mix = {name: theirs[name] for name in self.settings}, None
        if self.errors:
            lattices = str(self.step.mix).startswith("iq")
            kinds = [name for name, kind in BLOCK_TYPES.items() if lattices or not kind.lattice]
            allowed = [
                x for x in self.footprints if self.step.pad is None or set(x.pad) <= set(self.step.pad)
            ]
            size = next(each for each in self.footprints if each.takes(theirs)).total(theirs)
            limits = np.where(np.arange(4) == BYTES, size, math.inf)
            mix = Allocator(allowed, self.settings, kinds, self.errors).solve(np.eye(4)[ERROR], limits)
        return self.solve(mix.types if mix else theirs)

    def solve(self, types: Types) -> nn.Module:
        gptq = {name: each.method == "gptq" for name, each in self.settings.items()}
        model = self._solve({name: Choice(BLOCK_TYPES[kind], gptq[name]) for name, kind in types.items()})
        if self.errors:
            plain = dict.fromkeys(self.settings, Settings(weights=_FASTEST))
            others = choose.by_recipe(
                self.decoder, self.footprints[0], plain, True, self.errors, copy.deepcopy(self.manifest)
            )
            manifest_of(model).diagnosis = {
                name: {
                    "type": types.get(name),
                    "kl": self.errors(name, types[name]) if name in types else 0.0,
                    "plain_type": other,
                    "plain_kl": self.errors(name, other),
                    "weights": math.prod(self.decoder.matrices[name]),
                }
                for name, other in others.items()
            }
        return model

    def _solve(self, choices: Mapping[str, Choice]) -> nn.Module:
        decoder, manifest, floats = self.decoder, self.manifest, getattr(torch, self._target.float_values)
        found, tune = self.findings and self.findings.journal.folder.name, self.step.tune
        stage = self._stage("solve", self.windows, found, choices, floats, tune or None)
        with torch.no_grad():
            solve(Streamed(decoder), stage, self.findings, choices, floats, Schedule(tune))
        release_memory()
        entries = list(map(stage.mapped, [TABLES, *range(decoder.depth)]))
        tensors = {key: x for entry in entries for key, x in entry.items()}
        model = assemble(decoder, tensors, choices)
        unreached = [layer for layer in decoder.matrix_of if f"{layer}.{UNREACHED}" in tensors]
        idle = [name for name in unreached if decoder.matrix_of[name] != name]  # experts
        manifest.note("reached by no calibration token, so rounded without data.", idle)
        manifest.note(
            "not called once for each token, so rounded without data.",
            [x for x in unreached if x not in idle],
        )
        manifest.made_plain = [
            *manifest_of(decoder.model).made_plain,
            *hiding(decoder.model, decoder.matrix_of),
        ]
        manifest.samples = max(manifest.samples, len(self.windows))
        steps = [int(entry.get(TUNED, 0)) for entry in entries[1:]]
        manifest.settled = {"tune": steps} if any(steps) and tune is None else {}
        attach_manifest(model, manifest)
        return model

    def _equalizing_for(self, selected: Mapping[str, Settings]) -> Equalizing:
        """Matrices in fp16 too, so that the first pass serves any mix of types."""
        names, smoothed = [name for name, each in selected.items() if each.equalize], {}
        for name, (kind, _, activations) in self._formats.items():
            if isinstance(kind, BlockType) or kind.group_size or name not in names:
                continue
            if activations and activations.kind == "int":
                smoothed[name] = kind, activations
            else:
                names.remove(name)
        return Equalizing(tuple(names), smoothed, tuple(sorted(self.footprints[0].pinned)))

    def _stage(self, name: str, windows: Sequence[Tensor], *inputs: object) -> Stage:
        identity = self.fingerprint, digest(windows), list(map(len, windows)), inputs
        return Stage(Journal(self.folder, name, identity), windows, self.decoder.device)


def _format_of(settings: Settings | None) -> object:
    return settings and (settings.weights, bool(settings.activations))


def fingerprint(decoder: Decoder) -> str:
    """Of the weights and the configuration. Refuses weights that are not finite."""
    parts = []
    for name in track(decoder.shapes, "Checking the weights"):
        values = decoder.read(name).flatten()
        if not (ends := torch.stack(values.aminmax())).isfinite().all():
            raise ModelError(f"{name} holds NaN or inf. Repair the model first.")
        # Whole numbers sum alike on any number of threads.
        parts += [
            ends,
            values[:: -(-len(values) // _FINGERPRINTED)].clone(),
            values.view(torch.int32).sum(dtype=torch.int32),
        ]
    settings = {key: value for key, value in decoder.config.to_dict().items() if not key.startswith("_")}
    return digest(parts) + repr(settings)
