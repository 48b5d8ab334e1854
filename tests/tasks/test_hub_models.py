"""transformers, sentence-transformers and timm models: loading, batches, descriptions and saved assets."""

import copy
import json
import shutil
from types import SimpleNamespace

import huggingface_hub
import pytest
import timm
import tiny_hub
import torch
import transformers
from commands import run_json
from safetensors.torch import load_file, save_file

from halka.errors import DataError, ModelError
from halka.tasks import ReadOptions, describe, load_assets, load_task, rebuild, task_for
from halka.tasks.decoders import load_decoder

KINDS = {
    "bert": "text-classification",
    "masked-lm": "generic",
    "tagger": "token-classification",
    "embedder": "embedding",
    "gpt2": "causal-lm",
    "llama": "causal-lm",
    "t5": "text-to-text",
    "vit": "image-classification",
    "backbone": "generic",
    "timm": "image-classification",
}
TEXTS = tiny_hub.sentences(10)


@torch.no_grad()
def answer(model, batch):
    output = model(**{name: value for name, value in batch.items() if name != "labels"})
    return output if isinstance(output, torch.Tensor) else output[0]


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture
def copy_of(folder_of, tmp_path):
    return lambda name: shutil.copytree(folder_of(name), tmp_path / name)


@pytest.mark.parametrize("name", KINDS)
def test_a_model_is_loaded_quietly_and_comes_back_from_its_description(
    name, folder_of, tmp_path, write, capfd
):
    folder = folder_of(name)
    capfd.readouterr()
    task = load_task(folder)
    assert task.kind == KINDS[name]
    assert not any(module.training for module in task.model.modules())
    image = task.modality == "image"
    data = tiny_hub.image_folder(tmp_path / "photos") if image else write("a.txt", "\n".join(TEXTS))
    batch = next(iter(task.read(data)))

    description = json.dumps(describe(task.model))
    task.save_assets(tmp_path / "out")
    assert str(folder) not in description + "".join(p.read_text() for p in (tmp_path / "out").rglob("*.json"))
    assert len({path.stat().st_mode for path in (tmp_path / "out").rglob("*.*")}) == 1  # the umask's
    model = rebuild(json.loads(description))
    model.load_state_dict(task.model.state_dict())
    assert len(list(model.parameters())) == len(list(task.model.parameters()))  # ties
    again = load_assets(tmp_path / "out", copy.deepcopy(model))
    assert (again.kind, again.labels, again.name) == (task.kind, task.labels, task.name)
    assert torch.equal(answer(again.model, next(iter(again.read(data)))), answer(task.model, batch))
    assert len(answer(again.model, again.example(3, 8))) == 3
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("name", ["embedder", "gpt2", "t5"])
def test_torch_export(task_of, name):
    task = task_of(name)
    batch = task.example(2, 8)
    assert batch["input_ids"].shape == (2, 8)
    exported = torch.export.export(task.model, (), batch).module()
    torch.testing.assert_close(answer(exported, batch), answer(task.model, batch))


@pytest.mark.parametrize(
    "pooling",
    ["cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken"],
)
def test_embeddings_equal_sentence_transformers(tmp_path, pooling):
    from sentence_transformers import SentenceTransformer

    folder = tiny_hub.sentence_transformer(tmp_path / "old", pooling, dense=True)
    edit(folder / "sentence_bert_config.json", do_lower_case=True)
    prompts = {"prompts": {"query": "the film "}, "truncate_dim": 12, "default_prompt_name": "query"}
    (folder / "config_sentence_transformers.json").write_text(json.dumps(prompts))
    oracle = SentenceTransformer(str(folder), device="cpu")
    oracle.save(str(tmp_path / "new"), create_model_card=False)
    texts = [*TEXTS[:3], "Very GOOD", " ".join(TEXTS)]
    for layout in ("old", "new"):
        task = load_task(tmp_path / layout)
        expected = SentenceTransformer(str(tmp_path / layout), device="cpu").encode(texts)
        torch.testing.assert_close(answer(task.model, task.encode(texts)), torch.from_numpy(expected))


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("modules.json", lambda modules: [modules[0], modules[2]], r"made of \['Transformer', 'Dense'\]"),
        (
            "modules.json",
            lambda modules: [modules[0], modules[1] | {"type": "other.Pooling"}],
            "other.Pooling",
        ),
        ("2_Dense/config.json", lambda config: config | {"use_residual": True}, "use_residual"),
        (
            "sentence_bert_config.json",
            lambda config: config | {"processing_kwargs": {"a": 1}},
            "processing_kwargs",
        ),
    ],
)
def test_a_module_or_setting_that_would_be_dropped_is_refused(copy_of, file, change, message):
    folder = copy_of("embedder")
    (folder / file).write_text(json.dumps(change(json.loads((folder / file).read_text()))))
    with pytest.raises(ModelError, match=message):
        load_task(folder)


def test_an_embedder_made_of_a_language_model_is_no_language_model(copy_of, folder_of):
    folder = copy_of("llama")
    shutil.copy(folder_of("embedder") / "modules.json", folder)
    with pytest.raises(ModelError, match="sentence-transformers model"):
        load_decoder(folder, trust=False)


def test_max_seq_length_overrules_the_tokenizers_limit(copy_of):
    edit((folder := copy_of("embedder")) / "tokenizer_config.json", model_max_length=8)
    assert load_task(folder).encode(["good " * 40])["input_ids"].shape == (1, 24)


def test_a_projection_that_the_architecture_lacks_is_refused(tmp_path):
    file = tiny_hub.bert(tmp_path, "BertModel") / "model.safetensors"
    weights = {name: x.clone() for name, x in load_file(file).items()}
    save_file(weights | {"linear.weight": torch.randn(8, 32)}, file)
    with pytest.raises(ModelError, match=r"linear\.weight"):
        load_task(tmp_path)


def test_a_cross_encoders_score_is_its_librarys(tmp_path):
    from sentence_transformers import CrossEncoder

    folder = tiny_hub.bert(tmp_path / "bert", id2label={0: "LABEL_0"})
    (oracle := CrossEncoder(str(folder), activation_fn=torch.nn.Sigmoid())).save(str(tmp_path / "saved"))
    (found,) = run_json("predict", tmp_path / "saved", "a good film")["predictions"]
    logit = oracle.model(**oracle.tokenizer(["a good film"], return_tensors="pt")).logits
    assert found["outputs"]["score"][0][0] == pytest.approx(oracle.activation_fn(logit).item(), abs=1e-5)


def test_a_classifier_of_many_labels_has_its_own_kind(tmp_path):
    folder = tiny_hub.bert(tmp_path, problem_type="multi_label_classification")
    assert load_task(folder).kind == "multi-label"


def test_labels_follow_their_texts_through_grouping_and_splitting(task_of, write):
    task, label = task_of("bert"), {text: index % 2 for index, text in enumerate(TEXTS)}
    path = write("a.csv", "text,label\n" + "".join(f"{text},{label[text]}\n" for text in TEXTS))
    rest, held = task.read(path, ReadOptions(batch_size=3)).split(4, seed=1)
    assert (rest.samples, len(rest), held.samples, held.scored) == (6, 2, 4, True)
    seen = [
        (task.decode(ids).replace(" ", ""), int(y))
        for batch in (*rest, *held)
        for ids, y in zip(batch["input_ids"], batch["labels"], strict=True)
    ]
    assert sorted(seen) == sorted((text.replace(" ", ""), y) for text, y in label.items())
    with pytest.raises(DataError, match="Cannot hold out 4 of 4"):
        held.split(4, seed=0)


def test_a_pair_is_one_row_for_a_classifier(task_of, write):
    [batch] = task_of("bert").read(write("a.csv", "sentence1,sentence2\ngood,bad film\n"))
    assert batch["token_type_ids"].tolist() == [[0, 0, 0, 1, 1, 1]]


def test_scores_follow_their_pairs(task_of, write):
    task = task_of("embedder")
    rows = "".join(f"{'good ' * n};{'bad ' * n};{n},5\n" for n in (5, 1, 4, 2, 3))
    dataset = task.read(write("a.csv", "sentence1;sentence2;score\n" + rows), ReadOptions(batch_size=5))
    assert (dataset.samples, "labels" in next(iter(dataset))) == (10, False)
    for part in (dataset, *dataset.split(4, seed=0)):
        texts = [task.decode(ids).split() for batch in part for ids in batch["input_ids"]]
        assert texts == [[word] * int(score) for score in part.side_data for word in ("good", "bad")]


def test_long_texts_are_cut(task_of):
    assert task_of("bert").encode(["good " * 500])["input_ids"].shape == (1, 64)
    assert task_of("bert").encode(["good " * 500], seq_len=9)["input_ids"].shape == (1, 9)


def test_long_texts_get_smaller_batches(task_of, write):
    assert len(task_of("masked-lm").read(write("short.txt", "good\n" * 16))) == 1
    assert len(task_of("masked-lm").read(write("long.txt", f"{'good ' * 99}\n" * 16))) == 2


def test_windows_cover_the_text_once(task_of, write):
    task = task_of("gpt2")
    path = write("a.txt", "a good film\n" * 7)
    [batch] = task.read(path, ReadOptions(seq_len=8))
    assert batch["attention_mask"].sum(1).tolist() == [8, 8, 5]
    assert torch.equal(batch["labels"] == -100, batch["attention_mask"] == 0)
    assert task.decode(batch["labels"][batch["labels"] >= 0]).split() == path.read_text().split()
    sampled = task.read(path, ReadOptions(seq_len=8, samples=2, labelled=False))
    assert (sampled.samples, sampled.total, "labels" in next(iter(sampled))) == (2, 3, False)
    with pytest.raises(DataError, match="no samples"):
        task.read(write("blank.txt", "\n \n"))


def test_generation_still_works(task_of, folder_of):
    task = task_of("llama")
    original = transformers.AutoModelForCausalLM.from_pretrained(folder_of("llama"))
    prompt = task.encode(["the film is"]) | {"max_new_tokens": 4, "do_sample": False}
    assert torch.equal(task.model.generate(**prompt), original.generate(**prompt))


def test_a_head_with_its_own_weights_stays_untied(copy_of):
    folder = copy_of("llama")
    weights = load_file(folder / "model.safetensors")
    save_file(
        weights | {"lm_head.weight": torch.randn(tiny_hub.VOCABULARY, 32)}, folder / "model.safetensors"
    )
    model = rebuild(describe(load_task(folder).model))
    assert model.lm_head.weight is not model.model.embed_tokens.weight


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("masked-lm", {"architectures": ["BertForSequenceClassification"]}),
        ("bert", {"id2label": {"0": "a", "1": "b", "2": "c"}}),
        ("timm", {"num_classes": 5}),
    ],
)
def test_a_random_head_is_refused(copy_of, name, changes):
    folder = copy_of(name)
    edit(folder / "config.json", **changes)
    with pytest.raises(ModelError, match="would be random"):
        load_task(folder)


def test_one_output_is_not_classification(tmp_path):
    task = load_task(tiny_hub.bert(tmp_path, id2label={0: "relevance"}))
    assert (task.kind, task.labels) == ("reranking", None)


def test_code_in_a_model_needs_trust(copy_of, tmp_path):
    folder, marker = copy_of("bert"), tmp_path / "ran"
    (folder / "custom.py").write_text(f"open({str(marker)!r}, 'w')")
    auto_map = {"AutoConfig": "custom.Config", "AutoModel": "custom.Model"}
    for model_type in ("bert", "custom"):
        edit(folder / "config.json", model_type=model_type, architectures=["Model"], auto_map=auto_map)
        with pytest.raises(ModelError, match="--trust"):
            load_task(folder)
    assert not marker.exists()


@pytest.mark.parametrize("name", ["bert", "timm"])
def test_pickled_weights_need_trust_only_if_they_hold_more_than_tensors(copy_of, task_of, name, tmp_path):
    folder = copy_of(name)
    weights = {key: value.clone() for key, value in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    with pytest.raises(ModelError, match="no weights"):
        load_task(folder)
    torch.save(weights, folder / "pytorch_model.bin")
    batch = task_of(name).example()
    torch.testing.assert_close(answer(load_task(folder).model, batch), answer(task_of(name).model, batch))
    torch.save(weights | {"origin": tmp_path}, folder / "pytorch_model.bin")
    with pytest.raises(ModelError, match="--trust"):
        load_task(folder)


def test_a_folder_without_a_tokenizer(copy_of):
    folder = copy_of("bert")
    for path in folder.glob("tokenizer*"):
        path.unlink()
    with pytest.raises(ModelError, match="tokenizer"):
        load_task(folder).encode(["good"])


def test_hub_names(copy_of, monkeypatch, tmp_path):
    remote, cache = copy_of("embedder"), tmp_path / "cache"
    files = [path.relative_to(remote).as_posix() for path in remote.rglob("*.*")]

    files += ["pytorch_model.bin", "onnx/model.onnx", "tf_model.h5", "code.py"]  # fetching one would fail
    served = {"someone/embedder": [SimpleNamespace(rfilename=file) for file in files]}

    def download(name, file):
        (cache / file).parent.mkdir(parents=True, exist_ok=True)
        return shutil.copy(remote / file, cache / file)

    def cached(name, file):
        return str(cache / file) if (cache / file).exists() else None

    def model_info(name, timeout):
        return SimpleNamespace(siblings=served[name])

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", cached)
    monkeypatch.setattr(huggingface_hub, "model_info", model_info)
    with pytest.raises(ModelError, match="no file or folder someone/else"):
        load_task("someone/else")
    for _ in ("online", "offline"):
        task = load_task("someone/embedder")
        assert (task.name, task.kind) == ("someone/embedder", "embedding")
        assert task.encode(["good"])["input_ids"].shape == (1, 3)
        served.clear()


def test_modules_passed_in_python(folder_of, tmp_path):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder_of("bert")).train()
    task = task_for(model)
    assert (task.model, task.labels, model.training) == (model, tiny_hub.SENTIMENTS, True)
    assert task.decode(task.encode(["good film"])["input_ids"]) == "good film"
    model.config.name_or_path = ""
    task_for(model).save_assets(tmp_path)
    with pytest.raises(ModelError, match="Pass arrays or batches"):
        load_assets(tmp_path, model).encode(["good"])


def test_timm_with_custom_arguments():
    model = timm.create_model("test_vit", img_size=32, in_chans=1, num_classes=4, depth=1).eval()
    rebuilt = rebuild(describe(model))
    rebuilt.load_state_dict(model.state_dict())
    batch = task_for(model).example()
    assert batch["x"].shape == (1, 1, 32, 32)
    assert torch.equal(answer(rebuilt, batch), answer(model, batch))


@pytest.mark.parametrize(
    ("description", "message"),
    [
        ({"library": "transformers", "class": "pipeline", "config": {}}, "no model class"),
        ({"library": "transformers", "class": "Net", "module": "mine", "config": {}}, "--trust"),
        ({"library": "timm", "architecture": "local-dir:resnet18"}, "no architecture"),
        ({"library": "timm"}, "Cannot load the saved architecture"),
        ({"library": "keras"}, "newer halka"),
    ],
)
def test_a_description_names_only_library_classes(description, message):
    with pytest.raises(ModelError, match=message):
        rebuild(description)


def test_other_modules_have_no_description():
    assert describe(torch.nn.Linear(1, 1)) is None


def test_output_folders(task_of, tmp_path):
    task = task_of("timm")
    with pytest.raises(ModelError, match="not an output"):
        load_assets(tmp_path, task.model)
    task.save_assets(tmp_path)
    with pytest.raises(ModelError, match="original model"):
        load_task(tmp_path)
    edit(tmp_path / "halka_task.json", version=2)
    with pytest.raises(ModelError, match="newer halka"):
        load_assets(tmp_path, task.model)
