"""A family that halka has no row for, from a file that is built here as llama.cpp's converter would."""

import subprocess

import gguf
import pytest
import torch
from commands import refusal, run_json
from tiny_decoders import decoder_model, save_decoder, text, tokenizer, write

import halka
from halka.backends.gguf.layout import block_types
from halka.backends.gguf.llama_cpp import LlamaCpp
from halka.backends.gguf.template import Template
from halka.backends.gguf.vocabulary import vocabulary_of
from halka.decoders import Decoder
from halka.errors import HalkaError

LLAMA = LlamaCpp.find()
needs_llama = pytest.mark.skipif(LLAMA is None, reason="llama.cpp is not installed")
ONE_BLOCK = {"num_hidden_layers": 1, "intermediate_size": 64}
OUTER = {"token_embd": "gpt_neox.embed_in", "output_norm": "gpt_neox.final_layer_norm"}
INNER = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attn_output": "attention.dense",
}
INNER |= {
    "attn_qkv": "attention.query_key_value",
    "ffn_up": "mlp.dense_h_to_4h",
    "ffn_down": "mlp.dense_4h_to_h",
}


def neox_template(path, model, change=lambda tensors: None, rotated=4, **split):
    """transformers has each head's query, key and value together, and llama.cpp all queries first."""
    layers = {name: model.get_submodule(each) for name, each in OUTER.items()}
    layers["output"] = model.get_output_embeddings()
    layers |= {f"blk.0.{name}": model.gpt_neox.layers[0].get_submodule(each) for name, each in INNER.items()}
    tensors = {
        f"{name}.{part}": x.detach() for name, layer in layers.items() for part, x in layer.named_parameters()
    }
    for name in ("blk.0.attn_qkv.weight", "blk.0.attn_qkv.bias"):
        tensors[name] = tensors[name].unflatten(0, (4, 3, 16)).transpose(0, 1).flatten(0, 2)
    change(tensors)
    writer = gguf.GGUFWriter(path, "gptneox", **split)
    writer.add_name("From the publisher")
    writer.add_context_length(512)
    writer.add_embedding_length(64)
    writer.add_block_count(1)
    writer.add_feed_forward_length(64)
    writer.add_head_count(4)
    writer.add_rope_dimension_count(rotated)
    writer.add_parallel_residual(True)
    writer.add_layer_norm_eps(model.config.layer_norm_eps)
    vocabulary_of(tokenizer("gpt-2"), Decoder(model)).add_to(writer)
    for name, x in tensors.items():
        writer.add_tensor(name, (x.half() if x.ndim == 2 else x).contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("template")
    save_decoder(home / "neox", "neox", **ONE_BLOCK)
    (home / "text.txt").write_text(text(500), encoding="utf-8")
    return home


@needs_llama
def test_a_split_template_gives_its_metadata_and_layout_to_halkas_solution(home, tmp_path):
    neox_template(
        tmp_path / "f16.gguf", decoder_model("neox", **ONE_BLOCK), split_max_tensors=6, small_first_shard=True
    )
    parts = sorted(tmp_path.glob("f16-*.gguf"))
    options = "--data", home / "text.txt", "--seq-len", 64, "--target", "gguf", "--max-size", "80kB"
    report = run_json("compress", home / "neox", *options, "--template", parts[1], "--out", tmp_path / "out")
    assert len(parts) > 2 and report["gguf"]["verified"] and report["gguf"]["runtime_kl"] < 0.002
    assert 78_000 < report["compressed"]["bytes"] <= 80_000 and report["quality"]["agreement"]["kl"] < 0.05
    written = gguf.GGUFReader(tmp_path / "out/model.gguf")
    assert (
        written.fields["general.name"].contents() == "From the publisher"
        and "split.count" not in written.fields
    )
    assert [x.name for x in written.tensors] == [
        x.name for part in parts for x in gguf.GGUFReader(part).tensors
    ]


@needs_llama
def test_norms_that_cannot_be_told_apart_are_left_as_they_are(tmp_path):
    model = decoder_model("neox", **ONE_BLOCK)
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.data.fill_(name.endswith("weight"))
    model.save_pretrained(tmp_path / "model")
    tokenizer("gpt-2").save_pretrained(tmp_path / "model")
    template, data = neox_template(tmp_path / "f16.gguf", model), [torch.randint(500, (6, 64))]
    result = halka.compress(tmp_path / "model", data, target="gguf", recipe="q4_0", template=template)
    assert result.report.gguf.runtime_kl < 0.002
    assert set(block_types(Decoder(result.model)).values()) == {"q4_0", "q8_0"}


@pytest.mark.parametrize("family", ["gemma3", "mixtral", "olmo2"])
def test_values_alone_show_offsets_permuted_heads_stacks_and_copies(family, tmp_path):
    from halka.backends.gguf.arrange import arrange

    decoder = Decoder(decoder_model(family, tie_word_embeddings=True))
    found = Template(write(tmp_path, decoder.model, family)).layout(decoder)

    def told(entry):
        return entry.name, entry.shape, entry.sources, entry.rows is None or entry.rows.tolist(), entry.offset

    assert list(map(told, found.entries)) == list(map(told, arrange(decoder).entries)) and not found.pinned


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda x: x.update({"blk.0.ffn_up.weight": x["blk.0.ffn_up.weight"] * 2}),
            r"template's blk\.0\.ffn_up\.weight",
        ),
        (lambda x: x.update({"blk.0.ffn_norm.bias": torch.rand(64)}), r"template's blk\.0\.ffn_norm\.bias"),
        (
            lambda x: x.pop("blk.0.attn_output.weight"),
            r"model's gpt_neox\.layers\.0\.attention\.dense\.weight",
        ),
    ],
)
def test_a_tensor_without_a_match_is_named_before_calibration(home, tmp_path, monkeypatch, change, message):
    monkeypatch.setattr("halka.pipeline.opening.own_windows", None)
    template = neox_template(tmp_path / "f16.gguf", decoder_model("neox", **ONE_BLOCK), change)
    with pytest.raises(HalkaError, match=message):
        halka.compress(home / "neox", target="gguf", template=template)


@needs_llama
def test_templates_that_will_not_do_are_refused(home, tmp_path, monkeypatch):
    monkeypatch.setattr("halka.pipeline.opening.own_windows", None)
    model, out = decoder_model("neox", **ONE_BLOCK), ("--out", tmp_path / "out")
    assert "--template" in refusal("compress", home / "neox", "--target", "gguf", *out)
    whole, rounded = neox_template(tmp_path / "f16.gguf", model), tmp_path / "q8.gguf"
    subprocess.run(
        [LLAMA.folder / "llama-quantize", whole, rounded, "q8_0", "1"], check=True, capture_output=True
    )
    (tmp_path / "cut.gguf").write_bytes(whole.read_bytes()[:-500])
    for options, message in [
        (
            {"template": neox_template(tmp_path / "rope.gguf", model, rotated=16)},
            "does not work as this model",
        ),
        ({"template": rounded}, "in Q8_0. Give the unquantized"),
        ({"template": tmp_path / "cut.gguf"}, "truncated"),
        ({"template": tmp_path / "x-00001-of-00002.gguf"}, "missing"),
        ({"template": whole, "target": "onnx"}, "for the target gguf"),
        (
            {"template": whole, "recipe": {"steps": [{"prune": {"structure": "layers", "amount": 0.5}}]}},
            "only quantize",
        ),
    ]:
        with pytest.raises(HalkaError, match=message):
            halka.compress(home / "neox", **{"target": "gguf"} | options)
