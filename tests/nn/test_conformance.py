"""What holds for every layer."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from ckpttool import nn
from ckpttool.nn import tf
from tests.helpers import exact
from tests.nn.specimens import SPECIMENS

every_layer = pytest.mark.parametrize("specimen", SPECIMENS, ids=str)
every_layer_with_weights = pytest.mark.parametrize("specimen", [each for each in SPECIMENS if each.weights], ids=str)


def randomized(specimen, **options):
    """Values that float16 holds exactly. Vectors are positive, since one of them is a variance."""
    layer, rng = specimen.make(name="layer", **options), np.random.default_rng(0)
    layer.set_weights([rng.uniform(0.2 if len(s) == 1 else -1, 1, s).astype("f2") for s in specimen.weights.values()])
    return layer


def inputs_of(specimen, dtype="float32", scale=1):
    rng = np.random.default_rng(1)
    return [rng.normal(0, scale, shape).astype("f2").astype(dtype) for shape in specimen.inputs]


def values(layer):
    return exact({key: weight.read() for key, weight in layer.weights_by_key.items()})


def test_every_exported_layer_has_a_specimen():
    classes = {value for name in nn.__all__ if isinstance(value := getattr(nn, name), type)}
    assert {kind for kind in classes if issubclass(kind, nn.Module)} - {nn.Module} == {each.kind for each in SPECIMENS}


@every_layer
def test_names_shapes_and_order(specimen):
    model = nn.Module(name="net")
    model.items = [None, specimen.make(), specimen.make(name="own")]
    assert list(model.layers) == ["items_1", "own"]
    assert [(name, weight.shape, weight.trainable) for name, weight in model.weights.items()] == [
        (f"net/{layer}/{name}:0", shape, not name.startswith("running_"))
        for layer in ("items_1", "own")
        for name, shape in specimen.weights.items()
    ]


@every_layer_with_weights
def test_freezing(specimen):
    assert not any(weight.trainable for weight in specimen.make(trainable=False).weights_by_key.values())


def test_shapes_init_save_and_load_need_no_tensorflow(tmp_path):
    script = """
import sys
from tests.nn.specimens import SPECIMENS, nn

model = nn.Module(name="net")
model.items = [specimen.make() for specimen in SPECIMENS]
nn.initialize_kernels_with(model, "ca")
model.init(0)
for path in sys.argv[1:]:
    model.save(path)
    assert model.load(path) == nn.LoadReport()
assert [w.shape for w in model.weights.values()] == [shape for each in SPECIMENS for shape in each.weights.values()]
assert "tensorflow" not in sys.modules
"""
    files = [tmp_path / "w.npy", tmp_path / "w.safetensors"]
    subprocess.run([sys.executable, "-c", script, *files], check=True, cwd=Path(__file__).parents[2])


@every_layer
def test_output_shapes_make_no_variable(specimen):
    def refuse(create, **options):
        raise AssertionError("a variable was made")

    class Model(nn.Module):
        def forward(self, *inputs):
            return self.layer(*inputs, **specimen.call_options)

    model = Model()
    model.layer = specimen.make()
    with tf.variable_creator_scope(refuse):
        shapes = model.output_shapes(*((None, *shape[1:]) for shape in specimen.inputs))
    assert shapes == [(None, *specimen.output[1:])]
    assert all(weight._variable is None for weight in model.weights_by_key.values())


@every_layer
@pytest.mark.parametrize("file", ["w.npy", "w.safetensors"])
def test_save_and_load(specimen, file, tmp_path):
    saved, loaded = randomized(specimen), specimen.make(name="other")
    saved.run(*inputs_of(specimen), **specimen.call_options)
    saved.save(tmp_path / file)
    assert loaded.load(tmp_path / file) == nn.LoadReport()
    assert values(loaded) == values(saved)
    assert exact(loaded.run(*inputs_of(specimen))) == exact(saved.run(*inputs_of(specimen)))


@every_layer
def test_gradients_match_finite_differences(specimen):
    layer, rng, step = randomized(specimen), np.random.default_rng(2), 1e-3
    inputs = list(map(tf.Variable, inputs_of(specimen)))
    variables = inputs + [weight.variable for weight in layer.weights.values() if weight.trainable]
    probe = rng.normal(size=specimen.output)

    def loss():
        return tf.reduce_sum(tf.cast(layer(*inputs, **specimen.call_options), "float64") * probe)

    with tf.GradientTape() as tape:
        total = loss()
    for variable, gradient in zip(variables, tape.gradient(total, variables), strict=True):
        start, direction = variable.numpy(), rng.uniform(-1, 1, variable.shape).astype("f4")
        ends = []
        for offset in (step, -step):
            variable.assign(start + offset * direction)
            ends.append(float(loss()))
        variable.assign(start)
        assert np.vdot(gradient, direction) == pytest.approx((ends[0] - ends[1]) / (2 * step), rel=2e-3, abs=5e-3)


@every_layer
@pytest.mark.parametrize("scale", [1, 300], ids=["small", "squares overflow"])
def test_float16_follows_float32(specimen, scale):
    layer = randomized(specimen, dtype="float16") if specimen.weights else specimen.make(name="layer")
    assert all(weight.read().dtype == np.float16 for weight in layer.weights.values())
    expected = randomized(specimen).run(*inputs_of(specimen, scale=scale), **specimen.call_options)
    inputs = list(map(tf.Variable, inputs_of(specimen, "float16", scale)))
    with tf.GradientTape() as tape:
        output = layer(*inputs, **specimen.call_options)
    assert output.dtype == tf.float16
    np.testing.assert_allclose(output, expected, atol=4e-3 * np.abs(expected).max())
    assert all(np.isfinite(gradient).all() for gradient in tape.gradient(output, inputs))


@every_layer
def test_a_flat_input_has_finite_gradients(specimen):
    inputs = [tf.Variable(tf.zeros(shape)) for shape in specimen.inputs]
    with tf.GradientTape() as tape:
        output = specimen.make()(*inputs, **specimen.call_options)
    assert all(np.isfinite(gradient).all() for gradient in tape.gradient(output, inputs))
