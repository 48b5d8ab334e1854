"""examples/web in headless Chromium, against Python on the same files."""

import json
import shutil
import threading
from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
import timm
import tiny_hub
import torch
import transformers
from browser import chromium, find_chromium
from PIL import Image
from support import stock_session

import halka
from halka.data.images import open_image
from halka.tasks import load_assets, load_task
from halka.tasks.classification import TextClassification
from halka.tasks.processors import ImageProcessor, TimmTransform

EXAMPLE = Path(__file__).parents[2] / "examples" / "web"
IMAGES = ["wide.png", "tall.png", "small.png"]
MODELS = ["resnet", "vit"]
TOLERANCE = 0.01  # float rounding may tip an activation to the next code
TIMM = {"input_size": [3, 32, 32], "crop_pct": 0.9, "mean": [0.4, 0.5, 0.6], "std": [0.2, 0.25, 0.3]}
PROCESSORS = {
    "center": TIMM | {"crop_mode": "center", "interpolation": "bicubic"},
    "squash": TIMM | {"crop_mode": "squash", "interpolation": "bilinear", "input_size": [3, 24, 32]},
    "ViT": {"size": {"height": 24, "width": 32}},
    "ConvNext": {"size": {"shortest_edge": 32}, "crop_pct": 0.9},
    "Bit": {"size": {"shortest_edge": 35}, "crop_size": {"height": 32, "width": 32}},
}
REFUSED = {
    "absent": "Cannot read /absent/halka_task.json",
    "text": "not an image classifier",
    "Levit": "uses LevitImageProcessor",
    "damaged": "cannot open model.onnx",
}

# Uses the page in a frame, as a person would. Chromium exits once all has loaded, so the server holds
# back the picture until the results have been posted.
DRIVER = """<!doctype html><img src=/hold><script type=module>
import { readSteps } from "/web/classifier.js";
import { preprocess } from "/web/preprocess.js";

const download = async (name) => new File([await (await fetch(`/${name}`)).blob()], name);

async function settled(page) {
  const status = page.getElementById("status");
  while (status.textContent.endsWith("…")) await new Promise((go) => setTimeout(go, 10));
  const rows = [...page.querySelectorAll("tr")];
  const classes = rows.map((row) => [row.lastChild.textContent, row.querySelector("meter").value]);
  return { error: page.getElementById("error").textContent, classes };
}

async function visit(address, files) {
  const frame = document.body.appendChild(Object.assign(document.createElement("iframe"), { src: address }));
  await new Promise((go) => (frame.onload = go));
  const page = frame.contentDocument, input = page.getElementById("image");
  const seen = { opened: await settled(page) };
  for (const name of input.disabled ? [] : files) {
    const chosen = new DataTransfer();
    chosen.items.add(await download(name));
    input.files = chosen.files;
    input.dispatchEvent(new Event("change"));
    seen[name] = await settled(page);
  }
  frame.remove();
  return seen;
}

async function pixels(folder, name) {
  const steps = await readSteps(`/${folder}`, await (await fetch(`/${folder}/halka_task.json`)).json());
  return [...preprocess(await createImageBitmap(await download(name)), steps)];
}

const results = {};
try {
  const plan = await (await fetch("/plan.json")).json();
  for (const [name, address] of Object.entries(plan.pages)) results[name] = await visit(address, plan.files);
  for (const [folder, name] of plan.pixels) results[`${folder}/${name}`] = await pixels(folder, name);
} finally {
  await fetch("/results", { method: "POST", body: JSON.stringify(results) });
}
</script>"""


class Handler(SimpleHTTPRequestHandler):
    def do_GET(self):
        if self.path == "/hold":
            self.server.posted.wait(100)
            self.answer_nothing()
        else:
            super().do_GET()

    def do_POST(self):
        self.server.results = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.answer_nothing()
        self.server.posted.set()

    def answer_nothing(self):
        self.send_response(204)
        self.end_headers()

    def log_message(self, *args):
        pass


def drive(site, **plan):
    (site / "driver.html").write_text(DRIVER, "utf-8-sig")
    (site / "plan.json").write_text(json.dumps(plan))
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=site)) as server:
        server.posted, server.results = threading.Event(), {}
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        try:
            done = chromium(f"http://127.0.0.1:{server.server_port}/driver.html", site / "profile")
        finally:
            server.posted.set()
            server.shutdown()
    assert server.results and "Uncaught" not in done.stderr, done.stderr
    return server.results


def write_images(folder):
    """Blocks of colour, whose edges show a wrong filter or a crop that is off by a pixel."""
    rng = np.random.default_rng(0)
    wide, tall, small = (
        Image.fromarray(rng.integers(0, 256, (3, 4, 3), dtype=np.uint8)).resize(size, Image.NEAREST)
        for size in ((101, 67), (90, 50), (20, 27))
    )
    wide.save(folder / "wide.png")
    exif = Image.Exif()
    exif[0x0112] = 6  # to be shown turned by a quarter
    tall.save(folder / "tall.png", exif=exif)
    small.save(folder / "small.png", transparency=small.getpixel((10, 13)))


def one_stage_resnet():
    torch.manual_seed(0)
    settings = TIMM | {"interpolation": "bicubic", "label_names": tiny_hub.CLASSES}
    model = timm.create_model(
        "resnet18",
        pretrained_cfg_overlay=settings,
        layers=[1, 1],
        channels=[16, 16],
        num_classes=3,
        zero_init_last=False,
    )
    model.layer2, model.layer3, model.layer4 = (torch.nn.Identity() for _ in range(3))
    torch.nn.init.normal_(model.fc.weight, std=2)
    return model.eval()


def write_assets(task, folder, settings):
    if "input_size" in settings:
        processor = TimmTransform(settings)
    else:
        processor = ImageProcessor(lambda: getattr(transformers, f"{folder.name}ImageProcessor")(**settings))
    replace(task, processor=processor).save_assets(folder)


@pytest.fixture(scope="module")
def site(tmp_path_factory, without_measuring):
    find_chromium()
    if not (EXAMPLE / "node_modules" / "onnxruntime-web").is_dir():
        pytest.skip("onnxruntime-web is not installed: run npm install in examples/web")
    site, sources = tmp_path_factory.mktemp("site"), tmp_path_factory.mktemp("sources")
    (site / "web").symlink_to(EXAMPLE)
    shutil.copytree(EXAMPLE, site / "bare", ignore=shutil.ignore_patterns("node_modules", "model"))
    write_images(site)

    data = tiny_hub.image_folder(sources / "data")
    for name in IMAGES:
        shutil.copy(site / name, data / tiny_hub.CLASSES[0])
    with without_measuring():
        halka.compress(one_stage_resnet(), data, eval_data=data, recipe="int8", out=site / "resnet")

    # The same file and assets as `compress` writes, without its seconds of measuring.
    task = load_task(tiny_hub.vit(sources / "vit"))
    batch = task.encode([str(site / name) for name in IMAGES])
    task.save_assets(site / "vit")
    halka.export(
        halka.quantize(task.model, [batch], activations="static"), site / "vit" / "model.onnx", batch
    )

    for name, settings in (PROCESSORS | {"Levit": {}}).items():
        write_assets(task, site / name, settings)
    TextClassification(**vars(task)).save_assets(site / "text")
    task.save_assets(site / "damaged")
    (site / "damaged" / "model.onnx").write_bytes((site / "vit" / "model.onnx").read_bytes()[:1000])
    return site


@pytest.fixture(scope="module")
def seen(site):
    pages = {name: f"/web/?model=/{name}" for name in (*MODELS, *REFUSED)}
    return drive(
        site,
        pages=pages | {"bare": "/bare/?model=/resnet"},
        files=[IMAGES[0], "plan.json", *IMAGES[1:]],
        pixels=[(folder, name) for folder in (*MODELS, *PROCESSORS) for name in IMAGES],
    )


@pytest.mark.parametrize("model", MODELS)
def test_the_page_shows_the_probabilities_of_pythons_onnx_runtime(site, seen, model):
    pixels = torch.tensor([seen[f"{model}/{name}"] for name in IMAGES]).view(-1, 3, 32, 32)
    expected = stock_session(site / model / "model.onnx")(pixels).softmax(-1).numpy()
    for name, probabilities in zip(IMAGES, expected, strict=True):
        shown = seen[model][name]
        assert shown["error"] == ""
        assert dict(shown["classes"]) == pytest.approx(
            dict(zip(tiny_hub.CLASSES, probabilities, strict=True)), abs=TOLERANCE
        )
        assert shown["classes"] == sorted(shown["classes"], key=lambda row: -row[1])
    assert np.ptp(expected, axis=0).max() > 10 * TOLERANCE  # or any image would pass for another


@pytest.mark.parametrize("processor", [*MODELS, *PROCESSORS])
def test_the_pixels_are_those_of_the_models_own_preprocessing(site, seen, processor):
    task = load_assets(site / processor, torch.nn.Identity())
    for name in IMAGES:
        (expected,) = task.processor([open_image(site / name)]).values()
        difference = np.abs(seen[f"{processor}/{name}"] - expected.numpy().ravel())
        # Python resizes in fixed point, so a few pixels are a level apart. A level is at most 0.02.
        assert difference.max() < 0.045 and np.mean(difference > 1e-4) < 0.05, name


@pytest.mark.parametrize(("page", "words"), [*REFUSED.items(), ("bare", "Run npm install")])
def test_the_page_says_why_it_cannot_start_and_takes_no_image(seen, page, words):
    assert words in seen[page]["opened"]["error"]
    assert list(seen[page]) == ["opened"]


def test_a_file_that_is_no_image_gets_an_error_in_place_of_the_last_answer(seen):
    shown = seen["resnet"]["plan.json"]
    assert "cannot read that file as an image" in shown["error"] and shown["classes"] == []
