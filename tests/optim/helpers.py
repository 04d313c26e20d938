import numpy as np

from ckpttool import Tensor, nn


def weight_of(values, dtype="float32"):
    values = np.asarray(values, dtype)
    weight = nn.Weight(values.shape, dtype=dtype)
    weight.assign(Tensor.of(values))
    return weight


def bits(*holders):
    """Of mappings from names to weights."""
    return {name: (w.shape, w.dtype, w.read().tobytes()) for weights in holders for name, w in weights.items()}
