"""Language models without a peer: the time and memory of a large one, and a published perplexity."""

import json
import subprocess

import torch
import transformers
from language_cases import GPT2, PUBLISHED, SHAPES
from language_texts import WINDOWS
from place import Place
from safetensors.torch import save_file
from tokenizers import ByteLevelBPETokenizer

from halka.report import Report

_WINDOWS_ON_A_CPU = 2


def large(name: str, place: Place) -> dict:
    """Random weights, in a shard for each block."""
    (folder := place.work / "model").mkdir()
    config = transformers.LlamaConfig(**SHAPES[name], architectures=["LlamaForCausalLM"])
    with torch.device("meta"):
        shapes = {key: x.shape for key, x in transformers.LlamaForCausalLM(config).state_dict().items()}
    shards = {key: f"{'-'.join(key.split('.')[:3])}.safetensors" for key in shapes}
    for shard in dict.fromkeys(shards.values()):
        own = {key: shape for key, shape in shapes.items() if shards[key] == shard}
        values = {
            n: torch.ones(s) if len(s) == 1 else torch.empty(s).normal_(std=0.02) for n, s in own.items()
        }
        save_file({key: x.bfloat16() for key, x in values.items()}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shards}))
    text, core = place.data / "wikitext2/valid.txt", ByteLevelBPETokenizer()
    core.train([str(text)], 8000, special_tokens=["<unk>", "<s>", "</s>"], show_progress=False)
    transformers.PreTrainedTokenizerFast(tokenizer_object=core._tokenizer, eos_token="</s>").save_pretrained(
        folder
    )
    config.save_pretrained(folder)

    flags = ["--target=gguf", "--recipe=q4_0", f"--data={text}", "--eval-samples=1"]
    flags += (
        ["--device=cuda", f"--samples={WINDOWS}"]
        if name.endswith("cuda")
        else [f"--samples={_WINDOWS_ON_A_CPU}"]
    )
    run = place.compress(folder, out := place.work / "halka", *flags)
    parameters = sum(shape.numel() for shape in shapes.values())
    return run | {"windows": Report.load(out).calibration_samples, "parameters": parameters}


def perplexity(place: Place) -> dict:
    # The published script joins the data set's rows by blank lines. A blank line of the file is an empty row.
    lines = (place.data / "wikitext2/valid.txt").read_text(encoding="utf-8").splitlines(True)
    joined = place.work / "joined.txt"
    joined.write_text("\n\n".join(line if line.strip() else "" for line in lines), encoding="utf-8")
    flags = f"--data={joined}", f"--seq-len={PUBLISHED['window']}", "--samples=1000", "--json"
    found = json.loads(subprocess.check_output([place.halka_python, "-m", "halka", "evaluate", GPT2, *flags]))
    return {"perplexity": found["scores"]["perplexity"], "windows": found["samples"]}
