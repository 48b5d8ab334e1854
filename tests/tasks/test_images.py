"""Image folders, tables of images, and the modes that photographs come in."""

import io
import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import timm
import tiny_hub
import torch
from PIL import Image
from safetensors.torch import load_file

from halka.data import images
from halka.data.labels import Classes
from halka.errors import DataError
from halka.tasks import ReadOptions, task_for

ORANGE, GREY, WHITE = (255, 128, 0), (128, 128, 128), (255, 255, 255)


def labels(dataset):
    return torch.cat([batch["labels"] for batch in dataset]).tolist()


def pixels(dataset):
    return torch.cat([batch["x"] for batch in dataset])


@pytest.fixture
def photos(tmp_path):
    return tiny_hub.image_folder(tmp_path / "photos")


@pytest.mark.parametrize(
    ("name", "image", "colour"),
    [
        ("grey.jpg", Image.new("L", (8, 8), 128), GREY),
        ("cmyk.jpg", Image.new("RGB", (8, 8), ORANGE).convert("CMYK"), ORANGE),
        ("opaque.png", Image.new("RGBA", (8, 8), (*ORANGE, 255)), ORANGE),
        ("clear.png", Image.new("RGBA", (8, 8), (0, 0, 0, 0)), WHITE),
        ("palette.gif", Image.new("RGB", (8, 8), ORANGE), ORANGE),
        ("deep.png", Image.fromarray(np.full((8, 8), 128 * 257, np.uint16)), GREY),
    ],
)
def test_every_mode_becomes_rgb(tmp_path, name, image, colour):
    image.save(tmp_path / name)
    assert images.open_image(tmp_path / name).getpixel((4, 4)) == pytest.approx(colour, abs=2)


def test_exif_rotation(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (20, 10)).save(tmp_path / "a.jpg", exif=exif)
    assert images.open_image(tmp_path / "a.jpg").size == (10, 20)


def test_class_folders_with_stray_files(task_of, photos, write):
    (photos / "cat/0.png").rename(photos / "cat/0.PNG")
    (photos / "sea lion").rename(photos / "Sea_Lion")
    (photos / "dog/up").symlink_to(photos)
    for name in ("Thumbs.db", "cat/._0.png", "__MACOSX/cat/0.png", ".cache/0.png"):
        write(f"photos/{name}", "junk")
    dataset = task_of("timm").read(photos, ReadOptions(batch_size=4))
    assert (labels(dataset), len(dataset), dataset.samples) == ([2, 2, 0, 0, 1, 1], 2, 6)
    assert dataset.notes == ["Skipped 1 files that are not images: 'Thumbs.db'."]


def test_folders_that_are_not_classes(task_of, photos, tmp_path):
    task = task_of("timm")
    assert not task.read(photos / "cat").scored
    assert "name no class" in task.read(tiny_hub.image_folder(tmp_path / "b", 1, ["may", "june"])).notes[0]
    (photos / "dog").rename(photos / "wolf")
    with pytest.raises(DataError, match="'wolf' is not a class"):
        task.read(photos)
    assert task.read(photos, ReadOptions(labelled=False)).samples == 6


def test_imagenet_classes_by_synset_name_and_index(tmp_path):
    task = task_for(timm.create_model("test_resnet"))
    folder = tiny_hub.image_folder(tmp_path, 1, ["007", "great_white_shark", "n01443537"])
    assert labels(task.read(folder)) == [7, 2, 1]
    assert len(Classes(["crane, a bird", "crane, a machine"]).candidates("Crane")) == 2


def test_nameless_classes_follow_all_folders_not_the_sampled_ones(tmp_path):
    folder = tiny_hub.image_folder(tmp_path, 1, list("abcdef"))
    first, second = labels(task_for(torch.nn.Conv2d(3, 6, 1)).read(folder, ReadOptions(samples=2)))
    assert first < 3 <= second


def test_tables_of_images_match_the_folder(task_of, photos, write, tmp_path):
    task, paths = task_of("timm"), sorted(photos.glob("*/*"))
    listed = "".join(f"photos\\{path.parent.name}\\{path.name};{path.parent.name}\n" for path in paths)
    records = [
        {"image": {"bytes": p.read_bytes(), "path": None}, "label": i // 2} for i, p in enumerate(paths)
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "a.parquet")
    np.savez(tmp_path / "a.npz", images=[np.asarray(Image.open(path)) for path in paths], y=np.arange(6) // 2)
    for path in (write("a.csv", "File Name;Class\n" + listed), tmp_path / "a.parquet", tmp_path / "a.npz"):
        dataset = task.read(path)
        assert torch.equal(pixels(dataset), pixels(task.read(photos)))
        assert labels(dataset) == [0, 0, 1, 1, 2, 2]


def test_bad_images_are_named_before_any_work(task_of, photos, write, monkeypatch):
    def refused(path, message):
        with pytest.raises(DataError, match=message):
            task_of("timm").read(path, ReadOptions(batch_size=1))

    refused(write("a.csv", "image\nphotos/cat/0.png\nlost.png\n"), "line 3: there is no image 'lost.png'")
    refused(write("empty/notes.txt", "").parent, "holds no images")
    whole = io.BytesIO()
    Image.open(photos / "cat/0.png").save(whole, "JPEG")
    for content in (b"<html>", whole.getvalue()[:-200]):
        write("photos/dog/z.jpg", content)
        refused(photos, r"z\.jpg is not a readable image")
    monkeypatch.setattr(images, "MAX_IMAGE_PIXELS", 100)
    refused(photos, "limit of 100 pixels")


def test_preprocessing_is_the_models_own(task_of, folder_of, photos):
    from transformers import AutoImageProcessor

    path = photos / "cat/0.png"
    theirs = AutoImageProcessor.from_pretrained(folder_of("vit"))(Image.open(path), return_tensors="pt")
    assert torch.equal(task_of("vit").encode([str(path)])["pixel_values"], theirs["pixel_values"])
    saved = json.loads((folder_of("timm") / "config.json").read_text())["pretrained_cfg"]
    model = timm.create_model("test_resnet", num_classes=3, pretrained_cfg=saved).eval()
    model.load_state_dict(load_file(folder_of("timm") / "model.safetensors"))
    x = timm.data.create_transform(**timm.data.resolve_model_data_config(model))(Image.open(path))[None]
    assert x.shape == (1, 3, 32, 32)
    assert torch.equal(task_of("timm").model(**task_of("timm").encode([str(path)])), model(x))
