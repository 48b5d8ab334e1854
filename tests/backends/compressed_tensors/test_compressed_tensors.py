"""The folders in transformers, with the compressed-tensors library."""

import json
import subprocess
import sys

import pytest
import torch
import transformers
from commands import refusal, run_json
from safetensors.torch import load_file, save_file
from tiny_decoders import save_decoder, text

import halka
from halka.backends.compressed_tensors import backend
from halka.errors import HalkaError

TOKENS = torch.arange(20, 40)[None]
WITHOUT_HALKA = """
import gc; gc.disable()
import sys, torch, transformers
from safetensors.torch import save_file
sys.modules["halka"] = None
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
save_file({"logits": model(torch.arange(20, 40)[None]).logits.float()}, sys.argv[2])
"""


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("compressed-tensors")
    save_decoder(home / "llama", num_hidden_layers=1, intermediate_size=128)
    (home / "text.txt").write_text(text(500), encoding="utf-8")
    return home


def compressed(home, out, recipe, model="llama"):
    options = {"target": "compressed-tensors", "recipe": recipe, "seq_len": 128, "out": out}
    return halka.compress(home / model, home / "text.txt", **options)


def settings(out):
    return json.loads((out / "config.json").read_bytes())["quantization_config"]


def test_transformers_opens_w4a16_without_halka_and_halka_opens_it_too(home, tmp_path):
    result, out = compressed(home, tmp_path / "out", "int4-weights"), tmp_path / "out"
    subprocess.run([sys.executable, "-c", WITHOUT_HALKA, out, tmp_path / "found"], check=True)
    logits = halka.load(out)(TOKENS).logits
    assert torch.equal(logits, result.model(TOKENS).logits)
    torch.testing.assert_close(load_file(tmp_path / "found")["logits"], logits, atol=0.15, rtol=0)
    assert (
        result.report.compressed.bytes
        == (out / "model.safetensors").stat().st_size
        < 0.7 * result.report.original.bytes
    )
    index = json.loads((out / "model.safetensors.index.json").read_bytes())["weight_map"]
    assert index == dict.fromkeys(load_file(out / "model.safetensors"), "model.safetensors")

    found = run_json(
        "evaluate", out, "--against", home / "llama", "--data", home / "text.txt", "--seq-len", 64
    )
    assert 0 < found["agreement"]["kl"] < 0.1
    assert run_json("predict", out, "the river")["predictions"][0]["continuation"]
    assert "vllm bench" in refusal("bench", out)


def test_a_model_that_bfloat16_would_ruin_is_written_in_float16(home, tmp_path):
    folder = save_decoder(home / "offset", "neox", num_hidden_layers=1)
    original = transformers.AutoModelForCausalLM.from_pretrained(folder)
    original.gpt_neox.layers[0].mlp.dense_4h_to_h.bias.data.fill_(256)  # which the last norm takes off
    original.save_pretrained(folder)
    compressed(home, tmp_path / "out", "int8-weights", "offset")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert loaded.dtype == torch.float16
    assert (loaded(TOKENS).logits - original(TOKENS).logits).std() < 0.2


@pytest.mark.parametrize(
    ("recipe", "preset", "most_kl"),
    [(None, "W8A8", 0.002), ("int8-weights", "W8A16", 0.001), ("fp8", "FP8_DYNAMIC", 0.02)],
)
def test_the_recipes_are_the_librarys_own_schemes(home, tmp_path, recipe, preset, most_kl):
    from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme

    report = compressed(home, tmp_path, recipe).report
    [ours] = QuantizationConfig.model_validate(settings(tmp_path)).config_groups.values()
    theirs = preset_name_to_scheme(preset, ["Linear"])
    for part in ("weights", "input_activations"):
        keys = {"num_bits", "type", "symmetric", "dynamic"} | ({"strategy"} if preset != "W8A16" else set())
        found, expected = (
            getattr(x, part) and getattr(x, part).model_dump(include=keys) for x in (ours, theirs)
        )
        assert found == expected
    assert 0 < report.quality.agreement["kl"] < most_kl


def test_experts_are_compressed_under_the_names_that_their_family_is_saved_with(home, tmp_path):
    save_decoder(home / "mixtral", "mixtral", num_hidden_layers=1, intermediate_size=64)
    report = compressed(home, tmp_path, "int8", "mixtral").report
    stored = load_file(tmp_path / "model.safetensors")
    assert stored["model.layers.0.block_sparse_moe.experts.3.w3.weight_packed"].shape == (64, 16)
    assert stored["model.layers.0.self_attn.q_proj.weight"].dtype == torch.int8
    assert any(name.endswith("gate") for name in settings(tmp_path)["ignore"]) and report.export_error < 0.2


def test_a_pruned_model_with_layers_in_other_formats_loads(home, tmp_path):
    step = {"weights": "int4", "skip": "*o_proj", "overrides": [{"layers": "*down_proj", "weights": "int8"}]}
    steps = [{"prune": {"structure": "neurons", "amount": 0.5}}, {"quantize": step}]
    result = compressed(home, tmp_path, {"steps": steps})
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert model.config.intermediate_size == 64 and len(settings(tmp_path)["config_groups"]) == 2
    torch.testing.assert_close(model(TOKENS).logits.float(), result.model(TOKENS).logits, atol=0.15, rtol=0)


def test_one_changed_code_is_caught(home, tmp_path, monkeypatch):
    def damaged(tensors, *rest):
        tensors["model.layers.0.mlp.up_proj.weight_packed"][5, 1] ^= 1
        save_file(tensors, *rest)

    monkeypatch.setattr(backend, "save_file", damaged)
    with pytest.raises(HalkaError, match=r"does not get the model's values in \S+up_proj"):
        compressed(home, tmp_path, "int4-weights")


def test_what_vllm_cannot_run_is_refused_before_calibration(home, tmp_path, monkeypatch):
    monkeypatch.setattr("halka.quantization.decoder.run.measure_blocks", None)
    save_decoder(home / "gpt2", "gpt2", num_hidden_layers=1)
    for recipe, model, message in [
        ("int4-dynamic", "llama", "no kernel for int4.*int4-weights"),
        ("q4_0", "llama", "none of GGUF's types"),
        ("fp16", "llama", "nothing is quantized"),
        ({"steps": [{"quantize": {"weights": "int4", "skip": "*k_proj"}}]}, "llama", "k_proj' as one"),
        (
            {"steps": [{"quantize": {"weights": {"name": "int4", "group_size": 128}}}]},
            "llama",
            "no whole groups of 128",
        ),
        ("int8", "gpt2", "Conv1D"),
    ]:
        with pytest.raises(HalkaError, match=message):
            compressed(home, tmp_path, recipe, model)
    with pytest.raises(HalkaError, match="takes no budget"):
        halka.compress(home / "llama", target="compressed-tensors", max_size="1MB")


def test_a_model_that_reads_a_layers_weight_is_refused_at_once(tmp_path):
    config = transformers.MambaConfig(vocab_size=64, hidden_size=32, num_hidden_layers=1, use_cache=False)
    model, data = transformers.MambaForCausalLM(config), [torch.randint(64, (2, 32))]
    with pytest.raises(HalkaError, match=r"reads the weight of .*dt_proj"):
        halka.compress(model, data, target="compressed-tensors", recipe="int8-weights", out=tmp_path)
