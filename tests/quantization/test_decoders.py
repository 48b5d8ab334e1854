import copy
import json
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from tiny_decoders import FAMILIES, decoder_model, save_decoder

import halka
from halka.backends.table import get_target
from halka.calibration import ActivationCache
from halka.calibration.block_replay import BlockReplay
from halka.calibration.sequential import sequential
from halka.calibration.sinks import find_sinks
from halka.calibration.windows import predictions
from halka.deadline import within
from halka.decoders import Decoder, Streamed
from halka.decoders.precision import in_bfloat16
from halka.decoders.streaming import fill
from halka.errors import HalkaError, ModelError
from halka.layers import make_plain, manifest_of, stores_of
from halka.quantization.decoder.awq import scale_block
from halka.quantization.decoder.block_sensitivity import BlockSensitivity
from halka.quantization.decoder.block_solver import BlockSolver
from halka.quantization.decoder.footprint import Footprint
from halka.quantization.decoder.run import Solver
from halka.spec import QuantizeStep
from halka.tasks.decoders import load_decoder

EACH_FAMILY = pytest.mark.parametrize("family", FAMILIES)
STRANGERS = {
    "falcon": {},  # attention and MLP side by side, on one norm, and added in place
    "bloom": {},  # the stream is added inside the branches, and blocks return tuples
    "opt": {"ffn_dim": 64, "word_embed_proj_dim": 64},  # the MLP is no module of its own
    "qwen2_moe": {"num_experts": 4, "num_experts_per_tok": 2, "num_key_value_heads": 2}
    | {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 32},
    "mamba": {"state_size": 4},
}


@pytest.fixture(autouse=True)
def few_rows_tried(monkeypatch):
    monkeypatch.setattr("halka.quantization.decoder.type_errors._WEIGHTS_TRIED", 2**11)


@pytest.fixture
def in_float32(monkeypatch):
    """For a model this small, bfloat16 is slower."""
    monkeypatch.setattr("halka.decoders.streaming.has_bfloat16", lambda _: False)


def windows(model, count=8, length=64):
    return torch.randint(model.config.vocab_size, (count, length))


def divergence(small, model, tokens):
    with torch.no_grad():
        ours, exact = (each(tokens).logits.flatten(0, 1).log_softmax(1) for each in (small, model))
    return float(F.kl_div(ours, exact, reduction="batchmean", log_target=True))


def solver(model, folder, tokens, **step):
    decoder, step = Decoder(model), QuantizeStep(weights="q4_0", **step)
    return Solver(decoder, list(tokens), step, get_target("gguf"), [Footprint.of_module(decoder)], folder, 0)


def stranger(name):
    """Of a family that has no row of data, and no tokenizer."""
    import transformers

    sizes = {"vocab_size": 96, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.AutoConfig.for_model(
        name, pad_token_id=0, initializer_range=0.1, **sizes | STRANGERS[name]
    )
    return transformers.AutoModelForCausalLM.from_config(config).eval()


@EACH_FAMILY
def test_shards_read_a_block_at_a_time_answer_like_transformers(family, tmp_path):
    model, task = decoder_model(family), load_decoder(save_decoder(tmp_path, family, shard=True), False)
    decoder, tokens = Decoder(task.model), windows(model, 2, 20)
    model.set_attn_implementation("eager")
    assert all(parameter.is_meta for parameter in task.model.parameters())
    assert (decoder.head == decoder.embedding) == model.config.tie_word_embeddings
    torch.testing.assert_close(
        torch.stack(list(predictions(Streamed(decoder), tokens))), model(tokens).logits, atol=1e-4, rtol=0
    )


@pytest.mark.parametrize(
    ("family", "scaled_groups"),
    [("qwen2", 4), ("gemma3", 4), ("phi3", 4), ("gpt2", 3), ("olmo2", 2), ("mixtral", 6)],
)
def test_equalization_leaves_a_block_the_same(family, scaled_groups, tmp_path, in_float32):
    model = decoder_model(
        family, num_hidden_layers=1, **({"layer_types": None} if family == "gemma3" else {})
    )
    run = solver(model, tmp_path, windows(model, 2))
    streamed, stream, found = Streamed(run.decoder), torch.randn(9, 64), run.findings.read(0)
    scale_block(run.decoder, scaled := streamed.dissected(0), found)
    assert len([name for name in found if name.endswith("scales")]) == scaled_groups
    writer = scaled.branches[0].writer
    assert not torch.allclose(scaled.layer(writer).weight, streamed.block(0).layer(writer).weight, rtol=0.02)
    torch.testing.assert_close(scaled(stream), streamed.block(0)(stream), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "gain"),
    [("llama", 1), ("gpt2", 1), ("granite", 0.5), ("gemma2", 0), ("mixtral", 1), ("neox", 1)],
)
def test_sequential_calibration_gives_what_hooks_on_the_whole_model_see(family, gain):
    model = make_plain(decoder_model(family))
    model.set_attn_implementation("eager")
    tokens, decoder = windows(model, 2, 12), Decoder(model)
    streamed, caches = Streamed(decoder), [ActivationCache() for _ in range(3)]
    for number, stream in enumerate(streamed.embed(tokens)):
        caches[0][number] = stream
    changed, block = copy.deepcopy(model), streamed.dissected(0)
    assert [branch.gain for branch in block.branches] == [gain] * 2

    def input_at(model, path):
        seen = []
        with model.get_submodule(path).register_forward_pre_hook(lambda _, x: seen.append(x[0])):
            model(tokens)
        return seen[0].view(2, 12, -1)

    original, compressed = (
        BlockReplay(x, caches[0], y, 2)
        for x, y in zip((streamed.dissected(0), block), caches[1:], strict=True)
    )
    for group, pairs in sequential(original, compressed, block.groups):
        exact, now = zip(*pairs, strict=True)
        path = decoder.in_block(0, group[0])
        torch.testing.assert_close(
            torch.stack([x.input for x in now]), input_at(changed, path), atol=1e-4, rtol=0
        )
        for layer in (block.layer(group[0]), changed.get_submodule(path)):
            fill(layer, {name: x.detach() / 2 for name, x in layer.named_parameters()})
    compressed.finish()
    after = [input_at(whole, decoder.in_block(1)[:-1]) for whole in (model, changed)]
    torch.testing.assert_close(torch.stack([x.result for x in exact]), after[0], atol=1e-4, rtol=0)
    for cache, expected in zip(caches[1:], after, strict=True):
        torch.testing.assert_close(torch.stack([cache[0], cache[1]]), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", STRANGERS)
def test_a_family_that_has_no_row_is_solved_by_its_own_code(name):
    model = stranger(name)
    data, unseen = windows(model, 6, 160), windows(model)
    small, rounded = (halka.quantize(model, x, weights="q4_0", target="torch") for x in ([data], None))
    assert divergence(small, model, unseen) < 0.85 * divergence(rounded, model, unseen)


def test_blocks_that_get_more_of_the_text_than_the_stream_are_refused():
    model = decoder_model()
    own = type(model.model.layers[1]).forward

    class Peeking(type(model.model.layers[1])):
        def forward(self, *args, seen, **kwargs):
            return own(self, *args, **kwargs) + seen

    def tell(_, args, kwargs):
        ids = kwargs["input_ids"]
        return args, kwargs | {"seen": 0 if ids is None else ids[..., None] * torch.arange(64.0).sin()}

    model.model.layers[1].__class__ = Peeking
    model.model.register_forward_pre_hook(tell, with_kwargs=True)
    with pytest.raises(ModelError, match="one block at a time"):
        halka.quantize(model, [windows(model, 2)], target="gguf")


def test_an_expert_that_no_token_reaches_is_rounded_without_data_and_named():
    model = decoder_model("mixtral", num_hidden_layers=1, num_local_experts=3, num_experts_per_tok=1)
    router, data = model.model.layers[0].mlp.gate.weight.data, windows(model, 8)
    router[0], router[2] = -router[1], 0  # so one of the first two always leads
    with pytest.warns(halka.HalkaWarning, match=r"^\S*experts\.2\.gate_proj.*rounded without data"):
        small = halka.quantize(model, [data], weights="q4_0", target="gguf")
    plain = halka.quantize(model, weights="q4_0", target="gguf")
    for index in range(3):
        ours, rounded = (
            x.get_submodule(f"model.layers.0.mlp.experts.{index}.down_proj") for x in (small, plain)
        )
        assert torch.equal(ours.weight, rounded.weight) == (index == 2)


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma3", "mixtral"])
def test_solving_beats_rounding_and_the_model_generates_and_reloads(family, tmp_path):
    model = decoder_model(family).train()
    before, data, unseen = copy.deepcopy(model.state_dict()), windows(model, 8, 192), windows(model)
    small = halka.quantize(model, [data], weights="int4", target="gguf")
    assert model.training and all(torch.equal(x, before[name]) for name, x in model.state_dict().items())
    rounded = halka.quantize(model.eval(), weights="q4_0", target="gguf")
    assert divergence(small, model, unseen) < 0.8 * divergence(rounded, model, unseen)

    tied = stores_of(small.get_input_embeddings())["weight"] is small.lm_head.store
    assert tied == model.config.tie_word_embeddings and small.lm_head.store.kind.name == "q8_0"
    halka.save(small, tmp_path)
    loaded, prompt = halka.load(tmp_path), unseen[:1, :5]
    assert torch.equal(loaded(unseen).logits, copy.deepcopy(small)(unseen).logits)
    text = loaded.generate(prompt, max_new_tokens=6, min_new_tokens=6, do_sample=False)
    assert torch.equal(small(text[:, :-1]).logits.argmax(-1)[:, 4:], text[:, 5:])


@pytest.mark.parametrize("family", ["llama", "granite"])
def test_estimated_error_is_near_the_measured_divergence(family, tmp_path):
    model = decoder_model(family)
    run = solver(model, tmp_path, windows(model, 24))
    small = run.by_recipe()
    estimate = sum(each["kl"] for each in manifest_of(small).diagnosis.values())
    assert divergence(small, model, windows(model)) == pytest.approx(estimate, rel=0.35)


def test_a_sink_token_a_thousand_times_larger_does_no_harm():
    model = decoder_model("mistral")
    data, unseen = windows(model, 8, 128), windows(model)
    data[:, 7] = unseen[:, 7] = 5
    calm = divergence(halka.quantize(model, [data], weights="q4_0", target="gguf"), model, unseen)
    model.model.embed_tokens.weight.data[5] *= 3000
    assert find_sinks(model.model.embed_tokens(data[0])).nonzero()[:2, 0].tolist() == [0, 7]
    assert (
        divergence(halka.quantize(model, [data], weights="q4_0", target="gguf"), model, unseen) < 1.2 * calm
    )


@pytest.mark.parametrize(("module", "name"), [(BlockSensitivity, "findings"), (BlockSolver, "stored")])
def test_a_killed_run_resumes_at_its_last_block(module, name, tmp_path, monkeypatch, in_float32):
    model = decoder_model(num_hidden_layers=3, hidden_size=32, intermediate_size=32)
    data, calls, work = windows(model, 2), [], getattr(module, name)

    def counted(*arguments):
        calls.append(name)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return work(*arguments)

    def solved(folder):
        return solver(model, tmp_path / folder, data).by_recipe().state_dict()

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


def test_on_windows_the_result_does_not_map_the_files_that_it_was_solved_in(tmp_path, monkeypatch):
    monkeypatch.setattr("halka.quantization.decoder.stage.sys", SimpleNamespace(platform="win32"))
    model = decoder_model(num_hidden_layers=1, hidden_size=32, intermediate_size=32)
    small = solver(model, tmp_path, windows(model, 1)).by_recipe()
    before = copy.deepcopy(small.state_dict())
    for file in tmp_path.rglob("*.safetensors"):
        file.write_bytes(bytes(file.stat().st_size))
    torch.testing.assert_close(small.state_dict(), before, rtol=0, atol=0)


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
    index = json.loads((folder / "model.safetensors.index.json").read_bytes())
    shard = folder / index["weight_map"]["model.norm.weight"]
    save_file({name: x.clone() for name, x in load_file(shard).items() if name != "model.norm.weight"}, shard)
    with pytest.raises(ModelError, match=r"no weights that fit model\.norm\.weight"):
        load_decoder(folder, False)
    shard.write_bytes(shard.read_bytes()[:-9])
    with pytest.raises(ModelError, match=f"{shard.name} is missing, truncated"):
        load_decoder(folder, False)


def test_tuning_gains_on_plain_rounding_and_a_time_limit_settles_its_steps(in_float32):
    model = decoder_model(num_hidden_layers=1, intermediate_size=64)
    data, unseen = windows(model, 16, 32) % 16, windows(model) % 16  # few tokens, so that it sees them all
    recipe = {"steps": [{"quantize": {"weights": "q4_0", "method": "round"}}]}
    plain = halka.quantize(model, [data], recipe=halka.Recipe.load(recipe), target="gguf")
    with within(3600):
        tuned = halka.quantize(model, [data], recipe=halka.Recipe.load(recipe), target="gguf")
    assert divergence(tuned, model, unseen) < 0.9 * divergence(plain, model, unseen)
    assert "tune" not in manifest_of(plain).recipe["steps"][0]["quantize"]
    assert manifest_of(tuned).recipe["steps"][0]["quantize"]["tune"] == [256]
    again = halka.quantize(model, [data], recipe=halka.Recipe.load(manifest_of(tuned).recipe), target="gguf")
    assert torch.equal(again(unseen).logits, tuned(unseen).logits)


@pytest.mark.parametrize(("queries", "keys"), [(150, 150), (1, 37)])
def test_attention_in_bfloat16_is_pytorchs(queries, keys):
    q, k, v = torch.randn(2, 6, queries, 16), torch.randn(2, 2, keys, 16), torch.randn(2, 2, keys, 16)
    options = {"is_causal": queries > 1, "enable_gqa": True, "scale": 0.2}
    with in_bfloat16(torch.device("cpu"), True):
        found = F.scaled_dot_product_attention(q, k, v, **options)
    torch.testing.assert_close(
        found.float(), F.scaled_dot_product_attention(q, k, v, **options), atol=0.03, rtol=0
    )


def test_a_model_that_bfloat16_ruins_is_calibrated_in_float32(monkeypatch):
    monkeypatch.setattr("halka.decoders.streaming.has_bfloat16", lambda _: True)
    model, window = decoder_model("qwen2", num_hidden_layers=1), torch.arange(3, 35)
    with torch.no_grad():
        assert Streamed(Decoder(model)).suits_bfloat16(window)
        model.model.layers[0].self_attn.v_proj.bias += 1e4  # which the next layer takes out again
        output = model.model.layers[0].self_attn.o_proj
        output.weight -= output.weight.mean(1, keepdim=True)
        assert not Streamed(Decoder(model)).suits_bfloat16(window)
