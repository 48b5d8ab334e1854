import json
from functools import cache

import gguf
import pytest
from tiny_decoders import CHAT_TEMPLATE, VOCABULARY, decoder_model, text, tokenizer, write
from tokenizers import AddedToken, Tokenizer
from transformers import PreTrainedTokenizerFast

from halka.backends.gguf.header import read_header
from halka.backends.gguf.llama_cpp import LlamaCpp
from halka.backends.gguf.token_check import AWKWARD, check_tokens
from halka.backends.gguf.vocabulary import vocabulary_of
from halka.decoders import Decoder
from halka.errors import ModelError

LLAMA = LlamaCpp.find()
needs_llama = pytest.mark.skipif(LLAMA is None, reason="llama.cpp is not installed")
SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
LEGACY = {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, SPACES]}
METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "never", "split": False}
GEMMAS = {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False}
BYTES = {"type": "ByteLevel", "add_prefix_space": True, "trim_offsets": True, "use_regex": True}


@cache
def decoder():
    return Decoder(decoder_model(num_hidden_layers=1, eos_token_id=None))


def changed(kind, model=None, **parts):
    """A tokenizer with other parts in its tokenizer.json."""
    original = tokenizer(kind)
    settings = json.loads(original.backend_tokenizer.to_str()) | parts
    settings["model"] |= model or {}
    core = Tokenizer.from_str(json.dumps(settings))
    return PreTrainedTokenizerFast(tokenizer_object=core, **original.special_tokens_map)


def written(folder, words, model=None, title="tiny"):
    return write(folder, (model or decoder()).model, words=words, title=title)


def fields(file):
    return {key: field.contents() for key, field in gguf.GGUFReader(file).fields.items()}


@needs_llama
@pytest.mark.parametrize(
    ("kind", "changes", "pre"),
    [
        *((kind, {}, kind) for kind in ("gpt-2", "smollm", "qwen2", "llama-bpe", "tekken")),
        ("llama-bpe", {"model": {"ignore_merges": False}}, "smaug-bpe"),
        ("sentencepiece", {"normalizer": LEGACY, "pre_tokenizer": None}, None),
        ("sentencepiece", {"pre_tokenizer": METASPACE}, None),
        ("sentencepiece", {"normalizer": SPACES, "pre_tokenizer": GEMMAS}, None),
        ("gpt-4o", {}, "gpt-4o"),
    ],
)
def test_llama_cpp_tokenizes_alike(tmp_path, kind, changes, pre):
    words = changed(kind, **changes)
    assert vocabulary_of(words, decoder()).pre == pre
    sample = f"{AWKWARD}{text(1500, 1)}<|im_start|>user\nthe song <|im_end|>\n"
    assert LLAMA.tokenize(written(tmp_path, words), sample) == words.encode(sample)


def differences(file, words):
    return check_tokens(file, read_header(file), words, [], LLAMA)


@needs_llama
def test_mistrals_chats_and_leading_spaces_match_and_the_rest_is_told(tmp_path):
    words = tokenizer("sentencepiece")
    words.chat_template = "{{ bos_token }}" + CHAT_TEMPLATE
    chat = words.apply_chat_template([{"role": "user", "content": "the song"}], tokenize=False)
    file = written(tmp_path, words)
    assert LLAMA.tokenize(file, " the") == words.encode(" the")
    assert LLAMA.tokenize(file, chat.removeprefix("<s>")) == words.encode(chat, add_special_tokens=False)
    [note] = differences(file, words)
    assert "running text" in note and "at the start" in note

    words.chat_template = None  # so its texts begin with a word
    file = written(tmp_path, words)
    assert LLAMA.tokenize(file, "the song") == words.encode("the song")
    assert any("begins with a space" in note for note in differences(file, words))


@needs_llama
def test_a_chat_that_differs_is_told(tmp_path):
    words = tokenizer("qwen2")
    words.add_tokens([AddedToken("<|im_end|>", rstrip=True, special=True, normalized=False)], True)
    assert any(
        "a chat" in note and "<|im_end|>" in note for note in differences(written(tmp_path, words), words)
    )


@needs_llama
@pytest.mark.parametrize(("strips", "title"), [(True, "mine"), (False, "my-Phi-3")])
def test_spaces_are_stripped_as_the_tokenizer_has_it_whatever_the_models_name(tmp_path, strips, title):
    words = changed("sentencepiece", normalizer=LEGACY, pre_tokenizer=None)
    ends = [
        AddedToken(x, rstrip=strips and x != "<|endoftext|>", normalized=False)
        for x in ("<|end|>", "<|endoftext|>")
    ]
    words.add_tokens(ends, special_tokens=True)
    sample = "the<|end|>\n\nsong"
    assert LLAMA.tokenize(written(tmp_path, words, title=title), sample) == words.encode(sample)


@needs_llama
def test_an_added_token_is_kept_whole(tmp_path):
    words = tokenizer("qwen2")
    found = LLAMA.tokenize(written(tmp_path, words), "a<tool_call>b")
    assert words.convert_ids_to_tokens(found) == ["a", "<tool_call>", "b"]


def test_each_row_of_the_embedding_has_a_token_and_a_type():
    vocabulary = vocabulary_of(tokenizer("sentencepiece"), decoder())
    types = {
        x: gguf.TokenType(kind).name for x, kind in zip(vocabulary.tokens, vocabulary.types, strict=True)
    }
    assert len(types) == VOCABULARY
    shown = ["<unk>", "<s>", "<0x0A>", "▁the", "<|im_end|>", "<tool_call>", "[PAD511]"]
    assert [types[x] for x in shown] == [
        "UNKNOWN",
        "CONTROL",
        "BYTE",
        "NORMAL",
        "CONTROL",
        "USER_DEFINED",
        "UNUSED",
    ]


def test_chat_templates_are_in_the_file(tmp_path):
    words = tokenizer("qwen2")
    assert fields(written(tmp_path, words))["tokenizer.chat_template"] == CHAT_TEMPLATE
    words.chat_template = {"default": CHAT_TEMPLATE, "tool_use": "{{ tools }}"}
    found = fields(written(tmp_path, words))
    assert found["tokenizer.chat_template"] == CHAT_TEMPLATE
    assert found["tokenizer.chat_template.tool_use"] == "{{ tools }}"


def test_the_model_adds_its_ends_of_generation(tmp_path):
    words, model = tokenizer("qwen2"), decoder_model("qwen2")
    turn = words.convert_tokens_to_ids("<|im_end|>")
    model.generation_config.eos_token_id = [turn, words.eos_token_id]
    found = fields(written(tmp_path, words, Decoder(model)))
    assert [found[f"tokenizer.ggml.{role}_token_id"] for role in ("eos", "eot")] == [words.eos_token_id, turn]
    assert not found["tokenizer.ggml.add_bos_token"]


@pytest.mark.parametrize(
    ("kind", "changes", "cause"),
    [
        ("gpt-2", {"normalizer": {"type": "Lowercase"}}, "Lowercase"),
        ("gpt-2", {"pre_tokenizer": BYTES}, "add_prefix_space"),
        ("gpt-2", {"pre_tokenizer": {"type": "Whitespace"}}, "neither works on bytes"),
        ("gpt-2", {"model": {"end_of_word_suffix": "</w>"}}, "end_of_word_suffix"),
        ("gpt-2", {"model": {"type": "WordLevel", "unk_token": "a"}}, "WordLevel"),
        ("qwen2", {"model": {"ignore_merges": True}}, "ignore_merges=True"),
        ("sentencepiece", {"normalizer": {"type": "NFKC"}}, "NFKC"),
    ],
)
def test_a_tokenizer_without_an_equal_is_refused(kind, changes, cause):
    with pytest.raises(ModelError, match=f"{cause}.*'onnx'"):
        vocabulary_of(changed(kind, **changes), decoder())


def test_a_tokenizer_must_fit_the_embedding():
    with pytest.raises(ModelError, match="500 tokens, and the model's embedding has 300 rows"):
        vocabulary_of(tokenizer("gpt-2"), Decoder(decoder_model(vocab_size=300)))
