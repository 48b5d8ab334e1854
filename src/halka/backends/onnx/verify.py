"""What ONNX Runtime makes of a file."""

from collections import Counter
from pathlib import Path

import onnx
import onnxruntime

from halka.backends.onnx.file import OnnxFile
from halka.scratch import scratch_folder


def operators_after_optimization(path: Path) -> dict[str, int]:
    """What the runtime really runs: a count of each operator, after its own fusions."""
    with scratch_folder() as folder:
        options = onnxruntime.SessionOptions()
        options.optimized_model_filepath = str(folder / "optimized.onnx")
        options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights")
        OnnxFile(path, threads=1, options=options)
        nodes = onnx.load(options.optimized_model_filepath, load_external_data=False).graph.node
        return dict(Counter(node.op_type for node in nodes).most_common())
