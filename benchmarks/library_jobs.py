"""Each kind of model as an application uses it: opened by its library, and scored by the field's own code."""

import csv
import json
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path

import jiwer
import numpy as np
import onnxruntime
import sacrebleu
import sentence_transformers
import soundfile
import torch
import transformers
from optimum import onnxruntime as optimum
from PIL import Image
from place import THREADS
from seqeval.metrics import f1_score
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.metrics import ndcg_score
from torchmetrics.functional.text import squad

from halka.tasks.object_detection import CONFIDENT, average_precision, boxes_in
from halka.tasks.speech_recognition import normalized

TEXT = "the film is a very good one . " * 64
ALWAYS_32 = {"min_new_tokens": 32, "max_new_tokens": 32}


class Job:
    """`task` is Optimum's name for it."""

    task: str
    opens: type

    def __init__(self, folder: Path, data: Path) -> None:
        self.folder, self.data = folder, data
        self.options = onnxruntime.SessionOptions()
        self.options.intra_op_num_threads = THREADS

    @cached_property
    def model(self):
        return self.opens.from_pretrained(self.folder, session_options=self.options)

    @cached_property
    def tokenizer(self):
        return transformers.AutoTokenizer.from_pretrained(self.folder)

    @cached_property
    def rows(self) -> list[dict]:
        with self.data.open(encoding="utf-8") as lines:
            return list(csv.DictReader(lines) if self.data.suffix == ".csv" else map(json.loads, lines))

    def tokens(self, count: int) -> dict:
        return self.tokenizer(TEXT, truncation=True, max_length=count, return_tensors="pt")

    def timed(self) -> Callable[[], object]:
        return partial(self.model, **self.tokens(128))

    def answers(self) -> list:
        raise NotImplementedError

    def score(self, answers: list, in_float: list) -> float:
        raise NotImplementedError


class Ctc(Job):
    task, opens = "automatic-speech-recognition", optimum.ORTModelForCTC

    def features(self, row: dict, seconds: int = 60) -> torch.Tensor:
        wave, rate = soundfile.read(self.data.parent / row["audio"], dtype="float32")
        extractor = transformers.AutoFeatureExtractor.from_pretrained(self.folder)
        found = extractor(wave[: seconds * rate], sampling_rate=rate, return_tensors="pt")
        return found[extractor.model_input_names[0]]

    def timed(self) -> Callable[[], object]:
        return partial(self.model, torch.randn(1, 5 * 16000))

    def answers(self) -> list:
        return [self.tokenizer.decode(self.model(self.features(x)).logits[0].argmax(-1)) for x in self.rows]

    def score(self, answers: list, in_float: list) -> float:
        return 100 * jiwer.wer([normalized(row["text"]) for row in self.rows], list(map(normalized, answers)))


class Whisper(Ctc):
    task, opens = "automatic-speech-recognition-with-past", optimum.ORTModelForSpeechSeq2Seq

    def timed(self) -> Callable[[], object]:
        return partial(self.model.generate, self.features(self.rows[0]), language="en", **ALWAYS_32)

    def answers(self) -> list:
        heard = (self.model.generate(self.features(row), language="en")[0] for row in self.rows)
        return [self.tokenizer.decode(tokens, skip_special_tokens=True) for tokens in heard]


class FasterWhisper(Whisper):
    """Its engine, CTranslate2, on the same features and with the same greedy search."""

    @cached_property
    def model(self):
        import ctranslate2

        return ctranslate2.models.Whisper(str(self.folder), compute_type="int8", intra_threads=THREADS)

    def heard(self, row: dict, **options) -> Callable[[], list]:
        import ctranslate2

        features = ctranslate2.StorageView.from_array(self.features(row).numpy())
        opening = [["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]]
        return lambda: self.model.generate(features, opening, beam_size=1, **options)[0].sequences_ids[0]

    def timed(self) -> Callable[[], object]:
        call = self.heard(self.rows[0], max_length=64, suppress_tokens=[-1, self.tokenizer.eos_token_id])
        assert len(call()) == 32
        return call

    def answers(self) -> list:
        return [self.tokenizer.decode(self.heard(row)(), skip_special_tokens=True) for row in self.rows]


class Translation(Job):
    task, opens = "text2text-generation-with-past", optimum.ORTModelForSeq2SeqLM

    def timed(self) -> Callable[[], object]:
        return partial(self.model.generate, **self.tokens(128), **ALWAYS_32)

    def answers(self) -> list:
        sources = (self.tokenizer(row["source"], return_tensors="pt") for row in self.rows)
        written = (self.model.generate(**source, max_new_tokens=64)[0] for source in sources)
        return [self.tokenizer.decode(tokens, skip_special_tokens=True) for tokens in written]

    def score(self, answers: list, in_float: list) -> float:
        return sacrebleu.corpus_chrf(answers, [[row["target"] for row in self.rows]]).score


class Tags(Job):
    task, opens = "token-classification", optimum.ORTModelForTokenClassification

    def answers(self) -> list:
        found = []
        for row in self.rows:
            tokens = self.tokenizer(row["tokens"], is_split_into_words=True, return_tensors="pt")
            tags, words = self.model(**tokens).logits[0].argmax(-1).tolist(), tokens.word_ids()
            found.append(
                [self.model.config.id2label[tags[words.index(n)]] for n in range(len(row["tokens"]))]
            )
        return found

    def score(self, answers: list, in_float: list) -> float:
        return 100 * f1_score([row["ner_tags"] for row in self.rows], answers)


class Questions(Job):
    task, opens = "question-answering", optimum.ORTModelForQuestionAnswering

    def timed(self) -> Callable[[], object]:
        return partial(self.model, **self.tokens(384))

    def answers(self) -> list:
        read = transformers.pipeline(self.task, self.model, tokenizer=self.tokenizer, device="cpu")
        return [
            read(question=x["question"], context=x["context"], max_answer_len=30)["answer"] for x in self.rows
        ]

    def score(self, answers: list, in_float: list) -> float:
        given = [{"id": str(n), "prediction_text": text} for n, text in enumerate(answers)]
        right = [{"id": str(n), "answers": row["answers"]} for n, row in enumerate(self.rows)]
        return float(squad(given, right)["f1"])


class Boxes(Job):
    """Optimum has no class for it. Every eighth image is taken."""

    task = "object-detection"

    @cached_property
    def model(self):
        return onnxruntime.InferenceSession(self.folder / "model.onnx", self.options)

    @cached_property
    def processor(self):
        return transformers.AutoImageProcessor.from_pretrained(self.folder)

    @cached_property
    def rows(self) -> list[Path]:
        return sorted(self.data.iterdir())[::8]

    def call(self, path: Path) -> Callable[[], list]:
        given = self.processor(Image.open(path).convert("RGB").resize((800, 800)), return_tensors="np")
        feed = {x.name: given[x.name] for x in self.model.get_inputs()}
        for x in self.model.get_inputs():  # Optimum's mask has a size of its own
            if x.name == "pixel_mask" and isinstance(x.shape[-1], int):
                feed[x.name] = np.ones((1, *x.shape[1:]), np.int64)
        return partial(self.model.run, ["logits", "pred_boxes"], feed)

    def timed(self) -> Callable[[], object]:
        return self.call(self.rows[0])

    def answers(self) -> list:
        outputs = (list(map(torch.from_numpy, self.call(path)())) for path in self.rows)
        return [boxes_in(self.processor.post_process_object_detection, each)[0] for each in outputs]

    def score(self, answers: list, in_float: list) -> float:
        confident = [[box for box in own if box.score > CONFIDENT] for own in in_float]
        return average_precision(answers, confident)(torch.arange(len(answers)))


class Retrieval(Job):
    task, opens = "feature-extraction", sentence_transformers.SentenceTransformer

    @cached_property
    def model(self):
        return self.opens(str(self.folder), backend="onnx", model_kwargs={"session_options": self.options})

    @cached_property
    def passages(self) -> list[str]:
        return list(dict.fromkeys(row["passage"] for row in self.rows))

    def timed(self) -> Callable[[], object]:
        return partial(self.model.encode, [" ".join(TEXT.split()[:126])])

    def answers(self) -> list:
        queries = self.model.encode([row["query"] for row in self.rows], batch_size=1)
        return self.model.similarity(queries, self.model.encode(self.passages, batch_size=1)).tolist()

    def score(self, answers: list, in_float: list) -> float:
        return 100 * ndcg_score(
            [[x == row["passage"] for x in self.passages] for row in self.rows], answers, k=10
        )


class Reranking(Retrieval):
    """Of every fourth query: its own passage among the nine others that are nearest by TF-IDF."""

    task, opens = "text-classification", sentence_transformers.CrossEncoder

    def timed(self) -> Callable[[], object]:
        return partial(self.model.predict, [("a film", " ".join(TEXT.split()[:123]))])

    def answers(self) -> list:
        words, found = TfidfVectorizer().fit(self.passages), []
        for row in self.rows[::4]:
            near = (words.transform(self.passages) @ words.transform([row["query"]]).T).toarray()[:, 0]
            rivals = [self.passages[at] for at in np.argsort(-near) if self.passages[at] != row["passage"]][
                :9
            ]
            found.append(
                self.model.predict([(row["query"], x) for x in (row["passage"], *rivals)], batch_size=1)
            )
        return found

    def score(self, answers: list, in_float: list) -> float:
        return 100 * ndcg_score([[1] + [0] * 9] * len(answers), answers, k=10)


JOBS = {
    job.__name__.lower(): job
    for job in (Whisper, Ctc, Translation, Tags, Questions, Boxes, Retrieval, Reranking)
}
