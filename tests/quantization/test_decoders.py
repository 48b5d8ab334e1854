import copy
import json

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from tiny_decoders import FAMILIES, decoder_model, save_decoder

import halka
from halka.calibration import ActivationCache
from halka.calibration.block_replay import BlockReplay
from halka.calibration.sequential import sequential
from halka.calibration.sinks import find_sinks
from halka.calibration.windows import predictions
from halka.decoders import Decoder, Streamed
from halka.errors import HalkaError, ModelError
from halka.layers import stores_of
from halka.quantization.decoder import sensitivity
from halka.quantization.decoder import solve as solving
from halka.quantization.decoder.awq import scale_block
from halka.quantization.decoder.run import Solver
from halka.spec import QuantizeStep
from halka.tasks.decoders import load_decoder

EACH_FAMILY = pytest.mark.parametrize("family", FAMILIES)


@pytest.fixture(autouse=True)
def few_rows_tried(monkeypatch):
    monkeypatch.setattr("halka.quantization.decoder.type_errors._WEIGHTS_TRIED", 2**11)


def windows(model, count=8, length=64):
    return torch.randint(model.config.vocab_size, (count, length))


def divergence(small, model, tokens):
    with torch.no_grad():
        ours, exact = (each(tokens).logits.flatten(0, 1).log_softmax(1) for each in (small, model))
    return float(F.kl_div(ours, exact, reduction="batchmean", log_target=True))


def solver(model, folder, tokens, **step):
    return Solver(Decoder(model), list(tokens), QuantizeStep(weights="q4_0", **step), folder, 0)


@EACH_FAMILY
def test_shards_read_a_block_at_a_time_answer_like_transformers(family, tmp_path):
    import transformers

    folder = save_decoder(tmp_path, family, shard=True)
    model, task = transformers.AutoModelForCausalLM.from_pretrained(folder), load_decoder(folder, False)
    decoder = Decoder(task.model)
    assert all(parameter.is_meta for parameter in task.model.parameters())
    assert (decoder.head == "token_embd") == model.config.tie_word_embeddings
    tokens = windows(model, 2, 20)
    torch.testing.assert_close(
        torch.stack(list(predictions(Streamed(decoder), tokens))), model(tokens).logits, atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("family", ["qwen2", "qwen3", "gpt2"])
def test_equalization_leaves_a_block_the_same(family, tmp_path):
    model = decoder_model(family)
    run = solver(model, tmp_path, windows(model, 2))
    streamed, stream, found = Streamed(run.decoder), torch.randn(9, 64), run.findings.read(1)
    scale_block(run.decoder, scaled := streamed.block(1), found)
    assert len([name for name in found if name.endswith("scales")]) == (3 if family == "gpt2" else 4)
    weight = scaled.layer("attn_output").weight
    assert not torch.allclose(weight, run.decoder.read("blk.1.attn_output.weight"), rtol=0.02)
    torch.testing.assert_close(scaled(stream), streamed.block(1)(stream), atol=1e-4, rtol=0)


@EACH_FAMILY
def test_sequential_calibration_gives_what_hooks_on_the_whole_model_see(family):
    model = decoder_model(family)
    tokens, decoder = windows(model, 2, 12), Decoder(model)
    streamed, caches = Streamed(decoder), [ActivationCache() for _ in range(3)]
    for number, stream in enumerate(streamed.embed(tokens)):
        caches[0][number] = stream
    changed, block = copy.deepcopy(model), streamed.block(0)

    def input_at(model, name):
        seen = []
        with model.get_submodule(decoder.paths[name]).register_forward_pre_hook(lambda _, x: seen.extend(x)):
            model(tokens)
        return seen[0]

    original, compressed = (
        BlockReplay(x, caches[0], y, 2) for x, y in zip((streamed.block(0), block), caches[1:], strict=True)
    )
    branches = {group: branch for branch in block.branches for group in branch.groups}
    for group, pairs in sequential(original, compressed, branches):
        exact, now = zip(*pairs, strict=True)
        norm = f"blk.0.{branches[group].norm}"
        for found, expected in (
            ([each.residual for each in exact], input_at(model, norm)),
            ([each.residual for each in now], input_at(changed, norm)),
            ([each.input for each in now], input_at(changed, f"blk.0.{group[0]}")),
        ):
            torch.testing.assert_close(torch.stack(found), expected, atol=1e-4, rtol=0)
        for layer in (block.layer(group[0]), changed.get_submodule(decoder.paths[f"blk.0.{group[0]}"])):
            layer.weight = torch.nn.Parameter(layer.weight.detach() / 2)
    compressed.finish()
    for cache, whole in zip(caches[1:], (model, changed), strict=True):
        expected = input_at(whole, "blk.1.attn_norm")
        torch.testing.assert_close(torch.stack([cache[0], cache[1]]), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["llama", "mistral", "gpt2"])
def test_solving_beats_rounding_and_the_model_generates_and_reloads(family, tmp_path):
    model = decoder_model(family).train()
    before, data, unseen = copy.deepcopy(model.state_dict()), windows(model, 24), windows(model)
    small = halka.quantize(model, [data], weights="int4", target="gguf")
    assert model.training and all(torch.equal(x, before[name]) for name, x in model.state_dict().items())
    rounded = halka.quantize(model.eval(), weights="q4_0", target="gguf")
    assert divergence(small, model, unseen) < 0.8 * divergence(rounded, model, unseen)

    tied = small.get_input_embeddings().store is small.lm_head.store
    assert tied == model.config.tie_word_embeddings and small.lm_head.store.kind.name == "q8_0"
    halka.save(small, tmp_path)
    loaded, prompt = halka.load(tmp_path), unseen[:1, :5]
    assert torch.equal(loaded(unseen).logits, copy.deepcopy(small)(unseen).logits)
    text = loaded.generate(prompt, max_new_tokens=6, min_new_tokens=6, do_sample=False)
    assert torch.equal(small(text[:, :-1]).logits.argmax(-1)[:, 4:], text[:, 5:])


def test_estimated_error_is_near_the_measured_divergence(tmp_path):
    model = decoder_model()
    run = solver(model, tmp_path, windows(model, 24))
    types = run.recipe_types()
    estimate = sum(run.errors[name][kind] for name, kind in types.items())
    assert divergence(run.solve(types), model, windows(model)) == pytest.approx(estimate, rel=0.35)


def test_a_sink_token_a_thousand_times_larger_does_no_harm():
    model = decoder_model("mistral")
    data, unseen = windows(model, 16), windows(model)
    data[:, 7] = unseen[:, 7] = 5
    calm = divergence(halka.quantize(model, [data], weights="q4_0", target="gguf"), model, unseen)
    model.model.embed_tokens.weight.data[5] *= 3000
    assert find_sinks(model.model.embed_tokens(data[0])).nonzero()[:2, 0].tolist() == [0, 7]
    assert (
        divergence(halka.quantize(model, [data], weights="q4_0", target="gguf"), model, unseen) < 1.2 * calm
    )


@pytest.mark.parametrize(
    ("module", "name"), [(sensitivity._BlockSensitivity, "findings"), (solving._BlockSolver, "stored")]
)
def test_a_killed_run_resumes_at_its_last_block(module, name, tmp_path, monkeypatch):
    model = decoder_model(num_hidden_layers=3, hidden_size=32, intermediate_size=32)
    data, calls, work = windows(model, 2), [], getattr(module, name)

    def counted(*arguments):
        calls.append(name)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return work(*arguments)

    def solved(folder):
        run = solver(model, tmp_path / folder, data)
        return run.solve(run.recipe_types()).state_dict()

    whole = solved("whole")
    monkeypatch.setattr(module, name, counted)
    with pytest.raises(KeyboardInterrupt):
        solved("killed")
    resumed = solved("killed")
    assert len(calls) == 4
    assert all(torch.equal(x, resumed[key]) for key, x in whole.items())
    model.model.norm.weight.data[3] += 1  # another model must not take up that work
    solved("killed")
    assert len(calls) == 7


def test_padding_is_left_out():
    model = decoder_model(num_hidden_layers=1, intermediate_size=32)
    data = windows(model, 2, 40)
    padded = {"input_ids": F.pad(data, (9, 0)), "attention_mask": F.pad(torch.ones_like(data), (9, 0))}
    plain, masked = (halka.quantize(model, [x], weights="q4_0", target="gguf") for x in (data, padded))
    assert torch.equal(plain(data).logits, masked(data).logits)


def test_skipped_and_narrow_layers_stay_in_float_and_are_named():
    model = decoder_model(intermediate_size=100, num_hidden_layers=1)
    with pytest.warns(halka.HalkaWarning, match="down_proj.*no multiple of 32"):
        small = halka.quantize(
            model, [windows(model, 2)], weights="q5_1", target="gguf", skip=["lm_head", "*q_proj"]
        )
    block = small.model.layers[0]
    assert [bool(stores_of(x)) for x in (small.lm_head, block.mlp.down_proj, block.mlp.up_proj)] == [
        False,
        False,
        True,
    ]
    assert torch.equal(block.self_attn.q_proj.weight, model.model.layers[0].self_attn.q_proj.weight)
    assert small.lm_head.weight is small.model.embed_tokens.weight


def test_bad_weights_data_and_settings_are_refused():
    model = decoder_model()
    for options, message in [
        ({"data": [torch.full((2, 40), 10**6)]}, "token 1000000"),
        ({"data": [torch.tensor([[5, -100] * 20])]}, "token -100"),
        ({"data": [torch.ones(1, 5).long()]}, "5 tokens"),
        ({"weights": "nf4"}, "GGUF has no 'nf4'"),
        ({"activations": "static", "data": [windows(model)]}, "static"),
        ({"max_error": 0.1}, "max_error"),
    ]:
        with pytest.raises(HalkaError, match=message):
            halka.quantize(model, **{"target": "gguf"} | options)
    small = halka.quantize(model, target="gguf")
    with pytest.raises(ModelError, match="already quantized"):
        halka.quantize(small, target="gguf")
    with pytest.raises(ModelError, match="Train first"):
        halka.make_trainable(small)
    model.model.layers[1].mlp.up_proj.weight.data[0, 0] = torch.nan
    with pytest.raises(ModelError, match=r"layers\.1\.mlp\.up_proj\.weight holds NaN"):
        halka.quantize(model, target="gguf")
    with pytest.raises(ModelError, match="hidden_act='relu'"):
        halka.quantize(decoder_model(hidden_act="relu"), target="gguf")


def test_missing_and_truncated_shards_are_named(tmp_path):
    folder = save_decoder(tmp_path, "qwen2", shard=True)
    shard = (
        folder
        / json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]["model.norm.weight"]
    )
    save_file({name: x.clone() for name, x in load_file(shard).items() if name != "model.norm.weight"}, shard)
    with pytest.raises(ModelError, match=r"no weights that fit model\.norm\.weight"):
        load_decoder(folder, False)
    shard.write_bytes(shard.read_bytes()[:-9])
    with pytest.raises(ModelError, match=f"{shard.name} is missing, truncated"):
        load_decoder(folder, False)
