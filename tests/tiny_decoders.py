"""Tiny language models with random weights and trained tokenizers, saved as a model hub's folders."""

import json
import random
from functools import cache
from pathlib import Path

import torch

from halka.decoders import Decoder
from halka.layers import BlockStore, compress_layer, make_plain
from halka.numerics.block_bytes import from_bytes, to_bytes
from halka.numerics.blocks import BLOCK_TYPES, Blocks
from halka.solvers.block_gptq import round_blocks

FAMILIES = {  # the model's class, and its kind of tokenizer
    "llama": ("LlamaForCausalLM", "llama-bpe"),
    "mistral": ("MistralForCausalLM", "sentencepiece"),
    "qwen2": ("Qwen2ForCausalLM", "qwen2"),
    "qwen3": ("Qwen3ForCausalLM", "qwen2"),
    "gpt2": ("GPT2LMHeadModel", "gpt-2"),
    "gemma2": ("Gemma2ForCausalLM", "sentencepiece"),
    "gemma3": ("Gemma3ForCausalLM", "sentencepiece"),
    "phi3": ("Phi3ForCausalLM", "sentencepiece"),
    "granite": ("GraniteForCausalLM", "smollm"),
    "smollm3": ("SmolLM3ForCausalLM", "llama-bpe"),
    "olmo2": ("Olmo2ForCausalLM", "gpt-2"),
    "starcoder2": ("Starcoder2ForCausalLM", "smollm"),
    "mixtral": ("MixtralForCausalLM", "sentencepiece"),
    "qwen3_moe": ("Qwen3MoeForCausalLM", "qwen2"),
}
OTHERS = {"neox": ("GPTNeoXForCausalLM", "gpt-2")}  # which halka writes only from a template
_GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 20, "sliding_window": 8, "tie_word_embeddings": True}
_OWN_SETTINGS = {  # unlike the defaults wherever llama.cpp must be told
    "qwen3": {"head_dim": 32},
    "gemma2": _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 4.0},
    "gemma3": _GEMMA | {"layer_types": ["sliding_attention", "full_attention"]},
    "granite": {"embedding_multiplier": 3.0, "residual_multiplier": 0.5}
    | {"attention_multiplier": 0.2, "logits_scaling": 2.0},
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 64,
        "norm_topk_prob": True,
    },
}
VOCABULARY = 512  # the embedding's rows. As in Qwen's models, the tokenizer has a few tokens less.
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message['role'] }}\n{{ message['content'] }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_WORDS = (  # noqa: SIM905
    "the of and a in to was is for on that with by as it at from his her an were are which this be has had "
    "first one their after new who they two not but also been when during time into city river song game "
    "season film album war army king church school station team music north south later found called known "
    "built played won began between under against it's don't we'll I'M 1984 2016 7 42 1000000 café naïve "
    "Zürich 東京 (see) well-known McCoy x=1; a/b"
).split()
_MARKS = [" "] * 24 + [", ", ", ", ". ", ". ", ".\n", ".\n\n", ":\n    ", "  ", "\n 1"]
_LETTERS = r"[^\r\n\p{L}\p{N}]?\p{L}+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_ENDINGS, _OTHER, _SPACE = "(?i:'s|'t|'re|'ve|'m|'ll|'d)", r" ?[^\s\p{L}\p{N}]+", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_SPLITS = {
    "llama-bpe": [_ENDINGS, _LETTERS, r"\p{N}{1,3}", _OTHER + r"[\r\n]*", _SPACE],
    "qwen2": [_ENDINGS, _LETTERS, r"\p{N}", _OTHER + r"[\r\n]*", _SPACE],
    "gpt-4o": [
        r"[^\r\n\p{L}\p{N}]?" + f"{_UPPER}*{_LOWER}+{_ENDINGS}?",
        r"[^\r\n\p{L}\p{N}]?" + f"{_UPPER}+{_LOWER}*{_ENDINGS}?",
        r"\p{N}{1,3}",
        _OTHER + r"[\r\n/]*",
        _SPACE,
    ],
    "tekken": [
        r"[^\r\n\p{L}\p{N}]?" + f"{_UPPER}*{_LOWER}+",
        r"[^\r\n\p{L}\p{N}]?" + f"{_UPPER}+{_LOWER}*",
        r"\p{N}",
        _OTHER + r"[\r\n/]*",
        _SPACE,
    ],
}


def text(words: int, seed: int = 0) -> str:
    """Running text with Zipf's frequencies. It has about 1.5 tokens a word."""
    rng = random.Random(seed)
    chosen = rng.choices(_WORDS, [1 / (rank + 5) for rank in range(len(_WORDS))], k=words)
    return "".join(word + rng.choice(_MARKS) for word in chosen).rstrip()


def tokenizer(kind: str):
    """`kind` is "gpt-2", "smollm", "qwen2", "llama-bpe", "gpt-4o", "tekken" or "sentencepiece"."""
    from tokenizers import Tokenizer, processors
    from transformers import PreTrainedTokenizerFast

    core = Tokenizer.from_str(_trained(kind))
    special = {"eos_token": "<|endoftext|>"}
    if kind in ("llama-bpe", "tekken", "sentencepiece"):
        special = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    core.add_special_tokens([*special.values(), "<|im_start|>", "<|im_end|>"])
    core.add_tokens(["<tool_call>"])
    if "bos_token" in special:
        first = [("<s>", core.token_to_id("<s>"))]
        core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=first)
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=CHAT_TEMPLATE, **special)


@cache
def _trained(kind: str) -> str:
    from tokenizers import Regex, Tokenizer, decoders, models, normalizers, trainers
    from tokenizers import pre_tokenizers as pre

    core = Tokenizer(models.BPE(ignore_merges=kind in ("llama-bpe", "tekken")))
    if kind == "sentencepiece":
        core.pre_tokenizer = pre.Sequence([pre.Metaspace(), pre.Split("\n", "removed")])
        special = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
        trainer = trainers.BpeTrainer(vocab_size=500, special_tokens=special, show_progress=False)
        core.train_from_iterator([text(4000)], trainer)
        learnt = json.loads(core.to_str())["model"]
        merges = [tuple(pair) for pair in learnt["merges"]]
        core = Tokenizer(models.BPE(learnt["vocab"], merges, unk_token="<unk>", byte_fallback=True))
        core.pre_tokenizer = pre.Metaspace(prepend_scheme="first", split=False)
        steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)
        core.decoder = decoders.Sequence(list(steps))
        return core.to_str()
    steps = [pre.Digits(individual_digits=True)] if kind == "smollm" else []
    if kind in _SPLITS:
        steps = [pre.Split(Regex("|".join(_SPLITS[kind])), "isolated")]
    as_bytes = pre.ByteLevel(add_prefix_space=False, use_regex=kind not in _SPLITS)
    core.pre_tokenizer = pre.Sequence([*steps, as_bytes]) if steps else as_bytes
    core.decoder = decoders.ByteLevel()
    if kind == "qwen2":
        core.normalizer = normalizers.NFC()
    alphabet = pre.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=500, initial_alphabet=alphabet, show_progress=False)
    core.train_from_iterator([text(4000)], trainer)
    return core.to_str()


def decoder_model(family: str = "llama", **config):
    """Activations and attention scores are near 1 in size, so that every weight's place shows in the logits.

    `config` takes Llama's names for GPT-2's sizes too. Llama, Qwen3 and GPT-2 tie their heads.
    """
    import transformers

    name, kind = (FAMILIES | OTHERS)[family]
    words = tokenizer(kind)
    settings = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 256}
    settings |= {"vocab_size": VOCABULARY, "max_position_embeddings": 512}
    settings |= {"bos_token_id": words.bos_token_id, "eos_token_id": words.eos_token_id, "pad_token_id": None}
    if family not in ("gpt2", "neox"):
        settings |= {"num_key_value_heads": 2, "tie_word_embeddings": family in ("llama", "qwen3")}
    settings |= _OWN_SETTINGS.get(family, {}) | config
    if family == "gpt2":
        settings["n_inner"] = settings.pop("intermediate_size")
    architecture = getattr(transformers, name)
    with torch.random.fork_rng([]), torch.no_grad():
        torch.manual_seed(0)
        model = architecture(architecture.config_class(**settings))
        for path, parameter in model.named_parameters():
            if parameter.ndim == 1:
                parameter.normal_(float(path.endswith("weight") and "gemma" not in family), 0.2)
            else:
                inputs = parameter.shape[0 if family == "gpt2" and ".c_" in path else -1]
                parameter.normal_(0, (1.5 if "embed" in path or "lm_head" in path else 1) * inputs**-0.5)
    return model.eval()


def save_decoder(folder: Path, family: str = "llama", shard: bool = False, **config) -> Path:
    model = decoder_model(family, **config)
    size = sum(parameter.nbytes for parameter in model.parameters())
    model.save_pretrained(folder, max_shard_size=size // 3 if shard else 2 * size)
    tokenizer((FAMILIES | OTHERS)[family][1]).save_pretrained(folder)
    return Path(folder)


def matrices(model) -> dict[str, str]:
    """By their names in GGUF."""
    from halka.backends.gguf.arrange import arrange

    found = arrange(Decoder(model)).matrices
    return {name.removesuffix(".weight"): each[0] for name, each in found.items() if each}


def narrow(model, block: int, width: int):
    """Cut one block's MLP to its first `width` neurons, in place."""
    decoder, paths = Decoder(model), matrices(model)
    for name in ("ffn_gate", "ffn_up", "ffn_down"):
        if path := paths.get(f"blk.{block}.{name}"):
            kept = (slice(None), slice(width)) if name == "ffn_down" else slice(width)
            weight, bias = decoder.read(f"{path}.weight")[kept], decoder.layer(path).bias
            model.set_submodule(path, _linear(weight, bias if bias is None else bias[: len(weight)]))
    return model


def pack(model, types: dict[str, str]):
    """Give matrices, by their names in GGUF, random weights of a block type, as large as before. In place."""
    paths, decoder = matrices(model), Decoder(make_plain(model))
    for name, kind in ((paths[name], BLOCK_TYPES[chosen]) for name, chosen in types.items()):
        for path in decoder.layers[name]:
            layer = model.get_submodule(path)
            store = BlockStore(to_bytes(_random_blocks(kind, layer.weight.detach())), kind, layer)
            model.set_submodule(path, compress_layer(layer, {"weight": store}))
        if name == decoder.head == decoder.embedding:
            model.lm_head = compress_layer(model.lm_head, {"weight": store})
    return model


def layout_of(model):
    from halka.backends.table import BACKENDS

    return BACKENDS["gguf"].layout(Decoder(model))


def write(folder: Path, model, family: str = "llama", words=None, title: str = "tiny") -> Path:
    """The model as a GGUF file, by default with its family's tokenizer."""
    from halka.backends.gguf.vocabulary import vocabulary_of
    from halka.backends.gguf.write import write_gguf

    layout, file = layout_of(model), folder / "model.gguf"
    write_gguf(file, layout, vocabulary_of(words or tokenizer(FAMILIES[family][1]), layout.decoder), title)
    return file


def _linear(weight, bias):
    layer = torch.nn.Linear(*weight.shape[::-1], bias=bias is not None)
    layer.load_state_dict({"weight": weight} | ({} if bias is None else {"bias": bias}))
    return layer


def _random_blocks(kind, like):
    rows, columns = like.shape
    if columns % kind.block:
        return round_blocks(like, kind)
    if kind.lattice:  # any bytes are points of it
        blocks = from_bytes(torch.randint(256, (rows, kind.row_bytes(columns)), dtype=torch.uint8), kind)
        blocks.units.uniform_(0.5, 1.5)
        blocks.units *= like.std() / blocks.values().std()
        return blocks
    codes = kind.codes(kind.round_(torch.empty(rows, columns).uniform_(*kind.ends)))
    units = 0.5 + torch.rand(rows, columns // kind.block, 1)
    multiples = kind.multiples and torch.randint(*kind.multiples, (rows, columns // kind.group, 1)).float()
    if kind.offsets:  # which centre the levels on zero
        units = units * torch.tensor([1, -kind.ends[1] / 2])
        multiples = multiples if multiples is None else multiples.repeat(1, 1, 2)
    units = units * like.std() / Blocks(kind, codes, units.half(), multiples).values().std()
    return Blocks(kind, codes, units.half(), multiples)
