"""One ONNX Runtime operator as a peer."""

from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from pyops.bench.case import Call
from pyops.bench.style import Style

NAME = "ONNX Runtime"


def can_run(device: torch.device, style: Style) -> bool:
    """It is given float32 arrays in host memory, outside any graph, and has no gradients."""
    fits = style.dtype == torch.float32 and style.passes == "forward"
    eager = style.interface != "compiled" and device.type == "cpu"
    return fits and eager and all(map(find_spec, ("onnx", "onnxruntime")))


def operator(name: str, *tensors: Tensor, **attributes: Any) -> Call:
    import onnxruntime
    from onnx import helper

    feed = {f"input{i}": tensor.numpy() for i, tensor in enumerate(tensors)}
    node = helper.make_node(name, list(feed), ["output"], **attributes)
    inputs = [
        helper.make_tensor_value_info(key, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
        for key, a in feed.items()
    ]
    graph = helper.make_graph([node], name, inputs, [helper.make_empty_tensor_value_info("output")])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 16)], ir_version=8)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Or its idle threads would spin through the next contender's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
    return lambda: session.run(None, feed)[0]
