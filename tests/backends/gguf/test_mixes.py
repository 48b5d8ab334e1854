"""llama.cpp's mixes by name, the types of 2 and 3 bits, and speed as a budget."""

import subprocess

import numpy as np
import pytest
import torch
from tiny_decoders import decoder_model, save_decoder, text, write

import halka
from halka.backends.gguf.arrange import arrange
from halka.backends.gguf.header import read_header
from halka.backends.gguf.layout import block_types
from halka.backends.gguf.llama_cpp import LlamaCpp
from halka.backends.gguf.mixes import mix_types
from halka.backends.gguf.runner import GgufRunner
from halka.backends.gguf.timing import measure_products
from halka.backends.runner import Speed
from halka.backends.timing import Product
from halka.decoders import Decoder
from halka.errors import BudgetError
from halka.spec.blocks import MIXES

LLAMA = LlamaCpp.find()
needs_llama = pytest.mark.skipif(LLAMA is None, reason="llama.cpp is not installed")


@pytest.fixture(autouse=True)
def few_rows_tried(monkeypatch):
    monkeypatch.setattr("halka.quantization.decoder.type_errors._WEIGHTS_TRIED", 2**11)


def types_in(file):
    return {name: x.type.name.lower() for name, x in read_header(file).tensors.items() if len(x.shape) > 1}


@needs_llama
@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", {"num_key_value_heads": 1, "intermediate_size": 96}),
        ("gpt2", {"tie_word_embeddings": False}),
        ("mixtral", {"num_local_experts": 8, "intermediate_size": 32}),
    ],
)
def test_no_mix_is_larger_than_llama_quantizes_own(family, config, tmp_path):
    model = decoder_model(family, hidden_size=256, num_hidden_layers=8, **config)
    file, layout = write(tmp_path, model, family), arrange(Decoder(model))
    for name in MIXES:
        command = [LLAMA.folder / "llama-quantize", "--dry-run", file, name]
        [line] = (
            x
            for x in subprocess.run(command, capture_output=True, encoding="utf-8").stderr.splitlines()
            if "quant size" in x
        )
        theirs, ours = (
            float(line.split("=")[1].split()[0]),
            layout.footprint.total(mix_types(layout, name)) / 2**20,
        )
        assert 0.8 * theirs < ours < theirs + 0.006, name  # it prints hundredths of a MiB


@needs_llama
def test_a_mix_by_name_is_no_larger_than_llama_quantizes_file_and_closer_to_the_original(tmp_path):
    sizes = {"hidden_size": 256, "num_hidden_layers": 1}
    folder, data = save_decoder(tmp_path / "model", **sizes), [torch.randint(500, (12, 128))]
    result = halka.compress(folder, data, target="gguf", recipe="Q3_K_M", out=tmp_path / "out")
    model, theirs = decoder_model(**sizes), tmp_path / "theirs.gguf"
    original = write(tmp_path, model, title="model")
    subprocess.run(
        [LLAMA.folder / "llama-quantize", original, theirs, "q3_k_m", "1"], check=True, capture_output=True
    )
    assert 0.97 * theirs.stat().st_size < result.report.compressed.bytes <= theirs.stat().st_size
    windows = list(torch.randint(500, (4, 64)))
    ours, peers = (
        LLAMA.compare(
            file, windows, lambda each, at: (model(x[None]).logits[0, at:] for x in each), 1
        ).kl.mean()
        for file in (tmp_path / "out/model.gguf", theirs)
    )
    assert ours < 0.8 * peers and result.recipe.steps[0].quantize.mix == "q3_k_m"


def test_two_bits_pad_narrow_rows_where_that_is_smaller_and_todays_names_do_not():
    model = decoder_model(hidden_size=224, intermediate_size=480, num_hidden_layers=1)
    for weights, expected in (("iq2_xs", "iq2_xs"), ("q3_k", "iq4_nl")):
        types = block_types(Decoder(halka.quantize(model, weights=weights, target="gguf")))
        assert {types[f"model.layers.0.mlp.{name}_proj"] for name in ("up", "down")} == {expected}
        assert types["model.layers.0.self_attn.o_proj"] == "iq4_nl"  # the heads cannot be padded
    small = halka.quantize(
        decoder_model(intermediate_size=64, num_hidden_layers=1), weights="q2_k", target="gguf"
    )
    assert set(block_types(Decoder(small)).values()) == {"iq4_nl", "q8_0"}


def test_a_size_below_four_bits_pads_and_its_recipe_and_checkpoint_give_the_same_file(tmp_path):
    folder = save_decoder(tmp_path / "model", hidden_size=224, intermediate_size=224, num_hidden_layers=1)
    options = {"data": [torch.randint(500, (4, 128))], "target": "gguf", "checkpoint": tmp_path / "state"}
    result = halka.compress(folder, max_size="200kB", out=tmp_path / "out", **options)
    file = tmp_path / "out/model.gguf"
    assert 195_000 < file.stat().st_size <= 200_000 and result.report.gguf.verified == bool(LLAMA)
    assert any(kind.startswith(("iq2", "iq3")) for kind in types_in(file).values())
    assert any("padded with zeros to 256" in note for note in result.report.notes)
    halka.compress(folder, recipe=tmp_path / "out/recipe.yaml", out=tmp_path / "again", **options)
    assert (tmp_path / "again/model.gguf").read_bytes() == file.read_bytes()
    tokens = torch.arange(9)[None]
    assert torch.equal(halka.load(tmp_path / "out")(tokens).logits, result.model(tokens).logits)


@needs_llama
def test_each_type_is_timed_in_llama_cpp():
    small, large = (Product("dynamic", 256, rows, (1,), weights="iq2_xxs") for rows in (3328, 12 * 3328))
    times = measure_products(LLAMA, 1, [small, large, small._replace(weights="f16")])
    assert times[1] > 3 * times[0] > 0 < times[2]


@needs_llama
def test_a_speedup_gets_the_most_accurate_mix_that_is_so_fast(tmp_path, monkeypatch):
    """On a made-up machine, whose time for each weight is known."""
    costs = {"f16": 4, "q8_0": 3, "q4_0": 1}

    def speed(runner, prompt_tokens):
        tensors = runner._header.tensors.values()
        ms = (
            sum(costs.get(x.type.name.lower(), 2.5) * np.prod(x.shape) for x in tensors if len(x.shape) > 1)
            / 1e5
        )
        return Speed(1, 1000 / (0.2 + ms), None, None)

    def products(llama, threads, asked):
        return [costs.get(each.weights, 2.5) * each.work / 1e5 for each in asked]

    monkeypatch.setenv("HALKA_CACHE", str(tmp_path))
    monkeypatch.setattr(GgufRunner, "speed", speed)
    monkeypatch.setattr("halka.backends.gguf.backend.measure_products", products)
    folder = save_decoder(tmp_path / "model", num_hidden_layers=1)
    (tmp_path / "text.txt").write_text(text(500), encoding="utf-8")
    options = {
        "data": tmp_path / "text.txt",
        "seq_len": 64,
        "target": "gguf",
        "checkpoint": tmp_path / "state",
    }
    free, fast = (halka.compress(folder, max_size="90kB", speedup=x, **options).report for x in (None, 2.3))
    assert free.speedup < 2.3 <= fast.speedup < 2.7 and fast.compressed.bytes <= 90_000
    assert fast.search.met and len(fast.search.rungs) == 1
    assert (
        free.gguf.estimated_kl < fast.gguf.estimated_kl
        and "q4_0" in fast.gguf.types
        and "The trade" in str(fast)
    )
    monkeypatch.setattr("halka.quantization.decoder.run.measure_blocks", None)
    with pytest.raises(BudgetError, match=r"fastest GGUF file of this model generates 3\.\d\d×"):
        halka.compress(folder, speedup=9, **options)
