"""One ONNX operator as a peer, run by ONNX Runtime and by OpenVINO."""

import sys
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from pyops.bench.case import Call, Lazy
from pyops.bench.style import Style

Feed = dict[str, Any]


def _onnx_runtime(model: bytes, feed: Feed) -> Call:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Otherwise its idle threads would keep spinning while the next contender is timed.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return lambda: session.run(None, feed)[0]


def _openvino(model: bytes, feed: Feed) -> Call:
    # Importing OpenVINO sends usage statistics to its makers, unless this module is missing.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    import openvino

    core = openvino.Core()
    options = {
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "INFERENCE_PRECISION_HINT": "f32",  # Its default is bfloat16, where a processor has that.
        "ENABLE_CPU_PINNING": False,
    }
    request = core.compile_model(core.read_model(model), "CPU", options).create_infer_request()
    return lambda: request.infer(feed, share_inputs=True, share_outputs=True)[0]


_RUNTIMES = {"ONNX Runtime": ("onnxruntime", _onnx_runtime), "OpenVINO": ("openvino", _openvino)}


def can_run(device: torch.device, style: Style) -> bool:
    """Whether the runtimes can be peers: only for an eager float32 forward pass on the CPU."""
    is_supported = style.dtype == torch.float32 and style.passes == "forward"
    eager = style.interface != "compiled" and device.type == "cpu"
    return is_supported and eager and find_spec("onnx") is not None


def _model(operator: str, feed: Feed, constants: Feed, attributes: dict[str, Any]) -> bytes:
    from onnx import helper, numpy_helper

    node = helper.make_node(operator, [*feed, *constants], ["output"], **attributes)
    inputs = [
        helper.make_tensor_value_info(key, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
        for key, a in feed.items()
    ]
    graph = helper.make_graph(
        [node],
        operator,
        inputs,
        [helper.make_empty_tensor_value_info("output")],
        [numpy_helper.from_array(array, key) for key, array in constants.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 16)], ir_version=8)
    return model.SerializeToString()


def _loaded_on_first_use(load: Callable[[], Call], finish: Callable[[Any], Any]) -> Lazy:
    """Defers loading, so that a runtime that refuses the model is reported like any failed peer."""
    loaded: list[Call] = []

    def call() -> Any:
        if not loaded:
            loaded.append(load())
        return finish(loaded[0]())

    return Lazy(call)


def peers(
    operator: str,
    *tensors: Tensor,
    constants: tuple[Tensor, ...] = (),
    finish: Callable[[Any], Any] = lambda output: output,
    **attributes: Any,
) -> dict[str, Call]:
    """A call for each installed runtime. `finish` turns its output into the form of pyops'."""
    feed = {f"input{i}": tensor.numpy() for i, tensor in enumerate(tensors)}
    initializers = {f"constant{i}": tensor.numpy() for i, tensor in enumerate(constants)}
    model = _model(operator, feed, initializers, attributes)
    return {
        name: _loaded_on_first_use(partial(load, model, feed), finish)
        for name, (module, load) in _RUNTIMES.items()
        if find_spec(module)
    }
