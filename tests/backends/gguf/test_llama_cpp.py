"""Files in the real llama.cpp, against transformers."""

import subprocess
import sys
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from tiny_decoders import FAMILIES, decoder_model, layout_of, matrices, narrow, pack, text, tokenizer, write

from halka.backends.gguf import divergence, families, programs, verify
from halka.backends.gguf.header import read_header
from halka.backends.gguf.llama_cpp import LlamaCpp
from halka.backends.gguf.runner import GgufRunner
from halka.backends.gguf.verify import verify_gguf
from halka.backends.memory import status_bytes
from halka.deadline import OutOfTime, within
from halka.errors import DataError, ExportError
from halka.measure.programs import time_programs
from halka.numerics.block_bytes import from_bytes, to_bytes
from halka.numerics.blocks import BLOCK_TYPES

LLAMA = LlamaCpp.find()
pytestmark = pytest.mark.skipif(LLAMA is None, reason="llama.cpp is not installed")
LONG = {"rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 64}
ROPES = {
    "theta": {"rope_type": "default", "rope_theta": 50.0},
    "linear": {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0},
    "llama3": LONG | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    "yarn": LONG | {"rope_type": "yarn"},
    "yarn with a gain": LONG | {"rope_type": "yarn", "attention_factor": 0.9},
}
LONGROPE = {"rope_type": "longrope", "rope_theta": 100.0, "partial_rotary_factor": 0.5}
LONGROPE |= {"short_factor": [1.0, 1.5, 2.0, 3.0], "long_factor": [2.0, 4.0, 8.0, 16.0]}


def windows_for(family, count=2, length=64):
    tokens = tokenizer(FAMILIES[family][1]).encode(text(count * length, 1))
    return list(torch.tensor(tokens[: count * length]).view(count, length))


def logits_of(model):
    model.set_attn_implementation("eager")  # the others leave out Gemma 2's cap on the scores
    return lambda windows, start: (model(window[None]).logits[0, start:] for window in windows)


def verdict_on(file, model, family="llama"):
    return verify_gguf(file, layout_of(model), tokenizer(FAMILIES[family][1]), windows_for(family), LLAMA, 1)


@pytest.mark.parametrize(
    ("family", "config"),
    [
        *((family, {}) for family in FAMILIES),
        ("llama", {"head_dim": 32, "attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False}),
        ("qwen2", {"tie_word_embeddings": True, "vocab_size": 515}),
        ("qwen3", {"tie_word_embeddings": False, "rope_parameters": ROPES["yarn"]}),
        ("gpt2", {"tie_word_embeddings": False, "max_position_embeddings": 64}),
        (
            "gemma3",
            {"rope_parameters": {"full_attention": ROPES["linear"], "sliding_attention": ROPES["theta"]}},
        ),
        ("gemma2", {"attn_logit_softcapping": None, "final_logit_softcapping": None}),
        (
            "phi3",
            {
                "rope_parameters": LONGROPE,
                "max_position_embeddings": 4096,
                "original_max_position_embeddings": 512,
            },
        ),
        ("smollm3", {"num_hidden_layers": 4}),
        ("olmo2", {"tie_word_embeddings": True}),
        *(("llama", {"rope_parameters": rope}) for rope in ROPES.values()),
    ],
    ids=str,
)
def test_logits_are_those_of_transformers(tmp_path, family, config):
    model = decoder_model(family, **config)
    found = LLAMA.compare(write(tmp_path, model, family), windows_for(family), logits_of(model), 1)
    assert found.kl.mean() < 1e-4
    assert found.loss.mean().item() == pytest.approx(found.reference_loss.mean().item(), abs=2e-3)


@pytest.mark.parametrize("family", ["mistral", "gpt2", "mixtral"])
def test_every_block_type_is_verified(tmp_path, family):
    few = {"num_local_experts": 2} if family == "mixtral" else {}
    model = decoder_model(family, hidden_size=256, num_hidden_layers=4 if family == "gpt2" else 3, **few)
    types = dict(zip(matrices(model), [*BLOCK_TYPES] * 2, strict=False))
    assert set(types.values()) == BLOCK_TYPES.keys()
    verdict = verdict_on(write(tmp_path, pack(model, types), family), model, family)
    assert 0 < verdict.kl < verify._LARGEST_KL / (1 if few else 4)


def test_blocks_of_different_widths_are_padded(tmp_path):
    model = decoder_model(intermediate_size=288, num_hidden_layers=3, mlp_bias=True)
    del model.model.layers[2]
    pack(
        narrow(model, 0, 256), {"blk.0.ffn_down": "q4_k", "blk.0.ffn_up": "iq4_nl", "blk.1.ffn_down": "q5_1"}
    )
    assert "256 to 288 were padded with zeros to 512" in layout_of(model).notes[0]
    assert verdict_on(write(tmp_path, model), model).kl >= 0


@pytest.mark.parametrize("family", FAMILIES)
def test_rows_that_are_padded_to_whole_blocks_leave_the_logits_as_they_were(tmp_path, family):
    sizes = {"moe_intermediate_size" if family == "qwen3_moe" else "intermediate_size": 160}
    model = decoder_model(family, hidden_size=128, **sizes)
    names = [name for name in matrices(model) if name.startswith("blk.1.ffn_down")]
    if widens := families.FAMILIES[type(model).__name__].widens:
        names += ["token_embd", "blk.0.attn_k"]
    file = write(tmp_path, pack(model, dict(zip(names, ("iq3_s", "q6_k", "q2_k"), strict=False))), family)
    assert read_header(file).tensors[f"{names[0]}.weight"].shape[-2:] == (256 if widens else 128, 256)
    kl = LLAMA.compare(file, windows_for(family), logits_of(model), 1).kl
    assert kl.min() < 1e-3 and kl.max() < 0.01  # rounded activations may send a token to another expert


def test_a_wrong_order_of_rows_is_caught(tmp_path, monkeypatch):
    wrong = replace(families.FAMILIES["LlamaForCausalLM"], interleaves=False)
    monkeypatch.setitem(families.FAMILIES, "LlamaForCausalLM", wrong)
    model = pack(decoder_model(), {"blk.0.attn_q": "q4_0"})
    with pytest.raises(ExportError, match="does not compute what the model does"):
        verdict_on(write(tmp_path, model), model)


def test_what_rounding_does_to_outliers_is_a_note(tmp_path):
    model = decoder_model("gpt2", hidden_size=256, tie_word_embeddings=False)
    model.transformer.ln_f.bias.data[0] = 200
    pack(model, {"output": "q6_k"})
    blocks = from_bytes(model.lm_head.store.data, BLOCK_TYPES["q6_k"])
    blocks.codes[:, 0] = blocks.kind.zero  # the outlier itself changes no logit
    model.lm_head.store.data = to_bytes(blocks)
    verdict = verdict_on(write(tmp_path, model, "gpt2"), model, "gpt2")
    assert verdict.kl > verify._LARGEST_KL
    assert "rounds activations" in verdict.notes[0]


def test_a_wrong_vocabulary_is_caught(tmp_path):
    model = decoder_model()
    with pytest.raises(ExportError, match="does not tokenize as"):
        verdict_on(write(tmp_path, model, "mistral"), model, "llama")


def test_a_file_is_verified_without_data(tmp_path):
    model = decoder_model("gpt2", max_position_embeddings=32)
    verdict = verify_gguf(write(tmp_path, model, "gpt2"), layout_of(model), tokenizer("gpt-2"), [], LLAMA, 1)
    assert verdict.kl <= verify._LARGEST_KL


@pytest.mark.parametrize(("count", "length"), [(1, 3), (1, 16), (5, 51)])
def test_a_comparison_has_the_figures_that_pytorch_gives(tmp_path, monkeypatch, count, length):
    monkeypatch.setattr(divergence, "_LARGEST_FILE", 60_000)  # two of the longest windows
    model, other = decoder_model(), narrow(decoder_model(), 1, 128)
    file, windows = write(tmp_path, model), windows_for("llama", count, length)
    tokens = torch.stack(windows)
    tokens[:, 0] = model.config.bos_token_id
    own, reference = (x(tokens).logits[:, length // 2 : -1].flatten(0, 1).detach() for x in (model, other))
    targets = tokens[:, length // 2 + 1 :].flatten()
    kl = F.kl_div(own.log_softmax(1), reference.softmax(1), reduction="batchmean")
    same = (own.argmax(1) == reference.argmax(1)).float().mean()

    found = LLAMA.compare(file, windows, logits_of(other), 1)
    assert found.tokens * len(windows) == len(targets)
    for loss, logits, tolerance in ((found.loss, own, 0.01), (found.reference_loss, reference, 1e-4)):
        each = F.cross_entropy(logits, targets, reduction="none").view(len(windows), -1).mean(1)
        assert loss.tolist() == pytest.approx(each.tolist(), abs=tolerance)
    assert found.kl.mean() == pytest.approx(kl.item(), rel=0.02)
    assert found.same_top.mean() == pytest.approx(same.item(), abs=0.01)
    alone = LLAMA.compare(file, windows, None, 1)
    assert torch.equal(alone.loss, found.loss) and alone.kl is None


@pytest.mark.parametrize("lengths", [[], [2], [16, 17], [513]])
def test_windows_that_cannot_be_scored_are_refused(tmp_path, lengths):
    with pytest.raises(DataError, match="one length, from 3 to 512"):
        LLAMA.compare(write(tmp_path, decoder_model()), [torch.ones(n).long() for n in lengths], None, 1)


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_generation_is_greedy(tmp_path, family):
    model, words = decoder_model(family), tokenizer(FAMILIES[family][1])
    prompt = "<|im_start|>user\nthe \\n river<|im_end|>\n"
    tokens = torch.tensor([words.encode(prompt)])
    expected = model.generate(tokens, max_new_tokens=6, do_sample=False)[0, tokens.shape[1] :]
    assert LLAMA.generate(write(tmp_path, model, family), prompt, 6, 1) == words.decode(expected)


def test_generation_stops_at_an_end_token_and_at_the_end_of_the_context(tmp_path):
    model, words = decoder_model("gpt2", max_position_embeddings=16), tokenizer("gpt-2")
    file, tokens = write(tmp_path, model, "gpt2"), torch.tensor([words.encode("the river")])
    expected = model.generate(tokens, max_length=16, do_sample=False)[0, tokens.shape[1] :]
    assert LLAMA.generate(file, "the river", 100, 1) == words.decode(expected)
    with pytest.raises(DataError, match="takes 1 to 12"):
        LLAMA.generate(file, text(20), 1, 1)
    model.generation_config.eos_token_id = int(expected[0])
    assert LLAMA.generate(write(tmp_path, model, "gpt2"), "the river", 100, 1) == words.decode(expected[:1])


def test_speed_and_memory_are_each_files_own(tmp_path):
    small = write(tmp_path / "a, b", decoder_model("gpt2", max_position_embeddings=64), "gpt2")
    large = write(tmp_path, decoder_model(hidden_size=256, intermediate_size=4096))
    fast, slow = time_programs([GgufRunner(file, 1) for file in (small, large)], 128, rounds=2)
    # The small file's prompt is mostly a fixed cost, so its rate is not compared.
    assert (
        fast.tokens_per_second.prompt > 0
        and slow.tokens_per_second.prompt > slow.tokens_per_second.generation
    )
    assert 0 < fast.latency.low_ms < slow.latency.low_ms <= slow.latency.high_ms
    if status_bytes("VmHWM"):
        assert large.stat().st_size < slow.peak_memory_bytes < status_bytes("VmHWM")


def test_the_child_does_not_outlive_an_interruption(tmp_path, monkeypatch):
    file, children, start = write(tmp_path, decoder_model()), [], subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda *a, **k: children.append(start(*a, **k)) or children[-1])
    with pytest.raises(OutOfTime), within(0.05):
        programs.run(LLAMA.folder, "llama-bench", "-m", file, "-t", 1, "-r", 1000)
    assert children[0].returncode not in (None, 0)


def test_a_run_whose_last_lines_were_lost_is_repeated(tmp_path, monkeypatch):
    file, windows, once = write(tmp_path, decoder_model()), windows_for("llama"), programs._run_once
    expected, cuts = LLAMA.compare(file, windows, None, 1).loss, [0, -12]

    def cut_short(*arguments):
        output = once(*arguments)
        return output._replace(text=output.text[: cuts.pop()]) if cuts else output

    monkeypatch.setattr(programs, "_run_once", cut_short)
    assert torch.equal(LLAMA.compare(file, windows, None, 1).loss, expected) and not cuts


def test_lines_and_memory_are_read_on_a_system_with_crlf_and_no_proc(monkeypatch):
    monkeypatch.setattr("os.linesep", "\r\n")
    monkeypatch.setattr(programs, "status_bytes", lambda *_: 0)
    script = r"import sys, time; x = b'x' * 10**8; sys.stdout.buffer.write(b'a\r\nb\r\r\n'); time.sleep(0.5)"
    output = programs._run_once([sys._base_executable, "-S", "-c", script], 1)  # not a venv's launcher
    assert output.text == "a\nb\r\n" and 10**8 < output.peak_bytes < 2 * 10**8


def test_a_file_with_a_comma_is_timed_where_no_link_can_be_made(tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr("pathlib.Path.symlink_to", refuse)
    assert LLAMA.speed(write(tmp_path / "a, b", decoder_model()), 1, 2, 2).generation > 0


def test_a_named_folder_alone_counts(tmp_path, monkeypatch):
    monkeypatch.setenv("HALKA_LLAMA_CPP", str(tmp_path))
    assert LlamaCpp.find() is None
    monkeypatch.setenv("HALKA_LLAMA_CPP", str(LLAMA.folder))
    monkeypatch.setenv("PATH", str(tmp_path))
    assert LlamaCpp.find().version[0].isdigit()
    with pytest.raises(ExportError, match=r"has no llama-tokenize.*conda-forge"):
        LlamaCpp(tmp_path).tokenize(tmp_path / "model.gguf", "a")
