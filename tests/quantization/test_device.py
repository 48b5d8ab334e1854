import os
import subprocess
import sys
from pathlib import Path


def test_no_tensor_of_a_language_models_run_is_made_on_the_wrong_device(tmp_path):
    script = Path(__file__).with_name("on_a_device.py")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "HALKA_LLAMA_CPP": str(tmp_path)}
    command = [sys.executable, "-X", "utf8", script, tmp_path]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", env=environment)
    assert done.returncode == 0, done.stderr[-4000:]
    found = {name: float(kl) for name, kl in map(str.split, done.stdout.splitlines())}
    assert found["lattice"] < 0.1 and found["mix"] < 0.01 and found["w8a8"] < 0.002
