"""A language model that is given no data, or chats."""

import json

import pytest
import torch
from tiny_decoders import decoder_model, save_decoder, tokenizer

import halka
from halka.backends.backend import ExportOptions
from halka.backends.gguf.llama_cpp import LlamaCpp
from halka.backends.table import BACKENDS
from halka.calibration.sampling import sample_texts
from halka.decoders import Decoder
from halka.errors import DataError
from halka.pipeline import own_text
from halka.tasks import ReadOptions, openings
from halka.tasks.decoders import load_decoder

CHAT = [{"role": "user", "content": "the song"}, {"role": "assistant", "content": "a river"}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_decoder(tmp_path_factory.mktemp("llama"), num_hidden_layers=1, intermediate_size=64)


def test_texts_keep_their_prompts_and_are_drawn_as_the_model_predicts():
    model = decoder_model(num_hidden_layers=1, vocab_size=8, bos_token_id=0, eos_token_id=1)
    prompts = [torch.tensor([3, 1, 4])] * 1500 + [torch.tensor([5])]
    texts = torch.stack(sample_texts(model, prompts, 5, rows=1000, seed=0))
    assert texts.shape == (1501, 5) and (texts[:-1, :3] == prompts[0]).all() and texts[-1, 0] == 5
    expected = model(prompts[0][None]).logits[0, -1].softmax(0).detach()
    torch.testing.assert_close(texts[:-1, 3].bincount(minlength=8) / 1500, expected, atol=0.04, rtol=0)


def test_with_no_data_a_budget_is_met_on_the_models_own_text_which_is_written_once(
    folder, tmp_path, monkeypatch, unmeasured
):
    monkeypatch.setenv("HALKA_LLAMA_CPP", str(tmp_path))
    options = {"target": "gguf", "seq_len": 48, "samples": 16, "checkpoint": tmp_path / "state"}
    result = halka.compress(folder, max_size="60kB", **options)
    report = result.report
    assert (report.calibration_samples, report.quality.samples) == (
        16,
        2,
    ) and own_text.OWN_TEXT in report.notes
    monkeypatch.setattr(own_text, "sample_texts", None)
    assert halka.compress(folder, recipe=result.recipe, **options).report.quality == report.quality
    plain = {"steps": [{"quantize": {"weights": "q4_0", "method": "round"}}]}
    assert halka.compress(folder, target="gguf", recipe=plain).report.calibration_samples == 0


def test_the_prompts_have_prose_code_chats_and_only_the_languages_that_the_model_knows(monkeypatch):
    words, decoder = tokenizer("llama-bpe"), Decoder(decoder_model(num_hidden_layers=1))
    known = [torch.tensor(words.encode(openings.LANGUAGES[at])) for at in (0, 4)]

    def predictions(model, windows):
        for window in windows:
            sure = any(torch.equal(window[: len(each)], each) for each in known)
            yield torch.nn.functional.one_hot(window.roll(-1), 512) * (6.0 if sure else 0.0)

    monkeypatch.setattr(own_text, "predictions", predictions)
    texts = [words.decode(each) for each in own_text._prompts(decoder, words, 100, 0)]
    kinds = {"<|im_start|>assistant\n": 26, "def ": 6, "The history of": 2, "Die Stadt": 4, "La ville": 0}
    assert {kind: sum(kind in text for text in texts) for kind in kinds} == kinds and len(texts) == 100


@pytest.mark.skipif(LlamaCpp.find() is None, reason="llama.cpp is not installed")
def test_a_model_larger_than_memory_writes_in_llama_cpp(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(own_text, "total_bytes", lambda device: 1000)
    monkeypatch.setattr(own_text, "sample_texts", None)
    task = load_decoder(folder, False)
    given = Decoder(task.model), task.processor.tokenizer, (6, 128)
    windows = own_text.own_windows(*given, BACKENDS["gguf"], ExportOptions.of(task, 1), tmp_path, 0)
    assert windows.shape == (6, 128) and len(windows.unique()) > 100
    monkeypatch.setenv("HALKA_LLAMA_CPP", str(tmp_path))
    with pytest.raises(DataError, match=r"too large.*--data.*conda-forge"):
        own_text.own_windows(*given, BACKENDS["gguf"], ExportOptions.of(task, 1), tmp_path, 1)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("chats.jsonl", json.dumps({"messages": CHAT})),
        (
            "chats.json",
            json.dumps(
                [
                    {
                        "conversations": [
                            {"from": "human", "value": "the song"},
                            {"from": "gpt", "value": "a river"},
                        ]
                    }
                ]
            ),
        ),
        (
            "chats.jsonl",
            json.dumps(
                {
                    "id": 1,
                    "messages": [x | {"content": [{"type": "text", "text": x["content"]}]} for x in CHAT],
                }
            ),
        ),
        ("chats.csv", 'id,messages\n1,"' + json.dumps(CHAT).replace('"', '""') + '"\n'),
    ],
    ids=["messages", "ShareGPT", "parts", "CSV"],
)
def test_chats_go_through_the_template(folder, tmp_path, name, content):
    task = load_decoder(folder, False)
    words = task.processor.tokenizer
    words.chat_template = "{{ bos_token }}" + words.chat_template
    (tmp_path / name).write_text(content, encoding="utf-8")
    [window] = task.read(tmp_path / name, ReadOptions()).items
    assert window.tolist() == words.apply_chat_template(CHAT)["input_ids"]


def test_a_chat_that_the_template_refuses_is_named(folder, tmp_path):
    task = load_decoder(folder, False)
    task.processor.tokenizer.chat_template = (
        "{{ raise_exception('No system role') if messages[0].role == 'system' }}a"
    )
    rows = ({"messages": each} for each in (CHAT, [{"role": "system", "content": "x"}]))
    (tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, rows)), encoding="utf-8")
    with pytest.raises(DataError, match=r"line 2.*No system role"):
        task.read(tmp_path / "chats.jsonl", ReadOptions())
