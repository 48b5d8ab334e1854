import json
import shlex
import shutil
from pathlib import Path

import gguf
import pytest
import tiny_hub
import torch
from commands import refusal, run_json
from safetensors.torch import load_file
from tiny_decoders import decoder_model, save_decoder, text

import halka
from halka.backends.gguf import programs
from halka.backends.gguf.llama_cpp import LlamaCpp
from halka.backends.onnx.backend import OnnxRunner
from halka.backends.table import BACKENDS
from halka.calibration import Batch
from halka.errors import BudgetError, HalkaError
from halka.measure.floor import Miss
from halka.tasks.decoders import load_decoder
from halka.tasks.greedy import greedy_search

needs_llama = pytest.mark.skipif(LlamaCpp.find() is None, reason="llama.cpp is not installed")
LIMIT = 125_000
FIXTURES = Path(__file__).parents[2] / "fixtures" / "gguf-v1"


def types_in(file):
    return {
        each.name: each.tensor_type.name for each in gguf.GGUFReader(file).tensors if len(each.shape) == 2
    }


@pytest.fixture(autouse=True)
def few_rows_tried(monkeypatch):
    monkeypatch.setattr("halka.quantization.decoder.type_errors._WEIGHTS_TRIED", 2**11)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("gguf")
    torch.manual_seed(0)
    save_decoder(home / "llama", shard=True)
    (home / "train.txt").write_text(text(700), encoding="utf-8")
    (home / "test.txt").write_text(text(300, seed=1), encoding="utf-8")
    return home


@pytest.fixture(scope="module")
def report(home):
    data = "--data", home / "train.txt", "--eval", home / "test.txt", "--seq-len", 64
    return run_json(
        "compress", home / "llama", *data, "--target", "gguf", "--max-size", LIMIT, "--out", home / "out"
    )


@pytest.fixture
def no_llama(monkeypatch, tmp_path):
    monkeypatch.setenv("HALKA_LLAMA_CPP", str(tmp_path))


def test_a_size_is_filled_but_never_passed(home, report):
    file = home / "out" / "model.gguf"
    assert 0.98 * LIMIT < file.stat().st_size == report["compressed"]["bytes"] <= LIMIT
    weights = sum(int(each.n_elements) for each in gguf.GGUFReader(file).tensors)
    assert report["gguf"]["bits_per_weight"] == pytest.approx(8 * file.stat().st_size / weights)
    assert {kind.lower() for kind in types_in(file).values()} == report["gguf"]["types"].keys()
    assert len(report["gguf"]["types"]) > 2
    assert sorted(path.name for path in file.parent.iterdir()) == report["files"]
    assert "bits a weight" in (file.parent / "report.html").read_text(encoding="utf-8")
    assert halka.Report.load(file.parent).size_ratio > 2


def test_the_recipe_and_the_checkpoint_give_the_same_weights_again(home, report, tmp_path, no_llama):
    def tensors(file):
        return {each.name: each.data.tobytes() for each in gguf.GGUFReader(file).tensors}

    data = {"eval_data": home / "test.txt", "seq_len": 64}
    with pytest.warns(halka.HalkaWarning, match="conda-forge"):
        result = halka.compress(
            home / "llama", home / "train.txt", target="gguf", recipe=home / "out/recipe.yaml", **data
        )
    result.save(tmp_path / "again")
    halka.export(halka.load(home / "out"), tmp_path / "exported.gguf", tokenizer=home / "llama")
    assert (
        tensors(home / "out/model.gguf")
        == tensors(tmp_path / "again/model.gguf")
        == tensors(tmp_path / "exported.gguf")
    )
    assert not result.report.gguf.verified and "NOT VERIFIED" in str(result.report)
    assert result.report.compressed.latency is None
    # One figure is PyTorch's and the other, where it is installed, llama.cpp's.
    assert result.report.quality.agreement["kl"] == pytest.approx(
        report["quality"]["agreement"]["kl"], rel=0.15
    )
    assert result.report.quality.reference_scores == pytest.approx(
        report["quality"]["reference_scores"], rel=1e-4
    )


@needs_llama
def test_the_report_shows_the_trade(report):
    summary = report["gguf"]
    assert summary["verified"] and summary["runtime_kl"] < 0.005
    assert summary["plain"]["bytes"] < LIMIT and summary["plain_estimated_kl"] > summary["estimated_kl"]
    assert min(each["tokens_per_second"]["generation"] for each in (summary["plain"], report["original"])) > 0


@needs_llama
def test_the_report_has_a_line_that_continues_a_text_with_no_chat_around_it(home, report, monkeypatch):
    monkeypatch.chdir(home / "out")
    [line] = (x for x in report["details"]["usage"].splitlines() if x.startswith("llama-completion"))
    *command, prompt = shlex.split(line)
    output = programs.run(programs.find_folder(), *command, prompt, "-t", 1)
    assert output.text.lstrip().removeprefix("<s>").lstrip().startswith(prompt)


@needs_llama
def test_evaluate_bench_and_predict_run_the_file(home, report):
    options = "--data", home / "test.txt", "--seq-len", 64
    found = run_json("evaluate", home / "out", "--against", home / "llama", *options)
    assert found["agreement"] == pytest.approx(report["quality"]["agreement"])
    assert run_json("evaluate", home / "out/model.gguf", *options)["scores"] == pytest.approx(found["scores"])
    assert run_json("evaluate", home / "out", "--against", home / "out", *options)["agreement"]["kl"] < 0.002
    original, small = run_json("bench", home / "llama", home / "out")["models"]
    assert original["bytes"] == report["original"]["bytes"] and min(small["tokens_per_second"].values()) > 0
    assert small["pytorch_latency"] is None
    assert run_json("predict", home / "out", text(6))["predictions"][0]["continuation"]


def test_without_llama_cpp_the_commands_say_how_to_get_it(home, report, no_llama):
    assert "conda-forge" in refusal("bench", home / "out")
    found = run_json("evaluate", home / "out", "--against", home / "llama", "--data", home / "test.txt")
    assert 0 < found["agreement"]["kl"] < 0.05
    assert any(layer["weights"].startswith("q") for layer in run_json("inspect", home / "out")["layers"])


@needs_llama
@pytest.mark.parametrize("family", ["qwen2", "qwen3", "gpt2"])
def test_k_quants_run_in_llama_cpp_as_they_were_solved(family, home, tmp_path):
    folder = save_decoder(tmp_path / "model", family, hidden_size=256, num_hidden_layers=1)
    small = {"qwen2": "q3_k", "qwen3": "q4_k", "gpt2": "q5_k"}[family]
    result = halka.compress(folder, home / "test.txt", target="gguf", recipe=small.upper(), seq_len=64)
    result.save(tmp_path / "out")
    types = types_in(tmp_path / "out/model.gguf")
    assert types["blk.0.ffn_down.weight"] == small.upper()
    assert types.get("output.weight", types["token_embd.weight"]) in ("Q6_K", "Q8_0")
    assert result.report.gguf.verified and result.report.gguf.runtime_kl < 0.005


def test_pruning_combines_with_a_size(home, tmp_path):
    folder = save_decoder(tmp_path / "model", num_hidden_layers=3)
    steps = [
        {"prune": {"structure": "layers", "amount": 0.3}},
        {"prune": {"structure": "neurons", "amount": 0.3}},
    ]
    result = halka.compress(
        folder, home / "test.txt", target="gguf", recipe={"steps": steps}, max_size="100kB", seq_len=32
    )
    result.save(tmp_path / "out")
    shapes = [
        each.shape.tolist()
        for each in gguf.GGUFReader(tmp_path / "out/model.gguf").tensors
        if "ffn_down" in each.name
    ]
    assert shapes == [[160, 64]] * 2 and result.report.compressed.bytes <= 100_000
    assert result.report.gguf.verified == bool(LlamaCpp.find())
    assert [list(step) for step in result.report.recipe["steps"]] == [["prune"], ["prune"], ["quantize"]]
    tokens = torch.arange(8)[None]
    assert torch.equal(halka.load(tmp_path / "out")(tokens).logits, result.model(tokens).logits)


def test_the_same_solution_generates_in_onnx_runtime(home, report, tmp_path):
    options = "--data", home / "test.txt", "--seq-len", 32, "--recipe", "q4_0"
    found = run_json(
        "compress",
        save_decoder(tmp_path / "model", "gpt2", num_hidden_layers=1),
        *options,
        "--out",
        tmp_path / "out",
    )
    assert (
        found["operators"]["MatMulNBits"] >= 4 and found["compressed"]["tokens_per_second"]["generation"] > 0
    )
    assert found["details"]["notes"] == []
    model, prompt = halka.load(tmp_path / "out"), [5, 60, 7]
    step = OnnxRunner(tmp_path / "out/model.onnx", 1).steps(Batch({}))
    tokens = greedy_search(step, torch.tensor([prompt]), {}, 9)[0][0].tolist()
    logits = model(torch.tensor([tokens])).logits[0, 2:-1]
    assert (logits.amax(1) - logits[range(6), tokens[3:]]).max() < 0.1
    assert run_json("predict", tmp_path / "out", text(6))["predictions"][0]["continuation"]
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path / "out")
        exec(found["details"]["usage"], namespace := {})
    assert namespace["text"].startswith("Your text here.")


@pytest.mark.filterwarnings("ignore::halka.HalkaWarning")
def test_a_recipe_stops_at_a_time_limit_and_resumes_with_a_loader_that_shuffles(tmp_path, no_llama):
    folder = save_decoder(tmp_path / "model", num_hidden_layers=1, intermediate_size=32)
    loader = torch.utils.data.DataLoader(torch.randint(500, (6, 32)), batch_size=2, shuffle=True)
    options = {"target": "gguf", "recipe": "q8_0", "checkpoint": tmp_path / "state"}
    with pytest.raises(BudgetError, match="goes on where this one stopped"):
        halka.compress(folder, loader, time_limit=1e-6, **options)
    for seed in (1, 2):
        torch.manual_seed(seed)
        small = halka.compress(folder, loader, time_limit="1h", **options).model
    (state,) = (tmp_path / "state").glob("solve-*")
    solved = {name: x.clone() for name, x in small.state_dict().items()}  # it maps the state's files
    for file in state.glob("*.safetensors"):
        file.write_bytes(file.read_bytes()[:100])
    again = halka.compress(folder, loader, **options).model
    torch.testing.assert_close(again.state_dict(), solved, rtol=0, atol=0)


def test_the_default_backs_off_to_hold_the_floor(tmp_path, no_llama, monkeypatch):
    folder, windows = save_decoder(tmp_path / "model", num_hidden_layers=1), [torch.randint(500, (4, 32))]
    misses = []
    monkeypatch.setattr("halka.measure.quality.floor_misses", lambda *_: misses and [misses.pop()])
    for failures, kinds in ((1, {"Q8_0", "F16"}), (9, {"F16"})):
        misses[:] = [Miss("it is off", room=0.5)] * failures
        report = halka.compress(
            folder, windows, eval_data=windows, target="gguf", out=tmp_path / "out"
        ).report
        assert set(types_in(tmp_path / "out" / "model.gguf").values()) == kinds
        assert report.floor.default_misses and "fp16" in report.floor.given_up


def searched(home, **budget):
    data = {"data": home / "train.txt", "eval_data": home / "test.txt", "seq_len": 32, "samples": 8}
    return halka.compress(home / "small", **data, target="gguf", **budget)


@pytest.fixture(scope="module")
def small(home):
    torch.manual_seed(0)
    return save_decoder(home / "small", num_hidden_layers=1, intermediate_size=64)


@pytest.mark.filterwarnings("ignore::halka.HalkaWarning")
def test_a_limit_on_quality_gets_the_smallest_file_within_it_and_the_model_stays_on_disk(
    home, small, no_llama, tmp_path, monkeypatch
):
    monkeypatch.setattr("halka.models.hf.load", None)
    result = searched(home, min_agreement=92, out=tmp_path / "out")
    search = result.report.search
    within = [each for each in search.rungs if not each.misses]
    assert search.met and search.rungs[search.chosen].bytes == min(each.bytes for each in within)
    assert result.report.compressed.bytes == search.rungs[search.chosen].bytes
    assert result.report.quality.agreement["top_token"] >= 92
    assert min(each.bytes for each in search.rungs) < result.report.compressed.bytes  # a smaller one failed
    assert "Speed" not in str(result.report).partition("Candidate")[2].splitlines()[0]
    assert "bits a weight</td>" in (tmp_path / "out" / "report.html").read_text(encoding="utf-8")
    searched(home, recipe=result.recipe, out=tmp_path / "again")
    assert (tmp_path / "again/model.gguf").read_bytes() == (tmp_path / "out/model.gguf").read_bytes()


@needs_llama
def test_a_drop_with_its_interval_and_memory_are_measured_in_llama_cpp(home, small, monkeypatch):
    monkeypatch.setattr("halka.search.fixed_sequence.MOST_CANDIDATES", 1)
    report = searched(home, max_drop=5, confidence=0.9, max_memory="1GB").report
    drop, quality = report.search.rungs[report.search.chosen].drop, report.quality
    rise = 100 * (quality.scores["perplexity"] / quality.reference_scores["perplexity"] - 1)
    assert drop.interval[0] < drop.value == pytest.approx(rise) and drop.interval[1] <= 5
    assert report.compressed.bytes / 2 < report.compressed.working_memory_bytes < 10**8


def test_a_kept_checkpoint_does_not_bring_back_another_tokenizers_file(home, small, no_llama, tmp_path):
    folder = shutil.copytree(small, tmp_path / "model")
    for template in ("{{ first }}", "{{ other }}"):
        (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
        places = {"checkpoint": tmp_path / "state", "out": tmp_path / "out"}
        halka.compress(
            folder, home / "test.txt", target="gguf", max_size="1MB", seq_len=32, samples=2, **places
        )
        assert template.encode() in (tmp_path / "out" / "model.gguf").read_bytes()


def test_version_1_files_still_open():
    case, model = load_file(FIXTURES / "case.safetensors"), halka.load(FIXTURES)
    torch.testing.assert_close(model(case["input"]).logits, case["output"], rtol=0, atol=1e-4)
    assert model.lm_head.store is model.model.embed_tokens.store
    recipe = halka.Recipe.load(FIXTURES / "recipe.yaml")
    assert {each.weights for each in recipe.steps[0].quantize.variants} == {
        "q4_0",
        "q4_k",
        "q5_1",
        "iq4_nl",
        "q8_0",
    }
    report = halka.Report.load(FIXTURES)
    assert report.gguf.verified and report.compressed.bytes <= report.gguf.max_size
    assert "The trade" in str(report)


def test_version_2_files_with_experts_lattices_and_padding_still_open():
    folder = FIXTURES.with_name("gguf-v2")
    case, model = load_file(folder / "case.safetensors"), halka.load(folder)
    torch.testing.assert_close(model(case["input"]).logits, case["output"], rtol=0, atol=1e-4)
    assert model.get_submodule("model.layers.0.mlp.experts.1.down_proj").store.kind.name == "iq2_xs"
    step = halka.Recipe.load(folder / "recipe.yaml").steps[0].quantize
    assert (step.pad, step.tune) == (["neurons"], [2])


def test_refusals_come_before_any_calibration(home, tmp_path, monkeypatch):
    monkeypatch.setattr("halka.quantization.decoder.run.measure_blocks", None)
    data = home / "train.txt"
    with pytest.raises(HalkaError, match=r"BertForSequenceClassification.*target 'onnx'"):
        halka.compress(tiny_hub.bert(tmp_path / "bert"), data, target="gguf")
    with pytest.raises(HalkaError, match="names none"):
        halka.compress(decoder_model(), [torch.ones(4, 32).long()], target="gguf")
    for settings, message in [
        ({"model_type": "llama"}, "names no class"),
        ({"architectures": ["LlamaForCausalLM"], "rope_scaling": {"type": "dynamic"}}, "rope_type='dynamic'"),
    ]:
        (tmp_path / "config.json").write_text(
            json.dumps(settings), encoding="utf-8"
        )  # with no weights to fetch
        with pytest.raises(HalkaError, match=message):
            halka.compress(tmp_path, target="gguf")
    with pytest.raises(BudgetError, match=r"smallest GGUF file of this model has [\d,]+ bytes"):
        halka.compress(home / "llama", data, target="gguf", max_size="20kB")
    for options, message in [
        ({"recipe": "q4_k_m", "target": "onnx"}, "llama.cpp's mixes"),
        ({"recipe": "q4_k_m", "max_size": "1MB"}, "may only prune"),
        ({"recipe": "int8"}, "q8_0"),
        ({"recipe": "q4_0", "max_size": "1MB"}, "may only prune"),
        ({"recipe": {"steps": [{"prune": {"structure": "heads", "amount": 0.5}}]}}, "'neurons' or 'layers'"),
        (
            {
                "recipe": {"steps": [{"prune": {"structure": "layers", "amount": 0.5}}]},
                "skip": "model.layers.1",
            },
            "renumbers",
        ),
        ({"recipe": "q4_k", "target": "onnx"}, "cannot hold q4_k"),
    ]:
        with pytest.raises(HalkaError, match=message):
            halka.compress(home / "llama", data, **{"target": "gguf"} | options)
    assert "smallest" in refusal(
        "compress",
        home / "llama",
        "--data",
        data,
        "--target",
        "gguf",
        "--max-size",
        9,
        "--out",
        tmp_path / "out",
    )
    assert not (tmp_path / "out").exists()


def test_the_literal_tokenizer_keeps_the_users_trust(home, monkeypatch):
    from transformers import AutoTokenizer

    load, trusted = AutoTokenizer.from_pretrained, []

    def recorded(folder, trust_remote_code):
        trusted.append(trust_remote_code)
        return load(folder, trust_remote_code=False)

    monkeypatch.setattr(AutoTokenizer, "from_pretrained", recorded)
    for trust in (True, False):
        BACKENDS["gguf"].accept(task := load_decoder(home / "llama", trust))
        assert task.processor.tokenizer.encode("a")
    assert trusted == [True, False]


def test_a_function_must_give_a_tokenizer(monkeypatch):
    monkeypatch.setattr("halka.models.own.call", lambda source: (decoder_model(), str.split))
    with pytest.raises(HalkaError, match=r"return \(model, tokenizer\)"):
        halka.compress("nets:build", target="gguf")
