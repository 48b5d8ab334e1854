"""Runs in the libraries' environment. For each output folder that it reads, it prints a line of JSON."""

import importlib.util
import json
import os
import sys
import traceback
from contextlib import redirect_stdout
from pathlib import Path

import soundfile
import torch
import transformers.pipelines.automatic_speech_recognition as speech

assert importlib.util.find_spec("halka") is None
speech.ffmpeg_read = lambda *_: soundfile.read("clip.wav", dtype="float32")[0]  # which spares us the program


def answers():
    """What the report's lines give, and what their model answers to the call in call.pt."""
    found = {}
    exec(json.loads(Path("report.json").read_text())["details"]["library_usage"], found)
    if "answer" not in found:
        return {"output": found.get("vectors", found.get("scores")).tolist()}
    model, call = found["model"], torch.load("call.pt")
    output = model.generate(**call) if "num_beams" in call else model(**call)[0]
    return {"answer": found["answer"], "output": output.tolist()}


for line in sys.stdin:
    os.chdir(line.strip())
    try:
        with redirect_stdout(sys.stderr):
            result = answers()
    except Exception:
        result = {"error": traceback.format_exc()}
    print(json.dumps(result, default=float), flush=True)
