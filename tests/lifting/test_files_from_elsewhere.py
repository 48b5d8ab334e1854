"""ONNX files through the whole pipeline. The results are opened by the stock runtimes alone."""

import numpy as np
import onnx
import pytest
import torch
from onnx_graphs import answers, error, graph, interface, noise, perceptron, saved, weights
from support import SmallResNet, stock_openvino, with_statistics

import halka
from halka.calibration.waveforms import as_heard
from halka.layers import manifest_of

pytestmark = pytest.mark.usefixtures("unmeasured")


def compress(path, data, **options):
    """The result, and its file, which must declare all that the original does."""
    result = halka.compress(path, data, out=path.parent / "out", **options)
    small = path.parent / "out/model.onnx"
    assert interface(small) == interface(path)
    return result, small


def opset_of(path):
    return next(each.version for each in onnx.load(path).opset_import if not each.domain)


def recognizer():
    """Depthwise convolutions, hard-swish and unfolded BatchNorm, in opset 11 with `Constant` nodes."""
    model = graph(
        """(float[N, 3, 16, W] x) => (float[N, T, 40] "softmax_0.tmp_0") {
            a = Conv<pads=[1,1,1,1], strides=[2,2]>(x, w1)
            b = BatchNormalization(a, gain, shift, shift, variance)
            c = Add(b, three)  d = Clip(c, zero, six)  e = Mul(b, d)  f = Div(e, six)
            g = Conv<pads=[1,1,1,1], group=32>(f, w2)
            h = BatchNormalization(g, gain, shift, shift, variance)
            i = Relu(h)
            j = Conv(i, w3)
            k = ReduceMean<axes=[2]>(j)  l = Squeeze<axes=[2]>(k)  m = Transpose<perm=[0,2,1]>(l)
            n = MatMul(m, w4)
            "softmax_0.tmp_0" = Softmax<axis=2>(n)
        }""",
        opset=11,
        as_nodes=True,
        w1=weights(32, 3, 3, 3),
        w2=weights(32, 1, 3, 3),
        w3=weights(256, 32, 1, 1),
        w4=weights(40, 256).T,
        gain=np.exp(noise(32) / 2),
        shift=noise(32, seed=2) / 4,
        variance=np.exp(noise(32, seed=3) / 2),
        **{name: np.float32(value) for name, value in (("zero", 0), ("three", 3), ("six", 6))},
    )
    onnx.helper.set_model_props(model, {"character": "a\nb\n字"})
    model.producer_name, model.doc_string = "paddle", "Reads a line."
    return model


def test_a_recognizer_keeps_its_metadata_and_its_free_axes(tmp_path):
    path, lines = saved(recognizer(), tmp_path), tmp_path / "lines"
    lines.mkdir()
    for number in range(20):
        np.savez(lines / f"{number}.npz", x=noise(1, 3, 16, 32 + 8 * number))
    result, small = compress(path, lines, recipe="int8")
    assert result.report.operators["QLinearConv"] == 3 and "BatchNormalization" not in result.report.operators
    assert result.report.original.bytes == path.stat().st_size > 2.5 * small.stat().st_size
    assert opset_of(small) == 13
    x = noise(3, 3, 16, 22)
    assert error(answers(small, x=x)[0], answers(path, x=x)[0]) < 0.03
    again = halka.load(small.parent, halka.load(path))
    assert torch.equal(*(next(iter(each(torch.tensor(x)).values())) for each in (again, result.model)))


@pytest.mark.parametrize(
    ("step", "opset", "most"),
    [
        ({"weights": "int8", "activations": "dynamic"}, 11, 0.03),
        ({"weights": "int4"}, 11, 0.2),
        ({"weights": "int3"}, 18, 0.4),
        ({"weights": "fp16"}, 11, 0.002),
    ],
)
def test_the_opset_is_raised_only_as_far_as_needed(step, opset, most, tmp_path):
    path, x = saved(perceptron(opset=11), tmp_path), noise(8, 32, seed=9)
    _, small = compress(path, {"x": noise(200, 32)}, recipe={"steps": [{"quantize": step}]})
    assert opset_of(small) == opset
    assert 0 < error(answers(small, x=x)[0], answers(path, x=x)[0]) < most


def test_scores_that_are_joined_with_boxes_survive(tmp_path):
    model = graph(
        """(float[1, 3, 16, 16] images) => (float[1, 256, 6] output0) {
            a = Conv<pads=[1,1,1,1]>(images, w1)  b = Relu(a)
            c = Conv(b, w2)  d = Mul(c, spans)  e = Add(d, spans)
            f = Reshape(e, flat)
            output0 = Transpose<perm=[0,2,1]>(f)
        }""",
        w1=weights(16, 3, 3, 3),
        w2=weights(6, 16, 1, 1) / 3,
        spans=np.float32([320, 320, 320, 320, 0.5, 0.5]).reshape(6, 1, 1),
        flat=np.array([1, 6, 256]),
    )
    path, x = saved(model, tmp_path), noise(1, 3, 16, 16, seed=9)
    np.savez(tmp_path / "photos.npz", images=noise(40, 3, 16, 16))
    _, small = compress(path, tmp_path / "photos.npz")
    found, exact = (answers(each, images=x)[0] for each in (small, path))
    assert error(found[..., 4:], exact[..., 4:]) < 0.02 > error(found[..., :4], exact[..., :4])


def voice():
    """It rounds a length that its layers predict, and draws noise of that length."""
    return graph(
        """(int64[1, T] phonemes, float[1] loudness) => (float[1, 1, S] wave) {
            a = Gather(table, phonemes)  b = Transpose<perm=[0,2,1]>(a)
            c = Conv<pads=[1,1]>(b, w1)  d = Tanh(c)
            e = Conv(d, w2)  f = Abs(e)  g = Mul(f, many)  h = Ceil(g)
            total = ReduceSum<keepdims=0>(h)  count = Cast<to=7>(total)
            frames = Range(zero, count, one)
            shape = Shape(phonemes)  length = Gather(shape, one)  places = Mod(frames, length)
            spread = Gather<axis=2>(d, places)
            z = RandomNormalLike(spread)  scaled = Mul(z, loudness)  noisy = Add(spread, scaled)
            up = ConvTranspose<strides=[4], pads=[2,2]>(noisy, w3)  i = LeakyRelu(up)
            wave = Conv<pads=[3,3]>(i, w4)
        }""",
        table=noise(50, 64),
        w1=weights(64, 64, 3),
        w2=weights(1, 64, 1),
        w3=weights(64, 16, 8),
        w4=weights(1, 16, 7),
        many=np.float32(30),
        zero=np.array(0),
        one=np.array(1),
    )


@pytest.mark.parametrize("target", ["onnx", "openvino"])
def test_neither_noise_nor_a_tipped_length_is_taken_for_error(target, tmp_path):
    path, random = saved(voice(), tmp_path), np.random.default_rng(0)
    calls = [
        {"phonemes": random.integers(50, size=(1, 20 + n)), "loudness": np.float32([1])} for n in range(20)
    ]
    report = halka.compress(path, calls, out=tmp_path / "out", target=target).report
    assert 0 < report.quality.agreement["relative_error"] < 0.06 and not report.floor.default_misses
    assert any("Ceil" in note and "RandomNormalLike" in note for note in report.notes)
    scores = halka.evaluate(tmp_path / "out", calls, against=path)
    assert 0 < scores.agreement["relative_error"] < 0.06
    if target == "onnx":
        assert report.compressed.bytes < report.original.bytes / 2.5
        session = onnx.load(tmp_path / "out/model.onnx").graph
        assert [x.name for x in session.input] == list(calls[0])
        assert "RandomNormalLike" in {node.op_type for node in session.node}


@pytest.mark.parametrize(
    "tail",
    [
        "at = ArgMax<axis=1, keepdims=0>(a)  y = Gather(codes, at)",
        "best = ReduceMax<axes=[1], keepdims=0>(a)  is = Greater(best, level)  y = Compress<axis=0>(x, is)",
    ],
)
def test_a_decision_hides_no_error_in_the_layers_before_it(tail, tmp_path):
    def written(name, change):
        tensors = {
            "w": weights(32, 32) + change * weights(32, 32, seed=5),
            "codes": noise(32, 32),
            "level": np.float32(2),
        }
        text = f"(float[N, 32] x) => (float[M, 32] y) {{ a = MatMul(x, w)  {tail} }}"
        return saved(graph(text, **tensors), tmp_path, name)

    scores = halka.evaluate(written("other.onnx", 0.5), [noise(64, 32)], against=written("given.onnx", 0))
    assert scores.agreement["relative_error"] > 0.2


def test_candidates_that_are_ranked_by_a_layer_itself_line_up(tmp_path):
    text = """(float[N, 32] x) => (float[N, 16] y) {
        scores = MatMul(x, w)  best, at = TopK(scores, count)  y = GatherElements<axis=1>(x, at)
    }"""
    path = saved(graph(text, w=weights(32, 32), count=np.array([16])), tmp_path)
    result, _ = compress(path, [noise(64, 32), noise(64, 32, seed=1)], recipe="int8")
    assert 0 < result.report.quality.agreement["relative_error"] < 0.05


def test_layers_inside_if_and_loop_are_compressed_and_shared_weights_stored_once(tmp_path):
    model = graph(
        """(float[N, 128] x, bool[1] later) => (float[N, 128] y) {
            y = If(later) <
                then_branch = cached () => (float[N, 128] out) { a = MatMul(x, w1)  out = Mul(a, half) },
                else_branch = first () => (float[N, 128] out) {
                    a = MatMul(x, w1)
                    out = Loop(two, , a) <
                      body = turn (int64 i, bool go, float[N, 128] h) => (bool on, float[N, 128] next) {
                        on = Identity(go)  next = MatMul(h, w2)
                    }>
                }
            >
        }""",
        w1=weights(128, 128),
        w2=weights(128, 128, seed=1),
        two=np.array(2),
        half=np.float32(0.5),
    )
    path, x = saved(model, tmp_path), noise(4, 128, seed=9)
    np.savez(tmp_path / "calls.npz", x=noise(300, 128), later=np.array([False]))
    result, small = compress(path, tmp_path / "calls.npz", recipe="int8")
    assert [layer.weights[:4] for layer in result.report.layers] == ["int8"] * 3
    assert small.stat().st_size < 2 * 128 * 128 * 1.4
    for later in (True, False):
        found, exact = (answers(each, x=x, later=np.array([later]))[0] for each in (small, path))
        assert error(found, exact) < 0.05


def test_a_streaming_model_is_calibrated_on_its_states(tmp_path):
    model = graph(
        """(float[batch, 32] chunk, float[1, ?, 64] state, int64 rate)
            => (float[batch, 24] speech, float[1, batch, 64] next) {
            a = MatMul(chunk, w1)  steps = Unsqueeze(a, first)
            all, next = GRU<hidden_size=64>(steps, w, r, , , state)
            old = Squeeze(state, first)  speech = MatMul(old, w2)
        }""",
        w1=weights(64, 32).T,
        w=weights(192, 64)[None],
        r=weights(192, 64, seed=1)[None],
        w2=weights(24, 64).T,
        first=np.array([0]),
    )
    path = saved(model, tmp_path)
    np.savez(tmp_path / "calls.npz", chunk=noise(200, 32), state=5 * noise(1, 200, 64), rate=16000)
    _, small = compress(path, tmp_path / "calls.npz")
    assert small.stat().st_size < path.stat().st_size / 2.8
    feed = {"chunk": noise(3, 32), "state": 5 * noise(1, 3, 64), "rate": np.array(16000)}
    assert max(map(error, answers(small, **feed), answers(path, **feed))) < 0.06


def test_float16_with_external_data_and_an_operator_that_only_the_runtime_knows(tmp_path):
    model = graph(
        """(float16[N, 32] x) => (float16[N, 24] y, int64[N] best) {
            a = MatMul(x, w1)  b = com.microsoft.FastGelu(a)  c = Mul(b, gains)  y = MatMul(c, w2)
            best = ArgMax<axis=1, keepdims=0>(y)
        }""",
        w1=weights(512, 32).T.astype(np.float16),
        gains=(1 + noise(512) / 4).astype(np.float16),
        w2=weights(24, 512).T.astype(np.float16),
    )
    model.opset_import.add(domain="com.microsoft", version=1)
    path = saved(model, tmp_path, save_as_external_data=True, location="weights.bin")
    result, small = compress(path, noise(200, 32), recipe="int8")
    assert result.report.original.bytes == path.stat().st_size + (tmp_path / "weights.bin").stat().st_size
    x = noise(5, 32).astype(np.float16)
    assert error(answers(small, x=x)[0], answers(path, x=x)[0]) < 0.05


def from_pytorch(model, example, folder, free):
    path = folder / "given.onnx"
    axes = dict.fromkeys(example, free)
    torch.onnx.export(
        model, (), path, kwargs=example, input_names=list(example), dynamic_axes=axes, dynamo=False
    )
    return path


@pytest.mark.filterwarnings("ignore")
def test_channels_are_pruned_and_the_rest_runs_as_one_integer_chain(tmp_path):
    x = torch.randn(64, 3, 16, 16)
    path = from_pytorch(with_statistics(SmallResNet()), {"image": x[:1]}, tmp_path, {0: "N"})
    steps = [
        {"prune": {"amount": 0.25, "structure": "channels"}},
        {"quantize": {"weights": "int8", "activations": "static"}},
    ]
    result, small = compress(path, list(x.split(8)), recipe={"steps": steps})
    assert result.report.totals.parameters < 0.8 * result.report.original_totals.parameters
    assert result.report.operators["QuantizeLinear"] <= 2 and "Conv" not in result.report.operators
    assert (
        error(answers(small, image=x[:3].numpy())[0], next(iter(result.model(x[:3]).values())).detach())
        < 0.03
    )


@pytest.mark.filterwarnings("ignore")
def test_heads_are_pruned_where_the_graph_spells_out_their_number(tmp_path):
    model = graph(
        """(float[N, T, 48] x) => (float[N, T, 48] y) {
            shape = Shape(x)  lead = Slice(shape, zero, two)
            apart = Concat<axis=0>(lead, heads)  whole = Concat<axis=0>(lead, width)
            q = MatMul(x, wq)  k = MatMul(x, wk)  v = MatMul(x, wv)
            q1 = Reshape(q, apart)  k1 = Reshape(k, apart)  v1 = Reshape(v, apart)
            q2 = Transpose<perm=[0,2,1,3]>(q1)  k2 = Transpose<perm=[0,2,3,1]>(k1)
            v2 = Transpose<perm=[0,2,1,3]>(v1)
            s = MatMul(q2, k2)  p = Softmax(s)  o = MatMul(p, v2)
            o1 = Transpose<perm=[0,2,1,3]>(o)  o2 = Reshape(o1, whole)
            y = MatMul(o2, wo)
        }""",
        **{f"w{name}": weights(48, 48, seed=n) for n, name in enumerate("qkvo")},
        **{k: np.array(x) for k, x in {"zero": [0], "two": [2], "heads": [6, 8], "width": [48]}.items()},
    )
    data, x = [noise(4, 5 + n, 48) for n in range(10)], noise(3, 20, 48)
    recipe = {"steps": [{"prune": {"amount": 0.5, "structure": "heads"}}]}
    result, small = compress(saved(model, tmp_path), data, recipe=recipe)
    assert result.report.totals.parameters == 2 * 48 * 48
    assert error(answers(small, x=x)[0], result.model(torch.tensor(x))["y"].detach()) < 1e-4


def test_a_search_meets_its_budget(tmp_path):
    path = saved(perceptron(hidden=512), tmp_path)
    np.save(tmp_path / "rows.npy", noise(600, 32))
    _, small = compress(path, tmp_path / "rows.npy", max_size="24kB", time_limit=15)
    assert small.stat().st_size <= 24_000
    x = noise(50, 32, seed=9)
    assert error(answers(small, x=x)[0], answers(path, x=x)[0]) < 0.3


def test_a_voice_is_judged_by_its_spectrum_and_a_filter_by_its_waveform():
    tone, later = (torch.sin(torch.arange(8000) / 9 + phase)[None, None] for phase in (0, 1))
    assert error(*as_heard(later, tone, [torch.ones(1, 5)])) < 0.05
    assert error(*as_heard(torch.randn_like(tone), tone, [])) > 1
    assert error(*as_heard(later, tone, [tone])) > 0.9


def test_the_floor_counts_the_answer_at_each_position(tmp_path):
    path, x = saved(recognizer(), tmp_path), noise(16, 3, 16, 200)
    result, small = compress(path, [x], eval_data=[x], recipe="int4-weights")
    ours, exact = (answers(each, x=x)[0].argmax(-1) for each in (small, path))
    usual = np.bincount(exact.ravel()).argmax()
    same = 100 * np.mean((ours == exact)[(ours != usual) | (exact != usual)])
    assert result.report.quality.agreement["positions"] == pytest.approx(same)
    assert any("positions' answers change" in miss for miss in result.report.floor.misses)


def test_openvino_opens_its_result(tmp_path):
    path, x = saved(recognizer(), tmp_path), noise(3, 3, 16, 22)
    halka.compress(path, noise(40, 3, 16, 32), target="openvino", recipe="int8", out=tmp_path / "out")
    model = stock_openvino(tmp_path / "out/openvino_model.xml")
    assert error(model(torch.tensor(x)), answers(path, x=x)[0]) < 0.03


def test_weights_among_the_inputs_are_compressed_and_an_inputs_denotation_stays(tmp_path):
    model, x = recognizer(), noise(8, 3, 16, 32)
    model.graph.input[0].type.denotation = "IMAGE"
    model.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    compress(saved(model, tmp_path), [x], eval_data=[x], recipe="int8")

    model = perceptron()
    model.graph.input.extend(
        onnx.helper.make_tensor_value_info(w.name, 1, w.dims) for w in model.graph.initializer
    )
    halka.export(
        halka.quantize(halka.load(path := saved(model, tmp_path))),
        small := tmp_path / "small.onnx",
        torch.ones(2, 32),
    )
    assert [each.name for each in onnx.load(small).graph.input] == ["x"]
    assert small.stat().st_size < path.stat().st_size / 2


def test_a_dropout_is_refused_only_while_it_draws_noise(tmp_path):
    def written(training):
        text = "(float[N, 32] x) => (float[N, 32] y) { a = MatMul(x, w)  y = Dropout(a, half, training) }"
        return saved(
            graph(text, w=weights(32, 32), half=np.float32(0.5), training=np.array(training)), tmp_path
        )

    x = noise(4, 32)
    assert error(halka.load(written(False))(torch.tensor(x))["y"].detach(), x @ weights(32, 32)) < 1e-5
    with pytest.raises(halka.HalkaError, match="Dropout"):
        halka.load(written(True))


def test_a_file_is_fine_tuned_after_rounding(tmp_path):
    path, x = saved(perceptron(), tmp_path), noise(512, 32)
    model, errors = halka.load(path), []
    rounded = halka.quantize(model, weights="int2")
    trained = halka.finetune(rounded, list(torch.tensor(x).split(32)), teacher=model, steps=128, lr=3e-3)
    for each in (rounded, trained):
        halka.export(each, tmp_path / "small.onnx", torch.ones(2, 32))
        errors.append(error(answers(tmp_path / "small.onnx", x=x)[0], answers(path, x=x)[0]))
    assert errors[1] < 0.9 * errors[0]


def test_a_file_whose_inner_values_are_watched_can_be_trained(tmp_path):
    text = (
        "(float[N, 4, 4, 4] x) => (float[N, 6] y) { c = Conv(x, w) p = GlobalAveragePool(c) y = Flatten(p) }"
    )
    model = halka.load(saved(graph(text, w=weights(6, 4, 3, 3)), tmp_path))
    assert model(torch.zeros(1, 4, 4, 4)).watched
    trained = halka.finetune(model, [(torch.randn(40, 4, 4, 4), torch.zeros(40).long())], steps=10)
    assert manifest_of(trained).training[0]["steps"] == 10
