import csv
import json
import random

import onnxruntime
import pytest
import tiny_hub
import torch
import transformers
from commands import refusal, run_json
from scipy.stats import kendalltau
from sklearn.metrics import ndcg_score

import halka
from halka.calibration import Batch
from halka.tasks import ReadOptions, load_assets, load_task
from halka.tasks.metrics import MATCH
from halka.tasks.reranking import ndcg, pairs_in_order

QUERIES, PASSAGES = 12, 14


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_hub.bert(tmp_path_factory.mktemp("reranker"), id2label={0: "LABEL_0"}, num_hidden_layers=1)


@pytest.fixture(scope="module")
def rows():
    rng, passages = random.Random(0), iter(tiny_hub.sentences(QUERIES * PASSAGES, seed=1))
    found = [
        {"qid": number, "query": query, "passage": next(passages), "relevance": rng.choice([0, 0, 1, 3])}
        for number, query in enumerate(tiny_hub.sentences(QUERIES))
        for _ in range(PASSAGES)
    ]
    rng.shuffle(found)
    return found


def table(path, rows, columns=("qid", "query", "passage", "relevance")):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, columns, extrasaction="ignore")
        writer.writeheader()
        writer.writerows(rows)
    return path


def encoded(folder, rows):
    texts = ([row[name] for row in rows] for name in ("query", "passage"))
    return transformers.AutoTokenizer.from_pretrained(folder)(*texts, padding=True, return_tensors="pt")


def by_query(rows, values):
    return [[x for row, x in zip(rows, values, strict=True) if row["qid"] == n] for n in range(QUERIES)]


@pytest.mark.parametrize("count", [2, 7, 40])
def test_the_metrics_are_scikit_learns_and_scipys(count):
    relevance, reference = torch.randint(4, (count,)).double(), torch.randn(count)
    relevance[0], scores = 1, reference + torch.randn(count)
    for each in (scores, scores.round()):
        assert ndcg(each, relevance) == pytest.approx(ndcg_score(relevance[None], each[None], k=10))
    kept, pairs = pairs_in_order(scores, reference)
    assert kept / pairs == pytest.approx((1 + kendalltau(scores, reference).statistic) / 2)


def test_the_report_has_the_ndcg_of_the_file_in_its_runtime(folder, rows, tmp_path, exported_once):
    data, out = table(tmp_path / "pairs.csv", rows), tmp_path / "out"
    report = halka.compress(folder, data, eval_data=data, recipe="int4-weights", out=out).report
    inputs = encoded(folder, rows)
    (logits,) = onnxruntime.InferenceSession(out / "model.onnx").run(
        None, {k: x.numpy() for k, x in inputs.items()}
    )
    relevance = by_query(rows, [row["relevance"] for row in rows])
    expected = 100 * ndcg_score(relevance, by_query(rows, logits[:, 0]), k=10)
    assert (report.task, report.quality.scores) == ("reranking", {"ndcg": pytest.approx(expected)})
    assert 50 < report.quality.agreement["rank_agreement"] < 100
    assert "nDCG@10" in str(report) and "nDCG@10" in (out / "report.html").read_text(encoding="utf-8")
    assert run_json("evaluate", out, "--data", data)["scores"] == pytest.approx(report.quality.scores)
    (found,) = run_json("predict", out, f"{rows[0]['query']}\t{rows[0]['passage']}")["predictions"]
    assert found["outputs"]["logits"][0] == pytest.approx(logits[0], abs=1e-4)

    unlabelled = table(tmp_path / "unlabelled.csv", rows, ("query", "passage"))
    assert "no labels" in refusal("evaluate", out, "--data", unlabelled)
    task_file = out / "halka_task.json"  # as a release without this task wrote it
    task_file.write_text(json.dumps(json.loads(task_file.read_text()) | {"kind": "generic"}))
    assert load_assets(out, torch.nn.Module()).kind == "reranking"
    found = run_json("evaluate", out, "--data", unlabelled, "--against", folder)
    assert (found["scores"], found["agreement"]) == ({}, pytest.approx(report.quality.agreement))


@pytest.mark.parametrize("types", [True, False])
def test_batches_made_in_python_are_grouped_by_their_tokens(folder, rows, types):
    task = load_task(folder)
    tally, inputs = task.tally(), dict(encoded(folder, rows))
    scores, labels = torch.randn(len(rows), 1), torch.tensor([row["relevance"] for row in rows])
    if not types:
        del inputs["token_type_ids"]
    for part in torch.arange(len(rows)).split(50):
        tally.add(
            Batch({name: x[part] for name, x in inputs.items()}, labels[part]), {"logits": scores[part]}
        )
    expected = ndcg_score(by_query(rows, labels.tolist()), by_query(rows, scores[:, 0].tolist()), k=10)
    assert tally.result().scores == {"ndcg": pytest.approx(100 * expected)}


def test_sampling_and_holding_out_keep_queries_whole(folder, rows, tmp_path):
    dataset = load_task(folder).read(table(tmp_path / "pairs.csv", rows), ReadOptions(samples=100))
    rest, held = dataset.split(30)
    assert (dataset.samples, held.samples) == (7 * PASSAGES, 2 * PASSAGES)
    assert not {query for query, _ in rest.items} & {query for query, _ in held.items}


def test_a_search_keeps_to_a_drop_in_ndcg(folder, rows, tmp_path, unmeasured, monkeypatch):
    monkeypatch.setattr("halka.search.fixed_sequence.MOST_CANDIDATES", 1)
    data = table(tmp_path / "pairs.csv", rows)
    search = halka.compress(folder, data, eval_data=data, max_drop=5, min_agreement=80).report.search
    chosen = search.rungs[search.chosen]
    assert (chosen.drop.name, chosen.agreement.name) == ("ndcg", "rank_agreement")
    assert chosen.drop.interval[0] <= chosen.drop.value <= 5
    with pytest.raises(halka.HalkaError, match="max_drop needs labels"):
        halka.compress(folder, data, eval_data=data, label_column="none", max_drop=5)


def test_a_relevance_that_is_no_number_is_named(folder, rows, tmp_path):
    with pytest.raises(halka.HalkaError, match="line 3: the relevance 'high'"):
        load_task(folder).read(table(tmp_path / "pairs.csv", [rows[0], rows[1] | {"relevance": "high"}]))


def test_ids_are_no_relevance_and_words_and_blanks_are_read_as_for_classes(folder, rows, tmp_path):
    task = load_task(folder)
    assert task.read(table(tmp_path / "ids.csv", rows, ("qid", "query", "passage"))).targets is None
    marked = [row | {"relevance": mark} for row, mark in zip(rows, ["TRUE", "false", ""], strict=False)]
    assert task.read(table(tmp_path / "words.csv", marked)).targets == [1, 0, -1]


def test_a_long_list_is_cut_but_keeps_its_relevant_passages(folder, rows, tmp_path):
    one = [row | {"query": "a film", "relevance": int(n == 150)} for n, row in enumerate(rows)]
    dataset = load_task(folder).read(table(tmp_path / "pairs.csv", one), ReadOptions(samples=20))
    assert (dataset.samples, sum(dataset.targets)) == (20, 1)


def test_plain_pairs_with_one_text_repeated_are_not_ranked(folder):
    tally, scores = load_task(folder).tally([0, *range(19)]), torch.randn(20, 1)
    tally.add(Batch({"input_ids": torch.ones(20, 4)}, torch.rand(20)), {"y": 3 * scores}, {"y": scores})
    quality = tally.result()
    assert (quality.scores, list(quality.agreement)) == ({}, ["relative_error"])
    assert tally.budget_metrics(quality) == (None, [MATCH])
