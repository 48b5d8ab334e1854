"""Tiny models, each built and loaded once."""

from functools import cache, partial

import pytest
import tiny_hub

from halka.tasks import load_task

BUILDERS = {
    "bert": tiny_hub.bert,
    "masked-lm": partial(tiny_hub.bert, architecture="BertForMaskedLM"),
    "tagger": partial(tiny_hub.bert, architecture="BertForTokenClassification"),
    "embedder": partial(tiny_hub.sentence_transformer, dense=True),
    "gpt2": tiny_hub.gpt2,
    "llama": tiny_hub.llama,
    "t5": tiny_hub.t5,
    "vit": tiny_hub.vit,
    "backbone": partial(tiny_hub.vit, architecture="ViTModel"),
    "timm": tiny_hub.timm_resnet,
}


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    return cache(lambda name: BUILDERS[name](tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="session")
def task_of(folder_of):
    return cache(lambda name: load_task(folder_of(name)))


@pytest.fixture
def write(tmp_path):
    def write(name, content, encoding="utf-8"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode(encoding))
        return path

    return write
