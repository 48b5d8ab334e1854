"""LoRA adapters' folders, against PEFT's own unmerged model."""

import json

import peft
import pytest
import tiny_hub
import torch
import transformers
from tiny_decoders import decoder_model, save_decoder, tokenizer

import halka
from halka.errors import ModelError
from halka.tasks import load_task

TOKENS = torch.arange(3, 13)[None]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_decoder(tmp_path_factory.mktemp("base"), num_hidden_layers=1, intermediate_size=64)


def adapt(model, folder, **settings):
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=4, init_lora_weights=False, **settings)).eval()
    adapted.save_pretrained(folder)
    return adapted


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": "all-linear", "task_type": "CAUSAL_LM", "use_dora": True},
        {"target_modules": ["q_proj", "lm_head"], "use_rslora": True},  # the head is tied to the embedding
    ],
)
def test_an_adapter_is_its_base_with_the_adapter_merged(base, tmp_path, settings):
    adapted = adapt(transformers.AutoModelForCausalLM.from_pretrained(base), tmp_path, **settings)
    task = load_task(tmp_path)
    assert task.kind == "causal-lm" and not any("lora" in name for name, _ in task.model.named_modules())
    torch.testing.assert_close(task.model(TOKENS).logits, adapted(TOKENS).logits, atol=1e-4, rtol=0)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_with_more_tokens_becomes_a_gguf_file_with_its_own_tokenizer(base, tmp_path):
    model, words = transformers.AutoModelForCausalLM.from_pretrained(base), tokenizer("llama-bpe")
    words.add_tokens([f"<extra{number}>" for number in range(14)])
    model.resize_token_embeddings(len(words), mean_resizing=False)
    adapted = adapt(model, tmp_path / "lora", target_modules=["v_proj"], task_type="CAUSAL_LM")
    words.save_pretrained(tmp_path / "lora")
    plain = {"steps": [{"quantize": {"weights": "q8_0", "method": "round"}}]}
    halka.compress(tmp_path / "lora", target="gguf", recipe=plain, out=tmp_path / "out")
    assert len(words) > 512 and b"<extra13>" in (tmp_path / "out/model.gguf").read_bytes()
    torch.testing.assert_close(
        halka.load(tmp_path / "out")(TOKENS).logits, adapted(TOKENS).logits, atol=0.15, rtol=0
    )


def test_a_classifiers_adapter_brings_its_own_head(tmp_path):
    auto = transformers.AutoModelForSequenceClassification
    model = auto.from_pretrained(tiny_hub.bert(tmp_path / "base"), num_labels=5, ignore_mismatched_sizes=True)
    adapted = adapt(model, tmp_path / "lora", task_type="SEQ_CLS")
    task = load_task(tmp_path / "lora")
    assert len(task.labels) == 5
    torch.testing.assert_close(task.model(TOKENS).logits, adapted(input_ids=TOKENS).logits, atol=1e-5, rtol=0)


def test_an_adapter_without_its_base_or_for_another_is_refused(base, tmp_path):
    deeper = transformers.AutoModelForCausalLM.from_pretrained(
        save_decoder(tmp_path / "deeper", intermediate_size=64)
    )
    adapt(deeper, tmp_path / "lora", target_modules=["q_proj"], task_type="CAUSAL_LM")
    file = tmp_path / "lora/adapter_config.json"
    for name, message in [
        (None, "names no base"),
        (tmp_path / "gone", "needs its base"),
        (base, r"layers\.1.*no such layer"),
    ]:
        file.write_text(
            json.dumps(json.loads(file.read_text()) | {"base_model_name_or_path": name and str(name)})
        )
        with pytest.raises(ModelError, match=message):
            load_task(tmp_path / "lora")


def test_an_adapter_of_a_model_that_also_sees_gives_its_language_model(tmp_path):
    text = decoder_model("gemma3").config
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=text.to_dict(),
        vision_config=sizes | {"image_size": 28, "patch_size": 14},
        mm_tokens_per_image=4,
    )
    transformers.Gemma3ForConditionalGeneration(config).save_pretrained(base := tmp_path / "base")
    tokenizer("sentencepiece").save_pretrained(base)
    model = transformers.Gemma3ForConditionalGeneration.from_pretrained(base)
    adapted = adapt(model, tmp_path / "lora", target_modules=["v_proj"], task_type="CAUSAL_LM")
    plain = {"steps": [{"quantize": {"weights": "q8_0", "method": "round"}}]}
    halka.compress(tmp_path / "lora", target="gguf", recipe=plain, out=tmp_path / "out")
    wanted = adapted(TOKENS).logits
    assert (halka.load(tmp_path / "out")(TOKENS).logits - wanted).norm() < 0.03 * wanted.norm()
