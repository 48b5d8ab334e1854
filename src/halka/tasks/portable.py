"""A preprocessor's files, put so that transformers 4 and transformers.js read them as transformers 5 does."""

from pathlib import Path
from typing import Any

from halka.errors import is_absolute_path, require
from halka.models.hub import read_json, write_json


def make_portable(file: Path) -> None:
    """One of the `*_config.json` files. It also loses any path on the machine that saved it."""
    settings = read_json(file)
    kept = {name: value for name, value in settings.items() if not is_absolute_path(value)}
    if kept.get("tokenizer_class") == "TokenizersBackend":
        kept["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(extra := kept.get("extra_special_tokens"), list):
        del kept["extra_special_tokens"]
        kept["additional_special_tokens"] = extra
    if kept != settings:
        write_json(file, kept)
    inner = kept.get("image_processor") or kept.get("feature_extractor")
    if isinstance(inner, dict) and not (alone := file.with_name("preprocessor_config.json")).exists():
        write_json(alone, inner)


def write_ctc_tokenizer(tokenizer: Any, file: Path) -> None:
    """The tokenizer.json that such models come without, and that transformers.js cannot do without."""
    library, between = require("tokenizers", "audio"), tokenizer.word_delimiter_token
    core = library.Tokenizer(library.models.WordLevel(tokenizer.get_vocab(), tokenizer.unk_token))
    core.normalizer = library.normalizers.Replace(" ", between)
    core.pre_tokenizer = library.pre_tokenizers.Split("", "isolated")
    core.decoder = library.decoders.CTC(tokenizer.pad_token, between)
    core.save(str(file))
