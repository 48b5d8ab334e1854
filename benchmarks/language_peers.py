"""auto-round and llm-compressor, which run in an environment of their own. It has no need of halka.

python language_peers.py TOOL MODEL WINDOWS.json OUT [TYPE ITERATIONS]
"""

import json
import sys

import torch


def auto_round(model, windows, out, kind, iterations):
    """From a new copy of the model: its converter refuses the masks that GPT-2's own files hold."""
    from auto_round import AutoRound
    from transformers import AutoModelForCausalLM, AutoTokenizer

    for part in (AutoModelForCausalLM, AutoTokenizer):
        part.from_pretrained(model).save_pretrained(copy := f"{out}-original")
    data = [torch.tensor([window]) for window in windows]
    sizes = {"nsamples": len(data), "seqlen": len(windows[0]), "batch_size": 2}
    tool = AutoRound(
        copy, scheme=f"GGUF:{kind}", iters=int(iterations), dataset=data, device_map="cpu", **sizes
    )
    tool.quantize_and_save(out, format=f"gguf:{kind.lower()}")


def llm_compressor(model, windows, out):
    """GPTQ at its defaults, in halka's groups of 32: the usual 128 does not divide SmolLM2's rows."""
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import GPTQModifier

    weights = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 32}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    oneshot(
        model=model,
        dataset=Dataset.from_dict({"input_ids": windows, "attention_mask": [[1] * len(x) for x in windows]}),
        recipe=GPTQModifier(config_groups=groups, ignore=["lm_head"]),
        max_seq_length=len(windows[0]),
        num_calibration_samples=len(windows),
        output_dir=out,
    )


if __name__ == "__main__":
    tool, name, file, *rest = sys.argv[1:]
    with open(file) as opened:
        {"auto-round": auto_round, "llm-compressor": llm_compressor}[tool](name, json.load(opened), *rest)
