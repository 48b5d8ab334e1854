"""The first pass: back from the output, a block at a time, to find what each layer's error costs in KL."""

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor, nn

from halka.calibration import ActivationCache, BackwardPass, HessianAccumulator
from halka.calibration.sensitivity import fisher
from halka.decoders import Streamed, Weights
from halka.decoders.precision import in_bfloat16
from halka.memory import release_memory
from halka.progress import track
from halka.quantization.decoder.block_sensitivity import GROUP, BlockSensitivity, Equalizing
from halka.quantization.decoder.stage import TABLES, Stage
from halka.quantization.decoder.type_errors import Sample
from halka.solvers.block_gptq import input_factor

_LOGITS_AT_ONCE = 2**23
_NUDGE = 0.01


def measure_blocks(model: Streamed, stage: Stage, equalizing: Equalizing, seed: int) -> None:
    """Fill `stage` with the findings of each block, and of the tables."""
    depth, journal = model.decoder.depth, stage.journal
    left = max((index + 1 for index in range(depth) if index not in stage), default=0)
    if TABLES in stage and not left:
        return
    if "head" not in stage or f"gradient-{left}" not in journal:
        left = depth
        model.check()
    fast = model.suits_bfloat16(stage.windows[0])
    _record_inputs(model, stage, left, fast)
    if left == depth:
        streams = stage.stream(f"input-{depth}"), stage.stream(f"gradient-{depth}")
        stage.save(
            "head", _measure_head(model, *streams, len(stage.windows), seed, fast), f"gradient-{depth}"
        )
    for index in track(range(left)[::-1], "Measuring sensitivity"):
        inputs, incoming, outgoing = map(
            stage.stream, (f"input-{index}", f"gradient-{index + 1}", f"gradient-{index}")
        )
        block = model.dissected(index, fast)
        seen = BlockSensitivity(model, block, equalizing.within(model.decoder.in_block(index)))
        for number in range(len(stage.windows)):
            outgoing[number] = seen.add(inputs[number], incoming[number])
        stage.save(index, seen.findings(), f"gradient-{index}")
        journal.discard(f"input-{index + 1}", f"gradient-{index + 1}")
        del seen, block
    stage.save(TABLES, _measure_tables(model, stage))
    journal.discard("input-0", "gradient-0")


def _record_inputs(model: Streamed, stage: Stage, blocks: int, fast: bool) -> None:
    outputs = stage.stream("input-0")
    for number, stream in enumerate(model.embed(stage.windows)):
        outputs[number] = stream
    for index in track(range(blocks), "Running the original"):
        block, inputs, outputs = model.block(index, fast), outputs, stage.stream(f"input-{index + 1}")
        for number in range(len(stage.windows)):
            outputs[number] = block(inputs[number])
        del block  # before the next is read


def _measure_head(
    model: Streamed, streams: ActivationCache, gradients: ActivationCache, count: int, seed: int, fast: bool
) -> Weights:
    """The Hessian of the head's inputs, and each token's share of the variance of the predictions."""
    device, vocabulary = model.decoder.device, model.decoder.vocabulary
    backward, loss = (
        BackwardPass(),
        fisher(torch.Generator(device if device.type == "cuda" else "cpu").manual_seed(seed)),
    )
    inputs, variances = HessianAccumulator(), torch.zeros(vocabulary, device=device)
    found, calls = list[Tensor](), list[tuple[Tensor, Tensor]]()

    def record(_: nn.Module, args: tuple[Tensor], y: Tensor) -> None:
        calls.append((args[0].detach().float(), y.detach()[0, -1].float().norm()))

    def predict(stream: Tensor) -> list[Tensor]:
        with in_bfloat16(device, fast):
            logits, (x, size) = head(backward.watch(stream, found.append)).float(), calls.pop()
        gain = (logits.detach()[-1].norm() / size).nan_to_num(1)  # some models scale what the head gives
        variance = (p := logits.detach().softmax(1)).addcmul_(p, p, value=-1)
        variances.add_(variance.sum(0) * gain**2)
        inputs.update(x, weights=variance.sum(1) + 1e-6)
        return [logits]

    with model.head() as head, model.layer(model.decoder.output).register_forward_hook(record):
        for number in range(count):
            for part in streams[number].split(max(1, _LOGITS_AT_ONCE // vocabulary)):
                backward.run(partial(predict, part), loss)
            gradients[number] = torch.cat(found)
            found.clear()
    total = variances.sum() + 1e-6
    return {"hessian": inputs.hessian(centred=False)[0] * total / inputs.rows, "shares": variances / total}


def _measure_tables(model: Streamed, stage: Stage) -> Weights:
    """A row is read about as often as it is predicted, so a tied table's two Hessians simply add up."""
    release_memory()
    decoder, head = model.decoder, stage.read("head")
    hessians: Mapping[str, Tensor] = {
        decoder.embedding: _lookup_hessian(model, stage),
        decoder.output: head["hessian"],
    }
    if decoder.head == decoder.embedding:
        hessians = {decoder.embedding: hessians[decoder.embedding] + head["hessian"]}
    findings = {}
    for name, hessian in hessians.items():
        if len(hessian) % GROUP:
            continue
        costs = input_factor(hessian, stage.tokens).costs
        energy = head["hessian"].diagonal() if name == decoder.head else torch.zeros_like(costs)
        findings[f"{name}.hessian"] = hessian
        findings |= Sample.of(decoder.read(f"{name}.weight"), head["shares"], costs, energy).named(name)
    return findings


def _lookup_hessian(model: Streamed, stage: Stage) -> Tensor:
    """Of an error in a row of the embedding, which some models scale on its way to the stream."""
    decoder, window, gradients = model.decoder, stage.windows[0], stage.stream("gradient-0")
    if model.width != decoder.width:  # a projection stands between them
        return torch.eye(decoder.width, device=decoder.device)
    table = decoder.read(f"{decoder.embedding}.weight")
    nudge = _NUDGE * table[window].std() * torch.arange(decoder.width, device=decoder.device).sin()
    [before], [after] = model.embed([window], table), model.embed([window], table + nudge)
    gain = ((after - before).square().sum(1).mean() / nudge.square().sum()).nan_to_num(1)
    hessian = table.new_zeros(decoder.width, decoder.width)
    for gradient in map(gradients.__getitem__, range(len(stage.windows))):
        hessian.addmm_(gradient.T, gradient)
    return hessian * gain / stage.tokens
