import json
import random
from collections import Counter

import onnxruntime
import pandas as pd
import pytest
import tiny_hub
import torch
import transformers
from commands import refusal, run_json

import halka
from halka.calibration import to_batch
from halka.errors import DataError
from halka.tasks import ReadOptions, load_task


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_hub.bert(tmp_path_factory.mktemp("reader"), "BertForQuestionAnswering", num_hidden_layers=1)


@pytest.fixture(scope="module")
def task(folder):
    return load_task(folder)


@pytest.fixture(scope="module")
def rows():
    """Every fourth context is too long for the model's 64 tokens."""
    rng, found = random.Random(0), []
    for number, question in enumerate(tiny_hub.sentences(24)):
        words = rng.choices(tiny_hub.WORDS, k=20 if number % 4 else 110)
        answers = [" ".join(words[at : at + 9]) for at in (2, 10)]
        found.append({"question": question, "context": " ".join(words), "answers": {"text": answers}})
    return found


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def answered_by(run, folder, row):
    """By trying every span of every window. One word is one token."""
    tokenizer, words = transformers.AutoTokenizer.from_pretrained(folder), row["context"].split()
    first = len(row["question"].split()) + 2
    room, spans = 64 - first - 1, []
    for at in range(0, max(len(words) - room // 2, 1), room - room // 2):
        part = words[at : at + room]
        starts, ends = (
            x[0][first:] for x in run(dict(tokenizer(row["question"], " ".join(part), return_tensors="pt")))
        )
        pairs = ((i, j) for i in range(len(part)) for j in range(i, min(i + 30, len(part))))
        starts, ends = starts.tolist(), ends.tolist()
        spans += [(starts[i] + ends[j], " ".join(part[i : j + 1])) for i, j in pairs]
    return max(spans)[1]


def f1(answer, right):
    ours, theirs = (
        Counter(word for word in x.split() if word not in ("a", "the", ".")) for x in (answer, right)
    )
    return 200 * (ours & theirs).total() / (ours.total() + theirs.total())


def test_the_report_has_the_f1_of_the_file_in_its_runtime(folder, task, rows, write, tmp_path, exported_once):
    data, out = write("questions.jsonl", lines(rows)), tmp_path / "out"
    quality = halka.compress(folder, data, eval_data=data, recipe="int4-weights", out=out).report.quality
    session = onnxruntime.InferenceSession(out / "model.onnx")
    runs = lambda x: session.run(None, {k: v.numpy() for k, v in x.items()}), lambda x: task.model(**x)[:2]
    new, old = ([answered_by(run, folder, row) for row in rows] for run in runs)
    for scores, answers in ((quality.scores, new), (quality.reference_scores, old)):
        best = [max(f1(x, y) for y in row["answers"]["text"]) for x, row in zip(answers, rows, strict=True)]
        assert scores["answer_f1"] == pytest.approx(sum(best) / len(best), abs=1e-3)
    same = 100 * sum(a == b for a, b in zip(new, old, strict=True)) / len(rows)
    assert (quality.samples, quality.agreement["same_answer"]) == (len(rows), pytest.approx(same))
    assert same < 100 and quality.drop_intervals.keys() == {"answer_f1", "exact_match"}

    [found] = run_json("predict", out, f"{rows[0]['question']}\t{rows[0]['context']}")["predictions"]
    assert found["answer"] == new[0] == rows[0]["context"][found["start"] : found["end"]]
    assert "a tab between" in refusal("predict", out, "the plot")
    own = [row | {"answers": [answer.upper()]} for row, answer in zip(rows, new, strict=True)]
    assert halka.evaluate(out, own).scores == {"answer_f1": 100, "exact_match": 100}


def test_every_way_to_store_questions_gives_the_same_ones(task, rows, write, tmp_path):
    listed = [
        row | {"answers": [{"text": x, "answer_start": 0} for x in row["answers"]["text"]]} for row in rows
    ]
    articles = [{"title": "a", "paragraphs": [{"context": row["context"], "qas": [row]}]} for row in listed]
    pd.DataFrame(rows).to_csv(tmp_path / "printed.csv")
    pd.DataFrame(rows).to_parquet(tmp_path / "hub.parquet")
    expected = task.read(write("clean.jsonl", lines(rows))).items
    assert {window.question.answers for window in expected} == {tuple(x["answers"]["text"]) for x in rows}
    nested = write("dev-v1.1.json", json.dumps({"data": articles, "version": "1.1"}))
    for path in (
        nested,
        write("listed.jsonl", lines(listed)),
        tmp_path / "printed.csv",
        tmp_path / "hub.parquet",
    ):
        assert task.read(path).items == expected, path
    assert not task.read(write("hidden.jsonl", lines(row | {"answers": {"text": []}} for row in rows))).scored
    with pytest.raises(DataError, match="line 2: an answer needs its 'text'"):
        task.read(write("bad.jsonl", lines([rows[0], rows[1] | {"answers": {"answer_start": [3]}}])))


def test_windows_are_held_out_together_and_a_long_question_is_cut(task, rows, write):
    data = write("questions.jsonl", lines([*rows, rows[0] | {"question": "the plot " * 99}]))
    dataset = task.read(data, ReadOptions(seq_len=24))
    rest, held = ({window.question for window in part.items} for part in dataset.split(40))
    assert held and not rest & held and len(rest | held) == len(rows) + 1
    assert max(batch["input_ids"].shape[1] for batch in dataset) == 24


@pytest.mark.parametrize(("unanswerable", "exact"), [([], 100), (["good"], 50)])
def test_a_model_may_abstain_only_where_the_data_has_questions_without_answers(
    task, write, unanswerable, exact
):
    rows = [{"question": "a", "context": "bad fun", "answers": x} for x in (["fun"], unanswerable)]
    dataset = task.read(write("v2.jsonl", lines(rows)))
    tally, logits = task.tally(dataset.side_data), torch.tensor([[0.0, 9, 0, 0, 1, 0], [2, 9, 0, 0, 1, 0]])
    tally.add(to_batch(task.model, next(iter(dataset))), {"start_logits": logits, "end_logits": logits})
    assert tally.result().scores["exact_match"] == exact
