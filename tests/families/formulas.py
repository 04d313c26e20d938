"""The weights and batches from which the cases in reference/models were recorded."""

import math
import zlib

import numpy as np


def uniform(name, shape):
    return np.random.RandomState(zlib.crc32(name.encode())).uniform(-1, 1, shape)


def initial_value(scope, key, shape, slot_scale):
    u = uniform(f"{scope}/{key}", shape)
    if key == "iters:0":
        return np.array(7)
    if scope.endswith("opt"):
        value = 1e-4 * u if key.startswith("ms_") else slot_scale * (1 + u / 2)
    elif len(shape) >= 2:
        value = u * math.sqrt((3 if key.startswith(("dense", "res")) else 6) / math.prod(shape[:-1]))
    elif key.endswith("frn/weight:0"):
        value = 1 + 0.1 * u
    elif key.endswith("eps:0"):
        value = 0.01 * np.sign(u) + 0.005 * u
    else:
        value = 0.05 * u
    return value.astype(np.float32)


def _grid(resolution):
    centres = (np.arange(resolution) + 0.5) / resolution
    return centres[None, None, :, None], centres[None, :, None, None]


def image(name, size, resolution, channels=3):
    x, y = _grid(resolution)
    p = uniform(name, (size, channels, 4, 3))[:, None, None]
    waves = (np.sin(2 * np.pi * (1.5 * 2**k * (p[..., k, 0] * x + p[..., k, 1] * y) + p[..., k, 2])) for k in range(4))
    return 0.5 + sum(0.2 / (k + 1) * wave for k, wave in enumerate(waves))


def blob(name, size, resolution, radius):
    x, y = _grid(resolution)
    p = uniform(name, (size, 3))[:, None, None, None]
    distance = np.hypot(x - 0.5 - 0.1 * p[..., 0], y - 0.5 - 0.1 * p[..., 1])
    return np.clip(0.5 + (radius * (1 + 0.2 * p[..., 2]) - distance) / 0.06, 0, 1)


def face_batch(number, size, resolution):
    batch = {}
    for side in ("src", "dst"):
        prefix = f"{number}/{side}/"
        batch[f"target_{side}"] = target = image(prefix + "target", size, resolution)
        batch[f"warped_{side}"] = 0.8 * target + 0.2 * image(prefix + "warp", size, resolution)
        batch[f"mask_{side}"] = blob(prefix + "mask", size, resolution, 0.3)
        batch[f"eyes_mouth_{side}"] = blob(prefix + "eyes", size, resolution, 0.1)
    return {name: array.astype(np.float32) for name, array in batch.items()}


def assert_predictions(predictions, expected, tolerance):
    for name, entry in expected.items():
        array = np.asarray(predictions[name])
        assert list(array.shape) == entry["shape"]
        sampled = array.ravel()[(1000003 * np.arange(len(entry["values"])) + 17) % array.size]
        np.testing.assert_allclose(
            [array.mean(dtype="f8"), *sampled], [entry["mean"], *entry["values"]], rtol=0, atol=tolerance
        )
