import json
from types import SimpleNamespace

import onnxruntime
import pytest
import tiny_hub
import torch
import transformers
from commands import run_json
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import halka
from halka.data.coco import Box
from halka.errors import DataError
from halka.tasks import load_task
from halka.tasks.object_detection import average_precision


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_hub.yolos(tmp_path_factory.mktemp("detector"))


def detections(run, folder, files):
    """In COCO's format for results, by the processor's own steps. The data numbers its classes from 10."""
    processor, found = transformers.AutoImageProcessor.from_pretrained(folder), []
    for number, image in enumerate(map(Image.open, files)):
        logits, boxes = map(torch.as_tensor, run(processor(image, return_tensors="pt").pixel_values)[:2])
        outputs = SimpleNamespace(logits=logits, pred_boxes=boxes)
        [each] = processor.post_process_object_detection(outputs, 0, [image.size[::-1]])
        for score, label, (x, y, right, low) in zip(
            *(each[k].tolist() for k in ("scores", "labels", "boxes")), strict=True
        ):
            found.append(
                {
                    "image_id": number,
                    "category_id": 10 + label,
                    "bbox": [x, y, right - x, low - y],
                    "score": score,
                }
            )
    return found


def coco(path, files, boxes, names=tiny_hub.CLASSES):
    images = [{"id": at, "file_name": x.name, "width": 48, "height": 40} for at, x in enumerate(files)]
    annotations = [x | {"id": at, "area": 1, "iscrowd": 0} for at, x in enumerate(boxes, 1)]
    categories = [{"id": 10 + at, "name": name} for at, name in enumerate(names)]
    path.parent.mkdir(exist_ok=True)
    path.write_text(
        json.dumps({"info": {}, "images": images, "annotations": annotations, "categories": categories})
    )
    return path


def mean_ap(path, found):
    judge = COCOeval(truth := COCO(path), truth.loadRes([dict(each) for each in found]), "bbox")
    judge.evaluate()
    judge.accumulate()
    judge.summarize()
    return 100 * judge.stats[0]


def test_the_report_has_cocos_map_of_the_file_in_its_runtime(folder, tmp_path, exported_once):
    files = sorted(tiny_hub.image_folder(tmp_path, 12, ["val2017"]).glob("*/*.png"))
    model, out = load_task(folder).model, tmp_path / "out"
    old = detections(model, folder, files)
    data = coco(tmp_path / "annotations" / "instances_val2017.json", files, old[::3])
    quality = halka.compress(folder, files[0].parent, eval_data=data, recipe="int8", out=out).report.quality
    session = onnxruntime.InferenceSession(out / "model.onnx")
    new = detections(lambda x: session.run(None, {"pixel_values": x.numpy()}), folder, files)
    assert quality.scores == {"map": pytest.approx(mean_ap(data, new), abs=0.05)}
    assert quality.reference_scores == {"map": pytest.approx(mean_ap(data, old), abs=0.05)}
    confident = coco(tmp_path / "own.json", files, [each for each in old if each["score"] > 0.5])
    assert 100 > quality.agreement["same_boxes"] == pytest.approx(mean_ap(confident, new), abs=0.05)
    low, high = quality.drop_intervals["map"]
    assert low < quality.reference_scores["map"] - quality.scores["map"] < high

    best = max(new, key=lambda each: each["score"])
    first = run_json("predict", out, files[best["image_id"]])["predictions"][0]["objects"][0]
    x, y, width, height = best["bbox"]
    assert first["label"] == tiny_hub.CLASSES[best["category_id"] - 10]
    assert first["box"] == pytest.approx([x, y, x + width, y + height], abs=0.01)

    with pytest.raises(DataError, match=r"image 0: the category 'bus' is not a class"):
        halka.evaluate(out, coco(data, files, old, ["bus"] * 3))
    with pytest.raises(DataError, match=r"not in COCO's format \(KeyError: 'bbox'"):
        halka.evaluate(out, coco(data, files, [{"image_id": 0, "category_id": 10}]))


def test_a_box_that_is_no_numbers_is_refused(folder, tmp_path):
    files = sorted(tiny_hub.image_folder(tmp_path, 1, ["cat"]).glob("cat/*"))
    box = {"image_id": 0, "category_id": 10, "bbox": [float("nan"), 0, 1, 1]}
    with pytest.raises(halka.HalkaError, match="image 0: the box"):
        halka.evaluate(folder, coco(tmp_path / "cat" / "boxes.json", files, [box]))


def test_leaving_images_out_gives_the_map_of_the_rest():
    truth = [[Box(at % 2, tuple(torch.rand(4).tolist())) for at in range(3)] for _ in range(6)]
    found = [
        [
            Box(x.label, tuple((torch.tensor(x.sides) + torch.rand(4) / 20).tolist()), float(torch.rand(())))
            for x in own
        ]
        for own in truth
    ]
    whole, rest = average_precision(found, truth), average_precision(found[2:], truth[2:])
    assert whole(torch.arange(2, 6)) == pytest.approx(rest(torch.arange(4))) != whole(torch.arange(6))
