"""The runtimes that a user would otherwise pick on a CPU, each running an ONNX file with torch's number of threads."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

Runner = Callable[..., Any]  # takes the model's inputs, and gives its output as a tensor or an array


def onnxruntime_runner(path: Path) -> Runner:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.inter_op_num_threads = torch.get_num_threads(), 1
    session = onnxruntime.InferenceSession(path, settings, providers=["CPUExecutionProvider"])
    names = [one.name for one in session.get_inputs()]
    return lambda *inputs: session.run(None, {name: x.numpy() for name, x in zip(names, inputs, strict=True)})[0]


def openvino_runner(path: Path) -> Runner:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # so that it is not imported, even if installed
    import openvino

    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": "f32",  # the default is bfloat16 on processors that have it
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "ENABLE_HYPER_THREADING": True,  # or it may use fewer threads than it is given
    }
    compiled = openvino.Core().compile_model(path, "CPU", settings)
    if (threads := compiled.get_property("INFERENCE_NUM_THREADS")) != torch.get_num_threads():
        raise SystemExit(f"OpenVINO took {threads} threads, and torch has {torch.get_num_threads()}")
    request = compiled.create_infer_request()
    return lambda *inputs: request.infer([x.numpy() for x in inputs], share_inputs=True, share_outputs=True)[0]
