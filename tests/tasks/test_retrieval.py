import json
import math
import random

import numpy as np
import pytest
import tiny_hub
from sentence_transformers import CrossEncoder, SentenceTransformer
from sklearn.metrics import ndcg_score

import halka
from halka.data.bm25 import best_matches
from halka.data.in_memory import as_table
from halka.tasks import load_task

PASSAGES = list(dict.fromkeys(tiny_hub.sentences(15, seed=1)))
QUERIES = list(dict.fromkeys(tiny_hub.sentences(40)))
ROWS = [{"query": query, "passage": PASSAGES[at % len(PASSAGES)]} for at, query in enumerate(QUERIES)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tiny_hub.sentence_transformer(tmp_path_factory.mktemp("embedder"), num_hidden_layers=1)
    prompts = {"prompts": {"query": "fun . ", "document": "dull . "}}
    (folder / "config_sentence_transformers.json").write_text(json.dumps(prompts))
    return folder


def ndcg_by(model, relevance):
    return 100 * ndcg_score(
        relevance, model.similarity(model.encode_query(QUERIES), model.encode_document(PASSAGES)), k=10
    )


def test_a_loaded_model_is_judged_by_its_own_librarys_ranking(folder, exported_once):
    model = SentenceTransformer(str(folder))
    result = halka.compress(model, QUERIES, eval_data=ROWS, recipe="int4-weights")
    quality, answers = result.report.quality, [[row["passage"] == x for x in PASSAGES] for row in ROWS]
    assert quality.reference_scores == {"ndcg": pytest.approx(ndcg_by(model, answers))}
    assert quality.samples == len(QUERIES) + len(PASSAGES) and "ndcg" in quality.drop_intervals
    assert halka.evaluate(result, ROWS).scores == pytest.approx(quality.scores)  # the prompts were saved

    grades = np.random.default_rng(0).integers(0, 4, (len(QUERIES), len(PASSAGES)))
    judged = [
        {"query": QUERIES[q], "passage": PASSAGES[p], "relevance": int(x)}
        for (q, p), x in np.ndenumerate(grades)
    ]
    assert halka.evaluate(model, judged).scores == {"ndcg": pytest.approx(ndcg_by(model, grades))}


def test_similarities_are_no_search_and_a_query_is_held_out_with_its_answer(folder):
    assert halka.evaluate(folder, [row | {"score": at % 5} for at, row in enumerate(ROWS)]).scores.keys() == {
        "spearman"
    }
    for part in load_task(folder).read(as_table(ROWS, "data")).split(15):
        passages = {each.text for each in part.items if each.role == "passage"}
        assert passages == {passage for each in part.items for passage in each.relevant} != set()


def test_bm25_ranks_by_its_formula():
    rng = random.Random(0)
    passages = [" ".join(rng.choices(tiny_hub.WORDS[:-1], k=rng.randint(2, 9))) for _ in range(30)]
    mean = sum(len(each.split()) for each in passages) / len(passages)

    def score(query, passage):
        total, words = 0, passage.split()
        for word in set(query.split()):
            holders, count = sum(word in each.split() for each in passages), words.count(word)
            idf = math.log(1 + (len(passages) - holders + 0.5) / (holders + 0.5))
            total += idf * count / (count + 1.2 * (0.25 + 0.75 * len(words) / mean))
        return total

    for query, best in zip(QUERIES, best_matches([x.upper() for x in QUERIES], passages, 5), strict=True):
        expected = sorted((score(query, each) for each in passages), reverse=True)[:5]
        assert [score(query, passages[at]) for at in best] == pytest.approx(expected)


def test_a_reranker_ranks_each_answer_among_the_nearest_others(tmp_path):
    folder = tiny_hub.bert(tmp_path, id2label={0: "LABEL_0"})
    dataset, model = load_task(folder).read(as_table(ROWS, "data")), CrossEncoder(str(folder))
    relevance = np.reshape(dataset.targets, (len(QUERIES), 10))
    assert len(set(dataset.items)) == relevance.size
    assert [pair for pair, x in zip(dataset.items, dataset.targets, strict=True) if x] == [
        tuple(x.values()) for x in ROWS
    ]
    expected = 100 * ndcg_score(relevance, model.predict(dataset.items).reshape(relevance.shape), k=10)
    assert halka.evaluate(model, ROWS).scores == {"ndcg": pytest.approx(expected, abs=0.01)}
