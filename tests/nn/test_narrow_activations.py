"""Under mixed precision on PyTorch, the autoencoders' activations stay in the 16-bit type from layer to layer."""

import numpy as np
import pytest

from ckpttool.engines import current_engine, use_engine
from ckpttool.families.dfl.autoencoder import Architecture, Decoder, Encoder
from ckpttool.nn import ops
from ckpttool.nn.axes import Channels
from ckpttool.nn.modes import mixed_precision


def autoencode(archi, dtype):
    """Return a small autoencoder's picture and mask as one vector, and its gradients as another."""
    archi, engine = Architecture.parse(archi), current_engine()
    networks = encoder, decoder = (
        Encoder(archi, 32, 2, name="encoder"),
        Decoder(archi, Channels(16), 2, 2, name="decoder"),
    )
    for network in networks:
        network.init(seed=1)
    images = ops.constant(np.random.default_rng(0).random((2, 32, 32, 3), "f4"))

    def loss():
        with mixed_precision(dtype):
            outputs = ops.concat(decoder(ops.unflatten(encoder(images), 1 if archi.deep else 2)), -1)
        return ops.square(outputs), outputs

    variables = [weight.storage() for network in networks for weight in network.weights.values()]
    gradients, outputs = engine.differentiate(loss, variables)
    return ops.to_numpy(outputs).ravel(), np.concatenate([ops.to_numpy(each).ravel() for each in gradients])


@pytest.mark.parametrize(("dtype", "rounding"), [("bfloat16", 2**-8), ("float16", 2**-11)])
@pytest.mark.parametrize("archi", ["df-u", "df-udt", "df-uc"])
def test_results_are_float32_and_within_the_rounding(archi, dtype, rounding):
    with use_engine("torch"):
        pairs = list(zip(autoencode(archi, dtype), autoencode(archi, "float32"), strict=True))
    (picture_error, gradient_error) = (np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs)
    assert [narrow.dtype for narrow, _ in pairs] == [np.float32] * 2
    assert 0 < picture_error < rounding
    # A value that rounds across zero changes the slope of its leaky ReLU. The share of those grows with the rounding.
    assert 0 < gradient_error < rounding**0.5


@pytest.mark.parametrize(("name", "expected"), [("torch", "bfloat16"), ("tensorflow", "float32")])
def test_the_dtype_between_two_layers(monkeypatch, name, expected):
    seen = set()
    monkeypatch.setattr(Architecture, "activate", lambda _self, x, _slope: (seen.add(ops.dtype_of(x)), x)[1])
    with use_engine(name):
        autoencode("df-d", "bfloat16")
    assert seen == {expected}
