"""Encoder-decoders: they are calibrated on what they generate, and judged by what their files generate."""

import json

import numpy as np
import onnx
import pytest
import sacrebleu
import soundfile
import tiny_hub
import torch
import transformers
from commands import run_json

import halka
from halka.errors import DataError
from halka.graph.kv_cache import module_steps
from halka.tasks import load_task
from halka.tasks.greedy import ENDED, greedy_search
from halka.tasks.task import InPyTorch
from halka.tasks.text_to_text import _rouge_l

LIVELY = {"tie_word_embeddings": False, "initializer_factor": 2.0, "eos_token_id": 3}


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    folder = tiny_hub.t5(tmp_path_factory.mktemp("t5"), **LIVELY)
    settings = json.loads((file := folder / "generation_config.json").read_text())
    file.write_text(json.dumps(settings | {"max_length": 10}))
    return folder


def generated(model, tokenizer, texts):
    rows = (torch.tensor([tokenizer(text)["input_ids"]]) for text in texts)
    return [tokenizer.decode(model.generate(row)[0], skip_special_tokens=True) for row in rows]


def test_the_report_has_sacrebleus_chrf_of_what_the_files_generate(t5, tmp_path, exported_once):
    model, tokenizer = load_task(t5).model, transformers.AutoTokenizer.from_pretrained(t5)
    sources, targets = tiny_hub.sentences(12), tiny_hub.sentences(12, seed=1)
    rows = [json.dumps({"source": x, "target": y}) for x, y in zip(sources, targets, strict=True)]
    (data := tmp_path / "pairs.jsonl").write_text("\n".join(rows))
    result = halka.compress(
        t5,
        eval_data=data,
        recipe={"steps": [{"quantize": {"weights": halka.Format("int5")}}]},
        out=tmp_path / "out",
    )
    old, new = (generated(each, tokenizer, sources) for each in (model, result.model))
    assert old != new
    quality = result.report.quality
    for scores, texts in ((quality.reference_scores, old), (quality.scores, new)):
        assert scores["chrf"] == pytest.approx(sacrebleu.corpus_chrf(texts, [targets]).score)
    assert quality.agreement["same_text"] == pytest.approx(sacrebleu.corpus_chrf(new, [old]).score)
    assert run_json("predict", tmp_path / "out", sources[0])["predictions"][0]["text"] == new[0]
    assert halka.evaluate(tmp_path / "out", data).scores == quality.scores

    files = sorted((tmp_path / "out").glob("*.onnx"))
    assert [file.name for file in files] == ["decoder_model_merged.onnx", "encoder_model.onnx"]
    assert result.report.compressed.bytes == sum(file.stat().st_size for file in files)
    onnx.checker.check_model(files[0])
    times = {name: layer.ms for name, layer in result.report.details.layers.items()}
    assert (
        times["decoder.block.0.layer.1.EncDecAttention.k"]
        and times["encoder.block.0.layer.0.SelfAttention.k"]
    )


def test_the_decoder_is_calibrated_on_the_originals_own_answer(t5, tmp_path):
    (data := tmp_path / "one.csv").write_text("source,target\nthe film is good,bad\n")
    task = load_task(t5)
    (batch,) = task.taught(task.read(data))
    expected = task.model.generate(batch["input_ids"])[0].tolist()
    assert batch["decoder_input_ids"][0].tolist() == [token for token in expected if token != 3]


def test_a_target_that_is_no_text_is_refused(t5, tmp_path):
    (data := tmp_path / "pairs.jsonl").write_text('{"source": "a film", "target": {"de": "ein Film"}}')
    with pytest.raises(DataError, match="record 1"):
        load_task(t5).read(data)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"eos_token_id": [3, 9], "min_length": 4},
        {"repetition_penalty": 3.0, "suppress_tokens": [5]},
        {
            "no_repeat_ngram_size": 2,
            "forced_bos_token_id": 7,
            "min_new_tokens": 5,
            "bad_words_ids": [[7, 8], [11]],
        },
    ],
)
@torch.no_grad()
def test_greedy_search_follows_the_models_settings_as_transformers_does(t5, settings):
    task, settings = load_task(t5), {"eos_token_id": 3} | settings
    inputs = task.encode(tiny_hub.sentences(6))
    found, _ = greedy_search(
        module_steps(task.model, inputs), torch.zeros(6, 1, dtype=torch.long), settings, 10
    )
    expected = task.model.generate(inputs["input_ids"], attention_mask=inputs["attention_mask"], **settings)
    assert (found != ENDED).sum() >= 12
    assert torch.equal(
        found,
        expected.masked_fill(
            torch.isin(expected, torch.tensor(settings["eos_token_id"])).cumsum(1) > 0, ENDED
        ),
    )


@pytest.mark.parametrize("settings", [{}, {"language": "german", "task": "translate"}])
def test_whisper_hears_what_transformers_does_and_all_of_a_long_clip(tmp_path, settings):
    task = load_task(tiny_hub.whisper(tmp_path / "whisper"))
    task.generation |= settings
    clip = tiny_hub.noise_folder(tmp_path / "clips", 1, seconds=1.8) / "0.wav"
    pieces = np.array_split(soundfile.read(clip, dtype="float32")[0], 2)
    heard = [task.spelled(task.model.generate(**task.processor([x]), **settings)[0]) for x in pieces]
    ((answer, _),) = task.predict(InPyTorch(task.model), str(clip))
    assert all(heard) and answer["text"] == " ".join(heard)


def test_rouge_l_counts_words_of_any_script():
    assert _rouge_l("Die Größe, über alles", "größe unter Alles") == pytest.approx(2 * 2 / (4 + 3))
    assert _rouge_l("東京は晴れ", "東京は雨") == pytest.approx(2 * 3 / (5 + 4))


def test_a_range_that_one_token_stretches_is_given_up_though_the_logits_hardly_move(t5):
    task = load_task(t5)
    feed = task.model.encoder.block[0].layer[1].DenseReluDense
    feed.act.register_forward_hook(
        lambda _, __, y: y * torch.tensor([1000] + [1] * (y.shape[1] - 1))[:, None]
    )
    feed.wo.weight.data *= 1e-3
    small = halka.quantize(task.model, [task.encode(tiny_hub.sentences(32))], activations="static")
    modes = {
        name: x.input_quantizer.mode
        for name, x in small.named_modules()
        if getattr(x, "input_quantizer", None)
    }
    assert modes["encoder.block.0.layer.1.DenseReluDense.wo"] == "dynamic"
    assert modes["encoder.block.0.layer.1.DenseReluDense.wi"] == "static"
