"""One quantize step on a decoder: from checks, through both passes, to the compressed module."""

import copy
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor, nn

from halka.calibration.shards import digest
from halka.decoders import HEAD, Decoder, Streamed
from halka.errors import DataError, ModelError
from halka.graph import matching
from halka.journal import Journal
from halka.layers import attach_manifest, hiding, manifest_of, stores_of
from halka.memory import release_memory
from halka.numerics.blocks import BLOCK_TYPES
from halka.progress import track
from halka.quantization.decoder.assemble import assemble
from halka.quantization.decoder.choose import Errors, Types, by_recipe, settings_of
from halka.quantization.decoder.sensitivity import measure_blocks
from halka.quantization.decoder.solve import Choice, solve
from halka.quantization.decoder.stage import TABLES, Stage
from halka.spec import QuantizeStep
from halka.spec.blocks import block_type

_SENSITIVITY_TOKENS = 8192
_FEWEST_TOKENS = 32
_FINGERPRINTED = 4096  # values of each tensor, and its sum


class Solver:
    """Making one checks the model and the step. Work is kept in `folder`, and the same work resumes there."""

    def __init__(
        self, decoder: Decoder, windows: Sequence[Tensor] | None, step: QuantizeStep, folder: Path, seed: int
    ) -> None:
        if any(map(stores_of, decoder.model.modules())):
            raise ModelError("This model is already quantized, or has zeros. Start from the float model.")
        self.decoder, self.step, self.folder, self.seed = decoder, step, folder, seed
        self.manifest = copy.deepcopy(manifest_of(decoder.model))
        selected = settings_of(decoder, step, self.manifest)
        self.settings = {name: each for name, each in selected.items() if block_type(each.weights)}
        # Layers in fp16 too, so that the first pass serves any mix of types.
        self._equalized = sorted(name for name, each in selected.items() if each.equalize)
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
                f"{tokens:,} tokens are few for layers with {widest:,} inputs. Give more text."
            )
        self.fingerprint = _fingerprint(decoder)

    @cached_property
    def findings(self) -> Stage | None:
        if not self.windows or not self.settings:
            return None
        spacing = -(-sum(map(len, self.windows)) // _SENSITIVITY_TOKENS)
        stage = self._stage("sensitivity", self.windows[::spacing], self._equalized, self.seed)
        with torch.inference_mode(False), torch.no_grad():
            measure_blocks(Streamed(self.decoder), stage, self._equalized, self.seed)
        return stage

    @cached_property
    def errors(self) -> Errors:
        """For each layer that is to be rounded; nothing without data."""
        if self.findings is None:
            return {}
        found = self.findings.mapped(TABLES)
        for index in range(self.decoder.depth):
            block = self.findings.mapped(index)
            found |= {f"blk.{index}.{key}": x.clone() for key, x in block.items() if key.endswith(".errors")}
        return {
            name: dict(zip(BLOCK_TYPES, found[f"{name}.errors"].tolist(), strict=True))
            for name in self.settings
        }

    def recipe_types(self) -> Types:
        head = {self.decoder.family.outer[name] for name in (HEAD, self.decoder.head)}
        selectors = [
            each for x in self.step.overrides if "weights" in x.model_fields_set for each in x.layers
        ]
        named = matching(selectors, head, [self.decoder.model], "overrides")
        return by_recipe(self.decoder, self.settings, not named, self.errors, self.manifest)

    def solve(self, types: Types) -> nn.Module:
        """The module's tensors are mapped from files in the folder."""
        decoder, manifest = self.decoder, self.manifest
        choices = {
            name: Choice(BLOCK_TYPES[kind], self.settings[name].method == "gptq")
            for name, kind in types.items()
        }
        stage = self._stage(
            "solve", self.windows, self.findings and self.findings.journal.folder.name, choices
        )
        with torch.no_grad():
            solve(Streamed(decoder), stage, self.findings, choices)
        release_memory()
        entries = map(stage.mapped, [TABLES, *range(decoder.depth)])
        model = assemble(decoder, {key: x for entry in entries for key, x in entry.items()}, types)
        manifest.made_plain = [
            *manifest_of(decoder.model).made_plain,
            *hiding(decoder.model, decoder.paths.values()),
        ]
        manifest.samples = max(manifest.samples, len(self.windows))
        manifest.diagnosis = {decoder.paths[name]: {"kl": kl} for name, kl in self.errors.items()}
        attach_manifest(model, manifest)
        return model

    def _stage(self, name: str, windows: Sequence[Tensor], *inputs: object) -> Stage:
        identity = self.fingerprint, digest(windows), list(map(len, windows)), inputs
        return Stage(Journal(self.folder, name, identity), windows, self.decoder.device)


def _fingerprint(decoder: Decoder) -> str:
    parts = []
    for name in track(decoder.shapes, "Checking the weights"):
        values = decoder.read(name).flatten()
        if not (ends := torch.stack(values.aminmax())).isfinite().all():
            layer, _, part = name.rpartition(".")
            raise ModelError(f"{decoder.paths[layer]}.{part} holds NaN or inf. Repair the model first.")
        # Whole numbers sum alike on any number of threads.
        parts += [
            ends,
            values[:: -(-len(values) // _FINGERPRINTED)].clone(),
            values.view(torch.int32).sum(dtype=torch.int32),
        ]
    settings = {key: value for key, value in decoder.config.to_dict().items() if not key.startswith("_")}
    return digest(parts) + repr(settings)
