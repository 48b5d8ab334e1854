"""halka's int8 recipe beside other quantizers. docs/benchmarks.md has the method."""

import traceback
from functools import partial

from cases import CASES
from feeds import calibration_feeds, evaluation_feeds, shape_of, timed_feed
from peers import PEERS, Job, run_peer
from place import Place
from runtimes import latencies, onnx_runtime, predict_all, pytorch
from scores import halka_lead, score

from halka.errors import brief
from halka.report import Report
from halka.tasks import load_task

_ROUNDS = 15
# Evaluation streams, so a few samples reach its peak memory. Quality is measured here, like the peers'.
_EVALUATION_SAMPLES = 32


def row(name: str, place: Place) -> dict:
    case, out = CASES[name], place.work / "halka"
    data = f"--data={place.data / case.calibration}", f"--eval={place.data / case.evaluation}"
    counts = f"--samples={case.calibration_samples}", f"--eval-samples={_EVALUATION_SAMPLES}"
    run, report = place.compress(case.model, out, "--recipe=int8", *data, *counts), Report.load(out)
    ours = {"seconds": report.compress_seconds, "bytes": report.compressed.bytes}
    methods = {"halka": run | ours | {"calibration_samples": report.calibration_samples}}

    task = load_task(case.model)
    job = Job(case, task, calibration_feeds(task, case, place.data), place.work)
    (feeds, targets), example = evaluation_feeds(task, case, place.data), timed_feed(task)
    runners = {"halka": onnx_runtime(out / "model.onnx"), "pytorch": pytorch(task.model)}
    outputs = {"halka": predict_all("halka", runners["halka"], feeds)}
    for peer in (peer for peer in PEERS if case.transformer or peer != "onnxruntime_fused"):
        try:
            methods[peer], outputs[peer], runners[peer] = run_peer(peer, job, feeds, example)
        except Exception as error:  # a peer that cannot take a model is a result too
            if peer == "fp32":
                raise
            traceback.print_exc()
            methods[peer] = {"failed": brief(error)}

    for method, values in outputs.items():
        methods[method] |= score(values, outputs["fp32"], targets)
        methods[method] |= halka_lead(values, outputs["fp32"], outputs["halka"], targets)
    calls = {method: partial(runner, example) for method, runner in runners.items()}
    for method, latency in latencies(calls, _ROUNDS).items():
        methods.setdefault(method, {})["latency"] = latency.model_dump()
    return {"timed_shape": shape_of(example), "methods": methods}
