"""Checking ONNX files with the `onnx` library, and running them under ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime

from ckpttool import nn
from ckpttool.engines.recording.engine import ENGINE
from ckpttool.engines.recording.graph import graph_input
from ckpttool.formats.onnx.writer import onnx_file


def session_of(content):
    """Check a file, with strict inference of every shape and type, and load it."""
    onnx.checker.check_model(content, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])


def run(session, *arrays):
    return session.run(None, {each.name: array for each, array in zip(session.get_inputs(), arrays, strict=True)})


def listed(results):
    return results if isinstance(results, list | tuple) else [results]


def recorded(function, *arrays, free=(), opset=13):
    """Return the file for `function`, with a free batch size in the operands at the positions `free`, and its feed."""
    shapes = [(None, *x.shape[1:]) if at in free else x.shape for at, x in enumerate(arrays)]
    inputs = {f"x{at}": graph_input(f"x{at}", shapes[at], x.dtype) for at, x in enumerate(arrays)}
    with nn.use_engine(ENGINE):
        outputs = {f"y{at}": each for at, each in enumerate(listed(function(*inputs.values())))}
    file = onnx_file(inputs, outputs, "test", opset, {})
    content = b"".join(file.chunks())
    assert len(content) == file.nbytes
    return content, [x for name, x in zip(inputs, arrays, strict=True) if name in file.inputs]


def through_onnx(function, *arrays, **options):
    content, feed = recorded(function, *arrays, **options)
    return run(session_of(content), *feed)


def operators(content):
    return [node.op_type for node in onnx.load_from_string(content).graph.node]


def faces(count, side):
    return np.random.default_rng(count).random((count, side, side, 3), "f4")
