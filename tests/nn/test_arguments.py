import inspect

import numpy as np
import pytest

from ckpttool import InputError, nn
from tests.nn.specimens import SPECIMENS

BY_KIND = {specimen.kind: specimen for specimen in SPECIMENS}


def make(kind, **changes):
    return kind(**inspect.signature(kind).bind(*BY_KIND[kind].arguments).arguments | changes)


@pytest.mark.parametrize("kind", BY_KIND)
@pytest.mark.parametrize("value", [-1, "3", (3, 3), True, float("nan")])
def test_every_argument_refuses_nonsense_by_name(kind, value):
    for argument in inspect.signature(kind).parameters.keys() - {"name", "options"}:
        with pytest.raises(InputError, match=f"^{argument} "):
            make(kind, **{argument: value})


@pytest.mark.parametrize(
    ("kind", "argument", "value"),
    [
        (nn.Conv2D, "kernel_size", 0),
        (nn.Conv2D, "strides", 2.0),
        (nn.Conv2D, "padding", "FULL"),
        (nn.Conv2D, "padding", [[0, 1], [-1, 0]]),
        (nn.Conv2D, "use_bias", "no"),
        (nn.Conv2D, "use_wscale", 0.5),
        (nn.Conv2D, "kernel_initializer", "xavier"),
        (nn.Conv2D, "bias_initializer", "ca"),
        (nn.Conv2DTranspose, "padding", 1),
        (nn.Dense, "kernel_initializer", "ca"),
        (nn.BlurPool, "filt_size", 8),
        (nn.BatchNorm2D, "momentum", 1.5),
        (nn.BatchNorm2D, "eps", 0),
        (nn.TLU, "dtype", "int32"),
        (nn.TLU, "trainable", None),
    ],
)
def test_a_value_out_of_range(kind, argument, value):
    with pytest.raises(InputError, match=f"^{argument} "):
        make(kind, **{argument: value})


def test_integers_and_dtypes_may_come_from_numpy_or_tensorflow():
    for dtype in ("float16", np.float16, np.dtype("f2"), nn.tf.float16):
        layer = nn.Conv2D(*np.array([2, 3, 3, 1, 1]), dtype=dtype)
        assert (layer.weight.shape, layer.weight.dtype) == ((3, 3, 2, 3), np.float16)
