"""ONNX files as other tools write them, from their text."""

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper


def noise(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def weights(*shape, seed=0):
    """Of a size that keeps activations near 1. The first axis is taken for the outputs."""
    return noise(*shape, seed=seed + 1) / np.float32(np.prod(shape[1:])) ** 0.5


def graph(text, opset=13, as_nodes=False, **tensors):
    """`as_nodes` puts the tensors into `Constant` nodes, as PaddlePaddle does."""
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}]> own {text}')
    stored = [numpy_helper.from_array(np.asarray(array), name) for name, array in tensors.items()]
    if as_nodes:
        nodes = [
            *(onnx.helper.make_node("Constant", [], [x.name], value=x) for x in stored),
            *model.graph.node,
        ]
        del model.graph.node[:]
        model.graph.node.extend(nodes)
    else:
        model.graph.initializer.extend(stored)
    return model


def saved(model, folder, name="given.onnx", **options):
    onnx.save(model, folder / name, **options)
    return folder / name


def perceptron(inputs=32, hidden=64, outputs=24, batch="N", opset=13):
    return graph(
        f"""(float[{batch}, {inputs}] x) => (float[{batch}, {outputs}] y) {{
            [first] a = Gemm<transB=1>(x, w1, b1)
            h = Relu(a)
            [second] p = MatMul(h, w2)
            y = Add(p, b2)
        }}""",
        opset,
        w1=weights(hidden, inputs),
        b1=noise(hidden) / 4,
        w2=weights(outputs, hidden).T,
        b2=noise(outputs) / 4,
    )


def answers(path, **feed):
    return onnxruntime.InferenceSession(path).run(None, feed)


def error(found, exact):
    found, exact = np.asarray(found, np.float64), np.asarray(exact, np.float64)
    assert found.shape == exact.shape
    return np.linalg.norm(found - exact) / np.linalg.norm(exact)


def interface(path):
    session = onnxruntime.InferenceSession(path)
    facts = session.get_modelmeta()
    model = onnx.load(path)
    declared = [(x.name, x.type) for x in (*model.graph.input, *model.graph.output)]
    return declared, facts.custom_metadata_map, facts.producer_name, facts.description, facts.graph_name
