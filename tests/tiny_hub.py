"""Tiny models with random weights, saved as the folders that a model hub serves.

Each builder takes the folder to write and returns it. Text models know the words in `WORDS`;
image models take 32 × 32 pixels and know the classes in `CLASSES`.
"""

import json
import random
from pathlib import Path

import numpy as np
import torch

WORDS = ["a", "the", "film", "plot", "cast", "is", "was", "very", "not", "good", "bad", "dull", "fun", "."]
SPECIAL = {"pad_token": "[PAD]", "unk_token": "[UNK]", "cls_token": "[CLS]", "sep_token": "[SEP]"}
VOCABULARY = len(SPECIAL) + len(WORDS)
SENTIMENTS = ["NEGATIVE", "POSITIVE"]
CLASSES = ["cat", "dog", "sea lion"]
SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}


def sentences(count: int, seed: int = 0) -> list[str]:
    rng = random.Random(seed)
    return [" ".join(rng.choices(WORDS, k=rng.randint(3, 12))) for _ in range(count)]


def image_folder(folder: Path, each: int = 2, classes: list[str] = CLASSES) -> Path:
    """`each` pictures of noise in a folder for each class."""
    from PIL import Image

    rng = np.random.default_rng(0)
    for name in classes:
        (folder / name).mkdir(parents=True)
        for index in range(each):
            pixels = rng.integers(0, 256, (40, 48, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(folder / name / f"{index}.png")
    return folder


def tokenizer(causal: bool = False):
    """One token a word. The causal one adds no special tokens and, like GPT-2's, has none for padding."""
    from tokenizers import Tokenizer, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    vocabulary = {token: index for index, token in enumerate([*SPECIAL.values(), *WORDS])}
    core = Tokenizer(models.WordLevel(vocabulary, unk_token="[UNK]"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    if causal:
        return PreTrainedTokenizerFast(tokenizer_object=core, unk_token="[UNK]", eos_token="[SEP]")
    core.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    names = ["input_ids", "token_type_ids", "attention_mask"]
    return PreTrainedTokenizerFast(
        tokenizer_object=core, model_max_length=64, model_input_names=names, **SPECIAL
    )


def _save(folder: Path, architecture: str, processor, **config) -> Path:
    import transformers

    torch.manual_seed(0)
    model_class = getattr(transformers, architecture)
    model_class(model_class.config_class(**config)).save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def bert(folder: Path, architecture: str = "BertForSequenceClassification", **config) -> Path:
    defaults = {"id2label": dict(enumerate(SENTIMENTS)), "initializer_range": 0.2, **SMALL}
    sizes = {"vocab_size": VOCABULARY, "max_position_embeddings": 64}
    return _save(folder, architecture, tokenizer(), **defaults | sizes | config)


def sentence_transformer(folder: Path, pooling: str = "mean_tokens", dense: bool = False, **sizes) -> Path:
    """In the layout of sentence-transformers 2, which most published models have."""
    from safetensors.torch import save_file

    bert(folder, "BertModel", **sizes)
    modes = {"pooling_mode_mean_tokens": False, f"pooling_mode_{pooling}": True}
    steps = {"Pooling": {"word_embedding_dimension": 32, **modes}}
    if dense:
        tanh = "torch.nn.modules.activation.Tanh"
        steps["Dense"] = {"in_features": 32, "out_features": 16, "bias": True, "activation_function": tanh}
    paths = {"Transformer": ""} | {step: f"{i}_{step}" for i, step in enumerate([*steps, "Normalize"], 1)}
    for step, config in steps.items():
        (folder / paths[step]).mkdir()
        (folder / paths[step] / "config.json").write_text(json.dumps(config))
    if dense:
        weights = {"linear.weight": torch.randn(16, 32) / 6, "linear.bias": torch.randn(16) / 6}
        save_file(weights, folder / paths["Dense"] / "model.safetensors")
    modules = [
        {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{step}"}
        for i, (step, path) in enumerate(paths.items())
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "sentence_bert_config.json").write_text('{"max_seq_length": 24, "do_lower_case": false}')
    return folder


def gpt2(folder: Path, layers: int = 2) -> Path:
    sizes = {"vocab_size": VOCABULARY, "n_positions": 64, "n_embd": 32, "n_layer": layers, "n_head": 2}
    return _save(folder, "GPT2LMHeadModel", tokenizer(causal=True), bos_token_id=3, eos_token_id=3, **sizes)


def llama(folder: Path) -> Path:
    sizes = {"vocab_size": VOCABULARY, "max_position_embeddings": 64, "num_key_value_heads": 1, **SMALL}
    return _save(folder, "LlamaForCausalLM", tokenizer(causal=True), tie_word_embeddings=True, **sizes)


def t5(folder: Path, **config) -> Path:
    sizes = {"vocab_size": VOCABULARY, "d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 1, "num_heads": 2}
    return _save(
        folder, "T5ForConditionalGeneration", tokenizer(), decoder_start_token_id=0, **sizes | config
    )


def vit(folder: Path, architecture: str = "ViTForImageClassification") -> Path:
    from transformers import ViTImageProcessor

    processor = ViTImageProcessor(size={"height": 32, "width": 32})
    config = {"image_size": 32, "patch_size": 8, "id2label": dict(enumerate(CLASSES)), **SMALL}
    return _save(folder, architecture, processor, initializer_range=0.2, **config)


def timm_resnet(folder: Path) -> Path:
    import timm
    from safetensors.torch import save_file

    torch.manual_seed(0)
    model = timm.create_model("test_resnet", num_classes=len(CLASSES), zero_init_last=False)
    preprocessing = {"input_size": [3, 32, 32], "crop_pct": 0.9, "mean": [0.5] * 3, "std": [0.25] * 3}
    config = {"architecture": "test_resnet", "num_classes": len(CLASSES), "label_names": CLASSES}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config | {"pretrained_cfg": preprocessing}))
    save_file(model.state_dict(), folder / "model.safetensors")
    return folder


def wav2vec2(folder: Path) -> Path:
    """It spells with the letters A, B and C, at 8 kHz."""
    import transformers

    folder.mkdir(parents=True, exist_ok=True)
    letters = ["<pad>", "|", *"ABC", "<s>", "</s>", "<unk>"]
    (folder / "vocab.json").write_text(json.dumps({letter: at for at, letter in enumerate(letters)}))
    transformers.Wav2Vec2CTCTokenizer(str(folder / "vocab.json")).save_pretrained(folder)
    convolutions = {"conv_dim": [16, 16], "conv_stride": [10, 8], "conv_kernel": [20, 8]}
    sizes = SMALL | {"num_hidden_layers": 1, "num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}
    extractor = transformers.Wav2Vec2FeatureExtractor(sampling_rate=8000)
    return _save(folder, "Wav2Vec2ForCTC", extractor, vocab_size=5, **convolutions, **sizes)


def whisper(folder: Path) -> Path:
    """It hears one second, at 8 kHz, in one of two languages, and writes up to 12 tokens."""
    import transformers

    marks = [
        f"<|{x}|>"
        for x in ["endoftext", "startoftranscript", "en", "de", "translate", "transcribe", "notimestamps"]
    ]
    ids = {token: at for at, token in enumerate([*(f"Ġ{word}" for word in WORDS), *marks])}
    end, start, english, german, translate, transcribe, untimed = map(ids.get, marks)
    transformers.WhisperTokenizer(ids, [], extra_special_tokens=marks[1:]).save_pretrained(folder)
    extractor = transformers.WhisperFeatureExtractor(8, 8000, hop_length=200, chunk_length=1)
    sizes = {"d_model": 32, "num_mel_bins": 8, "max_source_positions": 20, "max_target_positions": 12}
    for half in ("encoder", "decoder"):
        sizes |= {f"{half}_layers": 1, f"{half}_attention_heads": 2, f"{half}_ffn_dim": 64}
    special = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), end)
    special |= {"decoder_start_token_id": start, "begin_suppress_tokens": [end]}
    name = "WhisperForConditionalGeneration"
    _save(folder, name, extractor, vocab_size=len(ids), init_std=0.5, **sizes, **special)
    settings = {"max_length": 12, "is_multilingual": True, "no_timestamps_token_id": untimed}
    settings |= {
        "lang_to_id": {"<|en|>": english, "<|de|>": german},
        "suppress_tokens": list(range(start, len(ids))),
    }
    settings |= {"task_to_id": {"translate": translate, "transcribe": transcribe}}
    (folder / "generation_config.json").write_text(json.dumps(settings | special))
    return folder


def noise_folder(folder: Path, count: int = 4, seconds: float = 0.8) -> Path:
    """Clips at 8 kHz, each with a tone of its own."""
    import soundfile

    folder.mkdir(parents=True)
    rng, times = np.random.default_rng(0), np.arange(int(8000 * seconds)) / 8000
    for at in range(count):
        wave = 0.3 * np.sin(2000 * (1 + 2 * at) * times) + rng.normal(0, 0.01, len(times))
        soundfile.write(folder / f"{at}.wav", wave, 8000, "FLOAT")
    return folder


def yolos(folder: Path) -> Path:
    """A detector with ten boxes for an image."""
    from transformers import YolosImageProcessor

    processor = YolosImageProcessor(size={"height": 32, "width": 32})
    sizes = SMALL | {
        "num_hidden_layers": 1,
        "image_size": [32, 32],
        "patch_size": 8,
        "num_detection_tokens": 10,
    }
    labels = dict(enumerate(CLASSES))
    return _save(
        folder, "YolosForObjectDetection", processor, id2label=labels, initializer_range=0.3, **sizes
    )
