import json
import shutil

import jiwer
import numpy as np
import onnxruntime
import pandas as pd
import pytest
import soundfile
import tiny_hub
import transformers
from commands import run_json
from safetensors.torch import load_file, save_file

import halka
from halka.data import audio
from halka.errors import DataError
from halka.tasks import ReadOptions, load_task
from halka.tasks.speech_recognition import word_errors

RATE = 8000


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Published checkpoints lack the vector that masks frames in training."""
    folder = tiny_hub.wav2vec2(tmp_path_factory.mktemp("listener"))
    weights = load_file(folder / "model.safetensors")
    del weights["wav2vec2.masked_spec_embed"]
    save_file(weights, folder / "model.safetensors")
    return folder


@pytest.fixture(scope="module")
def task(folder):
    return load_task(folder)


def tone(rate, seconds=0.5):
    return 0.5 * np.sin(2 * np.pi * 220 * np.arange(int(rate * seconds)) / rate)


def test_the_report_has_jiwers_wer_of_the_file_in_its_runtime(
    folder, task, tmp_path, exported_once, monkeypatch
):
    processor, rng = transformers.Wav2Vec2Processor.from_pretrained(folder), np.random.default_rng(0)
    waves = [rng.normal(0, 0.1, 4000 + 333 * at).astype(np.float32) for at in range(8)]
    inputs = [processor(audio=wave, sampling_rate=RATE, return_tensors="pt").input_values for wave in waves]
    old = [processor.decode(task.model(x).logits[0].argmax(-1)) for x in inputs]
    said = [" ".join(["CAB", *text.split()[2:]]) for text in old]
    for at, wave in enumerate(waves):
        soundfile.write(tmp_path / f"{at}.wav", wave, RATE, "FLOAT")
    written = [f"“{text.capitalize()}!”" for text in said]
    pd.DataFrame({"audio": [f"{at}.wav" for at in range(8)], "text": written}).to_csv(
        data := tmp_path / "a.csv"
    )
    report = halka.compress(
        folder, tmp_path, eval_data=data, recipe="int8", out=(out := tmp_path / "out")
    ).report

    session = onnxruntime.InferenceSession(out / "model.onnx")
    new = [processor.decode(session.run(None, {"input_values": x.numpy()})[0][0].argmax(-1)) for x in inputs]
    quality = report.quality
    assert quality.scores == {"wer": pytest.approx(100 * jiwer.wer(said, new))}
    assert quality.reference_scores == {"wer": pytest.approx(100 * jiwer.wer(said, old))}
    assert 100 > quality.agreement["same_words"] == pytest.approx(100 - 100 * jiwer.wer(old, new))
    rise = quality.scores["wer"] - quality.reference_scores["wer"]
    assert np.mean(quality.drop_intervals["wer"]) == pytest.approx(rise) and f"{rise:+.2f} points" in str(
        report
    )
    assert run_json("predict", out, tmp_path / "0.wav")["predictions"][0]["text"] == new[0]

    older = shutil.copytree(out, tmp_path / "older")  # as a release without this task wrote it
    plain = {
        "kind": "generic",
        "modality": "array",
        "processor": {"type": "plain", "argument": "input_values"},
    }
    (older / "halka_task.json").write_text(
        json.dumps(json.loads((out / "halka_task.json").read_text()) | plain)
    )
    np.save(tmp_path / "wave.npy", inputs[0].numpy())
    assert 0 < halka.evaluate(older, tmp_path / "wave.npy", against=folder).agreement["relative_error"] < 0.3

    monkeypatch.chdir(out)
    (out / "clip.wav").write_bytes((tmp_path / "1.wav").read_bytes())
    exec(report.details.usage, found := {})
    assert processor.decode(found["letters"]) == new[1]


@pytest.mark.parametrize(
    ("suffix", "rate"), [("wav", 8000), ("WAV", 11025), ("flac", 48000), ("mp3", 44100), ("ogg", 22050)]
)
def test_any_format_rate_and_number_of_channels_gives_the_same_wave(tmp_path, suffix, rate):
    soundfile.write(tmp_path / f"a.{suffix}", np.stack([1.5 * tone(rate), 0.5 * tone(rate)], 1), rate)
    [clip] = audio.read_audio(tmp_path, ReadOptions()).inputs
    np.testing.assert_allclose(audio.decode(clip, RATE)[200:-200], tone(RATE)[200:-200], atol=0.03)


def test_transcripts_come_from_a_folders_metadata_or_lie_beside_the_bytes(task, tmp_path, write):
    (tmp_path / "folder").mkdir()
    soundfile.write(file := tmp_path / "folder" / "a.flac", tone(RATE), RATE)
    write("folder/metadata.csv", "file_name,transcription\na.flac,a cab\n")
    pd.DataFrame([{"audio": {"bytes": file.read_bytes()}, "sentence": "a cab"}]).to_parquet(
        tmp_path / "a.parquet"
    )
    listed, embedded = (task.read(tmp_path / name) for name in ("folder", "a.parquet"))
    assert [clip.transcript for clip in listed.side_data + embedded.side_data] == ["a cab"] * 2
    assert next(iter(listed))["input_values"].equal(next(iter(embedded))["input_values"])


def test_a_bad_clip_is_named_by_its_row(task, tmp_path, write):
    soundfile.write(tmp_path / "good.flac", np.random.default_rng(0).normal(0, 0.1, 3 * RATE), RATE)
    soundfile.write(tmp_path / "short.wav", tone(RATE, 0.01), RATE)
    soundfile.write(tmp_path / "long.wav", tone(RATE, 70), RATE)
    write("cut.flac", (tmp_path / "good.flac").read_bytes()[:20_000])
    write("text.mp3", "not a sound")
    for name, message in {
        "cut.flac": "cut.flac is not readable",
        "text.mp3": "text.mp3 is not readable",
        "short.wav": "short.wav has 0.01 s",
        "long.wav": "long.wav lasts 70 s",
        "gone.wav": "there is no clip 'gone.wav'",
    }.items():
        with pytest.raises(DataError, match=f"a.csv, line 3: {message}"):
            task.read(write("a.csv", f"audio,text\ngood.flac,a\n{name},b\n"))
    pieces = [batch["input_values"].shape[1] for batch in task.read(tmp_path / "long.wav")]
    assert len(pieces) == 3 and sum(pieces) == 70 * RATE
    excerpts = task.read(tmp_path / "long.wav").excerpts()
    assert [batch["input_values"].shape[1] // 10 for batch in excerpts] == [3 * RATE // 10] * 3


def test_case_and_punctuation_are_no_errors_and_marks_are():
    assert word_errors("ITS WELL KNOWN", "It’s well-known.") == (0, 3)
    assert word_errors("काम 你们好", "कम, 你好。") == (2, 3)
    assert word_errors("a b", "…") == (2, 0)
