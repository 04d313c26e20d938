"""Every operation and layer, recorded and run under ONNX Runtime, against NumPy or an engine."""

import inspect
import re

import numpy as np
import pytest

from ckpttool import InputError, nn
from ckpttool.engines.recording.engine import ENGINE
from ckpttool.nn import modes, ops
from tests.export.running import listed, operators, recorded, run, session_of, through_onnx
from tests.nn.operation_cases import IMAGES, values
from tests.nn.test_conformance import every_layer, inputs_of, randomized
from tests.nn.test_operations import ALL_CASES, ROUNDING, each_of, exact_results

pytestmark = pytest.mark.usefixtures("on_torch")

KERNEL, ROW, COLUMN, MATRIX = values(3, 3, 3, 4) / 8, values(4), values(7, 1), values(4, 2)
# Each takes images of 4 channels that come from a convolution, and that are therefore channel-first in the graph.
KEEP_THE_LAYOUT = {
    "broadcast": lambda x: (x + ops.constant(ROW)) * ops.constant(COLUMN) / 2 - x[:1],
    "compare": lambda x: ops.where((x > 0) & ~(x[..., :1] >= 1) | (x == 2), x, 0.5),
    "choose booleans": lambda x: ops.cast(ops.where(x > 0, x < 1, x != -1), "float32"),
    "activate": lambda x: ops.clip(ops.leaky_relu(ops.maximum(x, ops.constant(ROW)) * ops.cos(x)), -0.1, 1),
    "concat": lambda x: ops.concat([ops.concat([x, x * x], -1), ops.zeros((x.shape[0], 2, 7, 8))], 1),
    "split": lambda x: ops.concat(ops.split(x, [1, 3], 3)[::-1], 3) + ops.split(x, 7, 2)[3],
    "join batches": lambda x: ops.split(ops.concat([x, ops.tanh(x), -x], 0), 3)[1],
    "pad": lambda x: ops.pad(x, [[0, 0], [1, 2], [3, 0], [0, 1]]),
    "repeat": lambda x: ops.repeat(ops.repeat(ops.repeat(x, 2, 1), 3, -1), 2, 0),
    "flip": lambda x: ops.flip(ops.flip(ops.flip(x, 0), 2), -1),
    "slice": lambda x: x[:, 1::2, -3:, :3] * x[-1:, :1, :1, :1],
    "reduce": lambda x: x - ops.mean(x, [0, 1], keepdims=True) + ops.min(x, -1, keepdims=True) + ops.zeros_like(x),
    "enlarge": lambda x: ops.depth_to_space(ops.concat([x, -x], -1), 2),
}
OTHERS = {
    "index": lambda x: [x[0], x[-1, 2], x[:, None, ..., 1]],
    "reduce fully": lambda x: [ops.sum(x, [1, 2]), ops.max(x), *ops.moments(x, [0, 2])],
    "pool": lambda x: [ops.max_pool(x), ops.average_pool(x, 3)],
    "last axis": lambda x: [ops.softmax(x), ops.cross_entropy(x, ops.argmax(-x)), x @ ops.constant(MATRIX)],
    "stack": lambda x: [ops.stack([x, -x]), ops.stack([x, -x], -1)],
    "flatten": lambda x: [ops.flatten(x), ops.reshape(x, [x.shape[0], -1]), ops.reshape(x, [5 * x.shape[0], 4, 7])],
    "count samples": lambda x: ops.sum(x, 0) / x.shape[0],
    "pair samples": lambda x: ops.flatten(x) @ ops.transpose(ops.flatten(x), [1, 0]),
    "repeat outputs": lambda x: [x, x, ops.constant(ROW)],
}


def test_it_has_every_primitive_operation():
    assert set(re.findall(r"\b_engine\(\)\.(\w+)", inspect.getsource(ops))) <= set(vars(ENGINE.operations))


@each_of(ALL_CASES)
@pytest.mark.parametrize("opset", [12, 13])
def test_values_dtypes_and_shapes(case, opset):
    results = through_onnx(case.call, *case.operands, opset=opset)
    for found, expected in zip(results, exact_results(case, case.operands), strict=True):
        expected = np.asarray(expected, "f8")
        tolerance = 8 * ROUNDING["float32"] * np.abs(expected).max(initial=0)
        assert found.dtype == (case.dtype or "float32")
        np.testing.assert_allclose(found.astype("f8"), expected, rtol=0, atol=tolerance, strict=True)


@pytest.mark.parametrize("name", KEEP_THE_LAYOUT | OTHERS)
def test_operations_on_convolved_images_of_any_batch_size(name):
    def function(images):
        return (KEEP_THE_LAYOUT | OTHERS)[name](ops.conv2d(images, KERNEL, padding=[[1, 1], [1, 1]]))

    content, _ = recorded(function, IMAGES, free=[0])
    session = session_of(content)
    for images in values(1, 5, 7, 3), values(3, 5, 7, 3):
        for found, expected in zip(run(session, images), listed(function(ops.constant(images))), strict=True):
            np.testing.assert_allclose(found, ops.to_numpy(expected), rtol=1e-5, atol=1e-5, strict=True)
    if name in KEEP_THE_LAYOUT:
        assert operators(content).count("Transpose") == 2 + (name == "concat")  # which has channel-last zeros


@every_layer
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-6), ("float16", 4e-3)])
def test_layers_agree_with_an_engine(specimen, dtype, tolerance):
    layer, inputs = randomized(specimen), inputs_of(specimen)

    def function(*nodes):
        constants = {weight: ops.constant(weight.read()) for weight in layer.weights.values()}
        with modes.substitute_weights(constants), modes.mixed_precision(dtype):
            return layer(*nodes, **specimen.call_options)

    [found] = through_onnx(function, *inputs, free=range(len(inputs)))
    expected = layer.run(*inputs, **specimen.call_options)
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * np.abs(expected).max(), strict=True)


def test_random_draws_have_their_distribution_and_differ_by_purpose():
    def function(x):
        random, shape = nn.Randomness(0, 0), (x.shape[0], 200)
        draws = [random.normal("a", shape), random.normal("a", shape), random.normal("b", shape)]
        return [*draws, random.keep_mask("c", shape, 0.1), random.subset_mask("d", shape, 7)]

    first, again, other, kept, subset = through_onnx(function, np.zeros(200, "f4"), free=[0])
    assert (first.shape, first.tobytes()) == ((200, 200), again.tobytes())
    assert [first.mean(), first.std(), (first * other).mean(), kept.mean()] == pytest.approx([0, 1, 0, 0.1], abs=0.02)
    assert subset.sum(1).tolist() == [7] * 200


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (list, "depends on the number of samples"),
        (lambda x: x[1:], "depends on the number of samples"),
        (lambda x: x[::2], "depends on the number of samples"),
        (lambda x: x[1], "depends on the number of samples"),
        (lambda x: ops.split(x, 2), "depends on the number of samples"),
        (lambda x: ops.reshape(x, [2, -1]), "depends on the number of samples"),
        (lambda x: ops.concat([x, IMAGES], 0), "depends on the number of samples"),
        (lambda x: x if x.shape[0] > 1 else -x, "depends on the number of samples"),
        (lambda x: x if ops.sum(x) > 0 else -x, "uses a tensor's values"),
        (ops.to_numpy, "uses a tensor's values"),
        (lambda x: nn.gradients(lambda: x, {}), "takes gradients"),
    ],
)
def test_what_a_graph_cannot_express_is_refused(function, reason):
    with pytest.raises(InputError, match=reason):
        recorded(function, IMAGES, free=[0])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + ops.constant(ROW),
        lambda x: x + ops.cast(x, "float16"),
        lambda x: ops.cast(x, "int32") * 0.5,
        lambda x: x @ ops.constant(MATRIX),
        lambda x: ops.reshape(x, [-1, 4]),
        lambda x: ops.concat([x, x[:, :2]], -1),
        lambda x: ops.split(x, 2, -1),
        lambda x: ops.conv2d(x, values(1, 1, 2, 2)),
        lambda x: x[:, 5],
    ],
)
def test_a_mistake_fails_as_it_would_on_an_engine_and_gives_no_broken_file(function):
    with pytest.raises((TypeError, ValueError)):
        recorded(function, IMAGES)
