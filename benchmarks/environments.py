"""The peers' packages. Each set is installed over halka's environment, which stays as it is."""

import subprocess
import sysconfig
import venv
from pathlib import Path
from typing import NamedTuple

from records import ROOT, WORK


class Environment(NamedTuple):
    """A row runs in it, unless it is `apart`: then only the peer does.

    It may replace halka's own dependencies only if it is apart, or `replaces`.
    """

    name: str
    versions: dict[str, str]
    apart: bool = False
    replaces: bool = False

    def python(self) -> str:
        """Installs what is missing."""
        folder = WORK / "environments" / self.name
        venv.create(folder, symlinks=True)
        [packages] = folder.glob("lib/*/site-packages")
        borrowed = f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})\n"
        Path(packages, "borrowed.pth").write_text(borrowed, encoding="utf-8")
        held = () if self.apart or self.replaces else ("-c", ROOT / "constraints.txt")
        pins = (f"{name}=={version}" for name, version in self.versions.items())
        pip = "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--no-warn-conflicts"
        subprocess.run([python := str(folder / "bin" / "python"), *pip, *held, *pins], check=True)
        return python


NNCF = Environment("nncf", {"nncf": "3.4.0"})
TORCH_PRUNING = Environment("torch-pruning", {"torch-pruning": "1.6.1"})
BREVITAS = Environment("brevitas", {"brevitas": "0.13.4"})
ONNX_TOOLS = Environment(
    "onnx-tools", NNCF.versions | {"onnxsim": "0.8.1", "rapidocr-onnxruntime": "1.4.4", "piper-tts": "1.8.0"}
)
OPTIMUM = Environment(
    "optimum",
    {"optimum": "2.1.0", "optimum-onnx": "0.1.0", "transformers": "4.57.6"}
    | {"sentence-transformers": "5.7.0", "datasets": "4.4.1", "ctranslate2": "4.9.5"},
    replaces=True,
)
TENSORFLOW = Environment("tensorflow", {"tensorflow": "2.22.1"}, apart=True)
AUTO_ROUND = Environment("auto-round", {"auto-round": "0.16.1"}, apart=True)
LLM_COMPRESSOR = Environment("llm-compressor", {"llmcompressor": "0.15.0"}, apart=True)
