"""ONNX files from elsewhere, each in the application that runs it."""

import csv
import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import jiwer
import numpy as np
import torch
from feeds import Feed
from huggingface_hub import hf_hub_download
from PIL import Image, ImageDraw, ImageFont
from place import THREADS
from runtimes import onnx_runtime
from scipy.signal import resample_poly

from halka.models.hub import fetch
from halka.tasks import ReadOptions, load_task
from halka.tasks.processors import load_tokenizer
from halka.tasks.speech_recognition import normalized

Files = dict[str, Path]


class Application:
    """`files` are the float ones, by their parts in it."""

    files: Files
    flags: tuple[str, ...] = ()

    def __init__(self, data: Path, work: Path) -> None:
        self.data, self.work = data, work

    def calls(self) -> dict[str, list[Feed]]:
        """For each file, those to calibrate on. The first is timed."""
        raise NotImplementedError

    def answers(self, files: Files) -> list:
        raise NotImplementedError

    def score(self, answers: list, in_float: list) -> float:
        raise NotImplementedError

    def column(self, file: str, name: str) -> list[str]:
        with (self.data / file).open(encoding="utf-8") as lines:
            return [row[name] for row in csv.DictReader(lines)]

    def sentences(self, file: str) -> list[str]:
        """Plain ones, from Wikipedia."""
        text = (self.data / "wikitext2" / file).read_text(encoding="utf-8")
        return [
            each.replace(" ,", ",") + "."
            for each in re.findall(r"(?<= \. )[A-Z][A-Za-z ,]{40,130}(?= \. )", text)
        ]


class MiniLM(Application):
    @cached_property
    def files(self) -> Files:
        return {"model": fetch("Xenova/all-MiniLM-L6-v2") / "onnx/model.onnx"}

    def feeds(self, texts: list[str]) -> list[Feed]:
        tokenizer = load_tokenizer(self.files["model"].parents[1])
        return [dict(tokenizer(text, truncation=True, max_length=128, return_tensors="np")) for text in texts]

    def calls(self) -> dict[str, list[Feed]]:
        texts = self.sentences("valid.txt")[:511]
        return {"model": self.feeds([" ".join(texts[:20]), *texts])}

    def answers(self, files: Files) -> list:
        predict = onnx_runtime(files["model"])
        return [predict(feed)[0].mean(0) for feed in self.feeds(self.column("stsb/dev.csv", "sentence1"))]

    def score(self, answers: list, in_float: list) -> float:
        return float(
            torch.cosine_similarity(*(torch.tensor(np.array(x)) for x in (answers, in_float))).mean()
        )


class Ocr(Application):
    """On pages of eight lines, in the fonts that come with Matplotlib."""

    @cached_property
    def files(self) -> Files:
        import rapidocr_onnxruntime

        folder = Path(rapidocr_onnxruntime.__file__).with_name("models")
        return {part: folder / f"ch_PP-OCRv4_{part}_infer.onnx" for part in ("det", "rec")}

    def engine(self, files: Files):
        from rapidocr_onnxruntime import RapidOCR

        paths = {f"{part}_model_path": str(path) for part, path in files.items()}
        return RapidOCR(**paths, intra_op_num_threads=THREADS)

    def pages(self, file: str, count: int) -> Iterator[np.ndarray]:
        from matplotlib.font_manager import findfont

        random, texts = np.random.default_rng(len(file)), iter(self.sentences(file))
        fonts = [
            findfont(name) for name in ("DejaVu Sans", "DejaVu Serif", "DejaVu Sans Mono", "STIXGeneral")
        ]
        for _ in range(count):
            page = Image.new("RGB", (736, 736), tuple(random.integers(200, 256, 3).tolist()))
            for line in range(8):
                font = ImageFont.truetype(random.choice(fonts), int(random.integers(20, 29)))
                text, ink = next(texts)[:38].rpartition(" ")[0], tuple(random.integers(0, 90, 3).tolist())
                ImageDraw.Draw(page).text((int(random.integers(10, 50)), 30 + 85 * line), text, ink, font)
            yield np.array(page)

    def calls(self) -> dict[str, list[Feed]]:
        engine, seen = self.engine(self.files), {"det": [], "rec": []}

        def recording(part: str, run):
            return lambda x: (seen[part].extend({"x": row[None]} for row in x), run(x))[1]

        engine.text_det.infer = recording("det", engine.text_det.infer)
        engine.text_rec.session = recording("rec", engine.text_rec.session)
        for page in self.pages("valid.txt", 20):
            engine(page)
        return seen

    def answers(self, files: Files) -> list:
        engine, lines = self.engine(files), []
        for page in self.pages("test-head.txt", 25):
            found = engine(page)[0] or []
            lines += [" ".join(text for box, text, _ in found if box[0][1] // 85 == at) for at in range(8)]
        return lines

    def score(self, answers: list, in_float: list) -> float:
        return 100 * float(np.mean([ours == theirs for ours, theirs in zip(answers, in_float, strict=True)]))


class Voice(Application):
    """Piper speaks with its usual noise, and whisper-base listens."""

    repository, name = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"

    @cached_property
    def files(self) -> Files:
        return {"model": Path(hf_hub_download(self.repository, self.name))}

    def voice(self, files: Files):
        import onnxruntime
        from piper import PiperVoice

        onnxruntime.set_seed(0)
        return PiperVoice.load(files["model"], hf_hub_download(self.repository, f"{self.name}.json"))

    @cached_property
    def spoken(self) -> list[str]:
        return self.sentences("test-head.txt")[:80]

    def calls(self) -> dict[str, list[Feed]]:
        voice, feeds = self.voice(self.files), []
        scales = np.float32([voice.config.noise_scale, voice.config.length_scale, voice.config.noise_w_scale])
        for text in self.sentences("valid.txt")[:40]:
            ids = voice.phonemes_to_ids(voice.phonemize(text)[0])
            feeds.append({"input": np.array([ids]), "input_lengths": np.array([len(ids)]), "scales": scales})
        return {"model": feeds}

    def answers(self, files: Files) -> list:
        from transformers import pipeline

        voice, listen = self.voice(files), pipeline("automatic-speech-recognition", "openai/whisper-base")
        waves = (
            np.concatenate([x.audio_float_array for x in voice.synthesize(text)]) for text in self.spoken
        )
        options = {"language": "en", "num_beams": 1}
        return [
            listen(resample_poly(wave, 16000, voice.config.sample_rate), generate_kwargs=options)["text"]
            for wave in waves
        ]

    def score(self, answers: list, in_float: list) -> float:
        return 100 * jiwer.wer(list(map(normalized, self.spoken)), list(map(normalized, answers)))


class ResNet(Application):
    model, calibration = "timm/resnet18.a1_in1k", "imagenet/calibration"
    flags = "--samples=256", "--eval-samples=256"  # the defaults for images, so that arrays are split alike

    @cached_property
    def task(self):
        return load_task(self.model)

    @cached_property
    def files(self) -> Files:
        if not (path := self.work / "resnet18.onnx").exists():
            example, free = torch.zeros(2, 3, 224, 224), {"x": {0: "batch"}}
            torch.onnx.export(self.task.model, (example,), path, dynamic_shapes=free, external_data=False)
        return {"model": path}

    def feeds(self, path: str, samples: int) -> list[Feed]:
        batches = self.task.read(self.data / path, ReadOptions(samples=samples, batch_size=1, labelled=False))
        return [{"x": batch["x"].numpy()} for batch in batches]

    def calls(self) -> dict[str, list[Feed]]:
        return {"model": self.feeds(self.calibration, 512)}

    def answers(self, files: Files) -> list:
        predict = onnx_runtime(files["model"])
        return [int(predict(feed).argmax()) for feed in self.feeds("imagenet/eval.csv", 650)]

    score = Ocr.score


APPLICATIONS = {"minilm": MiniLM, "ocr": Ocr, "voice": Voice, "resnet18": ResNet}
