"""A lifted graph answers as ONNX Runtime does."""

import numpy as np
import pytest
import torch
from onnx_graphs import answers, graph, noise, saved, weights

import halka

X = noise(2, 4, 9, 7)
TENSORS = {
    "w": weights(6, 4, 3, 2),
    "depthwise": weights(4, 1, 3, 3),
    "transposed": weights(4, 3, 3, 2),
    "matrix": weights(7, 5),
    "table": noise(10, 8),
    "b6": noise(6),
    "c6": noise(6, 1, 1),
    "b5": noise(5),
    "positive6": 1 + noise(6) ** 2,
    "b4": noise(4),
    "b7": noise(7),
    "half": np.float32(0.5),
    "none": np.zeros(0, np.float32),
    "twice": np.float32([1, 1, 2, 2]),
    "odd": np.float32([1, 1, 1.5, 0.7]),
    "rows": np.array([[-1, 3], [0, -10]]),
    **{f"i{n}".replace("-", "m"): np.array([n]) for n in (-100, -2, -1, 0, 1, 2, 3, 100)},
    "zero": np.array(0),
    "three": np.array(3),
    "sides": np.array([0, 0, 1, 2, 0, 0, 2, 0]),
}
# Each has its opset, and whether a gradient passes, which shows that PyTorch ran it.
CASES = [
    (11, True, "y = Conv<pads=[0,1,2,0], strides=[2,1], dilations=[1,2]>(x, w, b6)"),
    (11, True, 'y = Conv<auto_pad="SAME_UPPER", strides=[2,3]>(x, w)'),
    (11, True, 'y = Conv<auto_pad="SAME_LOWER", group=4, strides=[2,2]>(x, depthwise, b4)'),
    (
        11,
        True,
        "a = Conv(x, w, b6) b = BatchNormalization(a, b6, b6, b6, positive6) c = Mul(c6, b) y = Sub(c, half)",
    ),
    (11, True, "a = Conv(x, w) b = Div(a, c6) y = Sub(half, b)"),
    (11, True, "a = Conv(x, w) b = Add(a, b6) y = Mul(b, b)"),  # along the width, which is 6 too
    (11, True, "y = ConvTranspose<pads=[1,0,0,1], strides=[2,2], output_padding=[1,0]>(x, transposed)"),
    (11, True, 'y = ConvTranspose<auto_pad="SAME_UPPER", strides=[2,2]>(x, transposed)'),
    (
        11,
        True,
        "a = ConvTranspose<output_shape=[18,14], strides=[2,2], group=2>(x, transposed) y = Mul(a, c6)",
    ),
    (11, True, "a = MatMul(x, matrix) b = Add(b5, a) y = Softmax<axis=2>(b)"),
    (11, True, "a = Flatten<axis=3>(x) y = Gemm<alpha=2.0, beta=0.5>(a, matrix, b5)"),
    (11, True, "a = Gather(table, rows) b = ReduceMean<keepdims=0>(x) y = Mul(a, b)"),
    (11, True, "y = Slice(x, im2, im100, i2, im2)"),
    (11, True, "a, b = Split<axis=3, split=[3,4]>(x) y = Concat<axis=-1>(b, a)"),
    (11, True, "a = Unsqueeze<axes=[-1,1]>(x) b = Squeeze<axes=[1]>(a) y = Transpose(b)"),
    (11, True, 'a = Pad<mode="reflect">(x, sides) y = Pad(a, sides, half)'),
    (11, True, 'y = MaxPool<kernel_shape=[2,3], strides=[2,2], auto_pad="SAME_UPPER">(x)'),
    (11, True, "y = AveragePool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1], ceil_mode=1>(x)"),
    (11, False, "y = AveragePool<kernel_shape=[3,3], pads=[0,0,2,1]>(x)"),
    (
        11,
        True,
        'y = Resize<coordinate_transformation_mode="asymmetric", nearest_mode="floor">(x, none, twice)',
    ),
    (11, True, 'y = Resize<mode="linear">(x, none, twice)'),
    (11, False, 'y = Resize<mode="cubic">(x, none, odd)'),
    (11, True, "a = DepthToSpace<blocksize=2>(x) b = HardSigmoid(a) y = Clip(b, half)"),
    (11, False, "a, at = TopK(x, i2) b = Cast<to=1>(at) y = Add(a, b)"),
    (13, True, "s = Shape(x) n = Slice(s, i2, i3) h = Div(n, i2) y = Slice(x, h, i100, i2)"),
    (
        13,
        True,
        "s = Shape(x) n = Gather(s, zero) u = Unsqueeze(n, i0) t = Concat<axis=0>(u, im1) y = Reshape(x, t)",
    ),
    (13, True, "a = ReduceSum(x, i1) s = Shape(x) y = Expand(a, s)"),
    (17, True, "a = LayerNormalization(x, b7, b7) y = InstanceNormalization(a, b4, b4)"),
    (18, True, "a, b, c = Split<axis=3, num_outputs=3>(x) d = ReduceL2(b, i3) y = Mul(d, c)"),
    (23, True, "a = RMSNormalization(x, b7) y = Attention<is_causal=1>(a, x, x)"),
    (13, False, "s = SplitToSequence<axis=1>(x) a = SequenceAt(s, three) y = Relu(a)"),
    (
        13,
        True,
        """last, y = Loop(three, , x) <body = inner (int64 turn, bool go, float[2,4,9,7] z)
            => (bool on, float[2,4,9,7] next, float[2,4,9,5] seen) {
            on = Identity(go) next = Tanh(z) seen = MatMul(next, matrix) }>""",
    ),
    (
        13,
        True,
        "n = Cast<to=6>(three) o = Div(n, n) r = Range(o, n, o) m = Mod(r, n) y = Gather<axis=1>(x, m)",
    ),
    (9, True, "a = SimplifiedLayerNormalization(x, b7) y = Add(a, x)"),
    (9, True, "a = Slice<starts=[1], ends=[4], axes=[2]>(x) y = Clip<min=0.0, max=1.0>(a)"),
]


@pytest.mark.parametrize(("opset", "in_pytorch", "nodes"), CASES)
def test_nodes_answer_as_in_the_runtime(opset, in_pytorch, nodes, tmp_path):
    model = graph(f"(float[N, 4, H, W] x) => (float[] y) {{ {nodes} }}", opset, **TENSORS)
    path, x = saved(model, tmp_path), torch.tensor(X, requires_grad=True)
    found = halka.load(path)(x)["y"]
    np.testing.assert_allclose(found.detach(), answers(path, x=X)[0], rtol=1e-4, atol=1e-5)
    assert found.requires_grad == in_pytorch
