import json
import random

import datasets
import onnxruntime
import pandas as pd
import pytest
import tiny_hub
import torch
import transformers
from commands import run_json
from seqeval.metrics import f1_score

import halka
from halka.data.in_memory import as_table
from halka.errors import DataError
from halka.tasks import ReadOptions, load_assets, load_task
from halka.tasks.token_classification import Scheme

TAGS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    config = {"id2label": dict(enumerate(TAGS)), "num_hidden_layers": 1}
    return tiny_hub.bert(tmp_path_factory.mktemp("tagger"), "BertForTokenClassification", **config)


@pytest.fixture(scope="module")
def task(folder):
    return load_task(folder)


@pytest.fixture(scope="module")
def rows():
    """A word with a hyphen has three tokens."""
    rng = random.Random(0)
    sentences = [text.replace("not ", "not-").split() for text in tiny_hub.sentences(60)]
    return [{"tokens": words, "ner_tags": rng.choices(TAGS, k=len(words))} for words in sentences]


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def tagged_by(run, folder, rows):
    """As transformers' own examples do it."""
    tokenizer, found = transformers.AutoTokenizer.from_pretrained(folder), []
    for row in rows:
        inputs = tokenizer([row["tokens"]], is_split_into_words=True, return_tensors="pt")
        tags = run(dict(inputs))[0].argmax(-1)
        found.append([TAGS[tags[inputs.word_ids().index(word)]] for word in range(len(row["tokens"]))])
    return found


def test_the_report_has_seqevals_f1_of_the_file_in_its_runtime(
    folder, task, rows, write, tmp_path, exported_once
):
    data, out = write("tagged.jsonl", lines(rows)), tmp_path / "out"
    report = halka.compress(folder, data, eval_data=data, recipe="int4-weights", out=out).report
    session, truth = onnxruntime.InferenceSession(out / "model.onnx"), [row["ner_tags"] for row in rows]
    new = tagged_by(lambda x: session.run(None, {k: v.numpy() for k, v in x.items()})[0], folder, rows)
    old = tagged_by(lambda x: task.model(**x).logits, folder, rows)
    quality = report.quality
    assert quality.scores == {"entity_f1": pytest.approx(100 * f1_score(truth, new))}
    assert quality.reference_scores == {"entity_f1": pytest.approx(100 * f1_score(truth, old))}
    assert quality.agreement["same_entities"] == pytest.approx(100 * f1_score(old, new))
    same = [ours == theirs for ours, theirs in zip(new, old, strict=True)]
    assert 0 < quality.agreement["same_tags"] == pytest.approx(100 * sum(same) / len(same))
    low, high = quality.drop_intervals["entity_f1"]
    assert low < quality.reference_scores["entity_f1"] - quality.scores["entity_f1"] < high
    assert "entities change" in report.floor.misses[-1] + report.floor.misses[0]
    changed = {f"tagged.jsonl, line {at}" for at, kept in enumerate(same, 1) if not kept}
    assert set() < {each.place for each in report.details.changed} <= changed

    unlabelled = halka.evaluate(out, data, against=folder, label_column="none")
    assert (unlabelled.scores, unlabelled.agreement) == ({}, pytest.approx(quality.agreement))
    task_file = out / "halka_task.json"  # as a release without this task wrote it
    task_file.write_text(json.dumps(json.loads(task_file.read_text()) | {"kind": "generic", "labels": None}))
    assert load_assets(out, torch.nn.Module()).labels == TAGS


def test_predict_finds_the_entities_that_transformers_does(folder):
    text = "the  film was very good fun . a plot is bad"
    [found] = run_json("predict", folder, text)["predictions"]
    expected = transformers.pipeline("ner", str(folder), aggregation_strategy="simple")(text)
    assert expected and [(x["label"], x["text"]) for x in found["entities"]] == [
        (x["entity_group"], text[x["start"] : x["end"]]) for x in expected
    ]


def test_batches_from_transformers_collator_are_scored_alike(folder, task, rows):
    tokenizer, features = transformers.AutoTokenizer.from_pretrained(folder), []
    for row in rows:
        inputs = tokenizer(row["tokens"], is_split_into_words=True)
        words = inputs.word_ids()
        first = [word is not None and words.index(word) == at for at, word in enumerate(words)]
        labels = [TAGS.index(row["ner_tags"][w]) if x else -100 for w, x in zip(words, first, strict=True)]
        features.append({**inputs, "labels": labels})
    batch = transformers.DataCollatorForTokenClassification(tokenizer)(features)
    assert halka.evaluate(task.model, [batch]).scores == pytest.approx(halka.evaluate(folder, rows).scores)


def conll(rows, line="{} NN {}\n"):
    return "\n".join("".join(map(line.format, row["tokens"], row["ner_tags"])) for row in rows)


def test_every_way_to_store_tags_gives_the_same_sentences(task, rows, write, tmp_path):
    rows = [*rows[:9], {"tokens": ["[", "it's", '"', "#", "]"], "ner_tags": TAGS}]
    other_order = datasets.Features(
        tokens=datasets.List(datasets.Value("string")),
        ner_tags=datasets.List(datasets.ClassLabel(names=TAGS[::-1])),
    )
    hub = datasets.Dataset.from_list(rows, other_order)
    hub.to_parquet(tmp_path / "hub.parquet")
    datasets.Dataset.from_list(rows).to_csv(tmp_path / "numpy.csv")
    pd.DataFrame(rows).to_csv(tmp_path / "pandas.csv")
    numbers = [row | {"ner_tags": list(map(TAGS.index, row["ner_tags"]))} for row in rows]
    spaced = "".join(f"{' '.join(row['tokens'])}\t{' '.join(row['ner_tags'])}\n" for row in rows)
    universal = "\n".join(
        "# text = a\n1-2\tab\t_\t_\t_\n"
        + "".join(map("1\t{}\t_\t{}\t_\n".format, row["tokens"], row["ner_tags"]))
        for row in rows
    )
    sources = [
        *(tmp_path / name for name in ("hub.parquet", "numpy.csv", "pandas.csv")),
        write("numbers.jsonl", lines(numbers)),
        write("spaced.tsv", "words\ttags\n" + spaced),
        write("eng.testb", "-DOCSTART- -X- O\n\n" + conll(rows)),
        write("windows.txt", "\ufeff" + conll(rows, "{}\t{} \n").replace("\n", "\r\n") + "\r\n\r\n"),
        write("test.conllu", universal),
        *(as_table(each, "data") for each in (rows, hub, hub.from_list(rows).to_pandas())),
    ]
    expected = task.read(write("clean.jsonl", lines(rows))).items
    assert [(list(x.words), list(x.tags)) for x in expected] == [
        (x["tokens"], x["ner_tags"]) for x in numbers
    ]
    for source in sources:
        assert task.read(source).items == expected, source


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "a.jsonl",
            lines([{"tokens": ["a"], "tags": ["O"]}, {"tokens": ["a", "b"], "tags": ["O"]}]),
            "line 2: there are 2 tokens and 1 tags",
        ),
        (
            "a.jsonl",
            lines([{"tokens": ["a", "b"], "tags": [0, 1]}, {"tokens": ["a"], "tags": [5]}]),
            "line 2: the tag '5'",
        ),
        ("a.conll", "a O\nb O\n\nc O\nd B-ORG\n", "from line 4: the tag 'B-ORG' is not one of"),
        ("a.conll", "a O\nb O\n\nc\nd O\n", "line 4: 1 columns, where the others have 2"),
        ("a.csv", "tokens,tags\na film,O O\n,O O\n", "line 3: there are 0 tokens and 2 tags"),
        ("a.csv", "sentence,word,tag\n1,a,O\n1,film,O\n", "one word in each row"),
    ],
)
def test_a_bad_row_is_named(task, write, name, content, message):
    with pytest.raises(DataError, match=message):
        task.read(write(name, content))


def test_plain_texts_have_no_tags_and_long_sentences_are_cut(task, rows, write):
    texts = task.read(write("texts.txt", "a not-bad film\nthe plot\n"))
    assert not texts.scored and sorted(texts.side_data) == [[1, 2], [1, 2, 3, 4, 5]]
    cut = task.read(write("long.jsonl", lines(rows)), ReadOptions(seq_len=5))
    assert all(batch["labels"].shape[1] == 5 and (batch["labels"][:, [0, 4]] == -100).all() for batch in cut)


@pytest.mark.parametrize(
    ("labels", "entities"),
    [
        (["O", "B-X", "L-X", "U-X"], {("X", 0, 1), ("X", 2, 2), ("X", 4, 4)}),
        (["O", "PER", "LOC", "I-LOC"], {("PER", 0, 0), ("LOC", 1, 2), ("PER", 4, 4)}),
        (["DET", "A", "B", "C"], {("A", 0, 0), ("B", 1, 1), ("C", 2, 2), ("DET", 3, 3), ("A", 4, 4)}),
    ],
)
def test_other_schemes_of_tags(labels, entities):
    assert Scheme(labels).entities([1, 2, 3, 0, 1]) == entities


def test_a_search_keeps_to_a_drop_in_f1(folder, rows, unmeasured, monkeypatch):
    monkeypatch.setattr("halka.search.fixed_sequence.MOST_CANDIDATES", 1)
    search = halka.compress(folder, rows, eval_data=rows, max_drop=5, min_agreement=70).report.search
    chosen = search.rungs[search.chosen]
    assert (chosen.drop.name, chosen.agreement.name) == ("entity_f1", "same_entities")
    assert chosen.drop.interval[0] <= chosen.drop.value <= 5
