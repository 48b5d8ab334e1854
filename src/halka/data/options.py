"""How to read a data file, and how large it may be."""

from dataclasses import dataclass

from halka.errors import DataError

MAX_SAMPLES = 100_000
MAX_TEXT_BYTES = 10**9
MAX_JSON_BYTES = 10**8  # one JSON document is parsed whole
MAX_BINARY_BYTES = 20 * 10**9
MAX_ROW_CHARACTERS = 10**7
MAX_FOLDER_FILES = 2_000_000
MAX_IMAGE_PIXELS = 80_000_000
MAX_CLIP_SECONDS = 60  # attention takes memory by the square of that


@dataclass(frozen=True)
class ReadOptions:
    """Columns are given by name or by position from 1; "none" turns the pair or label column off."""

    samples: int | None = None  # None: all, up to MAX_SAMPLES
    batch_size: int | None = None
    seq_len: int | None = None  # texts are cut to it; the window of a language model
    seed: int = 0
    text_column: str | None = None
    pair_column: str | None = None
    image_column: str | None = None
    audio_column: str | None = None
    label_column: str | None = None
    labelled: bool = True  # False: labels are neither needed nor checked
    evaluating: bool = False  # which split of a data set's folder is meant
    encoding: str | None = None  # of text files without a byte-order mark; by default UTF-8

    def __post_init__(self) -> None:
        for name, least in (("samples", 1), ("batch_size", 1), ("seq_len", 2)):
            value = getattr(self, name)
            if value is not None and value < least:
                raise DataError(f"--{name.replace('_', '-')} must be at least {least}, not {value}.")
        try:
            b"text".decode(self.encoding or "utf-8", errors="ignore")
        except (LookupError, ValueError):
            raise DataError(
                f"--encoding {self.encoding!r} is no encoding of text. Give a name such as cp1250 or latin-1."
            ) from None
        if self.limit > MAX_SAMPLES:
            raise DataError(f"halka reads at most {MAX_SAMPLES:,} samples; {self.limit:,} were asked for.")

    @property
    def limit(self) -> int:
        return self.samples or MAX_SAMPLES

    @property
    def wants_labels(self) -> bool:
        return self.labelled and (self.label_column or "").casefold() != "none"


def check_size(name: object, size: int, limit: int) -> None:
    if size > limit:
        raise DataError(
            f"{name} is larger than {limit / 1e9:g} GB, the limit for this kind of file. "
            "Give a part of it: a few thousand samples are enough."
        )
