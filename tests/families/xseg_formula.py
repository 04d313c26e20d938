"""XSeg's pretraining loss of one sample, in NumPy and float64."""

import math

import numpy as np

LEVELS = ((32, 2, 4), (64, 2, 3), (128, 2, 2), (256, 3, 2), (256, 3, 2), (256, 3, 2))
TAPS = [(row, column) for row in range(3) for column in range(3)]


def pretraining_loss(weights, image, target):
    w = {key.removesuffix(":0"): value.astype("f8") for key, value in weights.items()}
    grey, target = 1 / (1 + np.exp(-logits(w, image.astype("f8"))[..., 0])), target[..., 0].astype("f8")
    return 5 * (dssim(grey, target, 22) + dssim(grey, target, 11)) + 10 * np.mean((grey - target) ** 2)


def logits(w, x):
    def block(name, x, product=convolved):
        x = product(x, w[f"{name}/conv/weight"]) + w[f"{name}/conv/bias"]
        x = x / np.sqrt(np.mean(x * x, (0, 1)) + abs(w[f"{name}/frn/eps"]))
        return np.maximum(x * w[f"{name}/frn/weight"] + w[f"{name}/frn/bias"], w[f"{name}/tlu/tau"])

    for level, (_, count, blur) in enumerate(LEVELS):
        for number in range(1, count + 1):
            x = block(f"conv{level}{number}", x)
        x = halved(x, blur)
    x = x.transpose(2, 0, 1).ravel()
    for name in ("dense1", "dense2"):
        x = x @ w[f"{name}/weight"] + w[f"{name}/bias"]
    x = x.reshape(-1, 4, 4).transpose(1, 2, 0)
    for level, (width, count, _) in reversed(list(enumerate(LEVELS))):
        x = np.pad(block(f"up{level}", x, doubled), [(0, 0), (0, 0), (0, width)])  # zeros in place of the skip
        for number in range(count, 0, -1):
            x = block(f"uconv{level}{number}", x)
    return convolved(x, w["out_conv/weight"]) + w["out_conv/bias"]


def convolved(x, kernel):
    side, padded = len(x), np.pad(x, [(1, 1), (1, 1), (0, 0)])
    return sum(padded[i : i + side, j : j + side] @ kernel[i, j] for i, j in TAPS)


def doubled(x, kernel):
    side = 2 * len(x)
    y = np.zeros((side + 2, side + 2, kernel.shape[2]))
    for i, j in TAPS:
        y[i : i + side : 2, j : j + side : 2] += x @ kernel[i, j].T
    return y[:side, :side]


def halved(x, taps):
    for _ in ("rows", "columns"):
        side, padded = len(x), np.pad(x, [((taps - 1) // 2, taps // 2), (0, 0), (0, 0)])
        x = sum(math.comb(taps - 1, i) / 2 ** (taps - 1) * padded[i : i + side : 2] for i in range(taps)).swapaxes(0, 1)
    return x


def dssim(a, b, window):
    bell = np.exp(-((np.arange(window) - (window - 1) / 2) ** 2) / (2 * 1.5**2))

    def local_mean(x):
        for axis in (0, 1):
            x = np.lib.stride_tricks.sliding_window_view(x, window, axis) @ (bell / bell.sum())
        return x

    mean_a, mean_b = local_mean(a), local_mean(b)
    covariance, variances = local_mean(a * b) - mean_a * mean_b, local_mean(a * a + b * b) - mean_a**2 - mean_b**2
    luminance = (2 * mean_a * mean_b + 0.01**2) / (mean_a**2 + mean_b**2 + 0.01**2)
    return (1 - np.mean(luminance * (2 * covariance + 0.03**2) / (variances + 0.03**2))) / 2
