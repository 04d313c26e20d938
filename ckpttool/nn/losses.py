"""Loss functions for images of the shape `(N, H, W, C)`. Each loss has one value per sample."""

from collections.abc import Sequence

from ckpttool.engines import Value
from ckpttool.nn import ops


def sample_mean(x: Value) -> Value:
    """Return the mean over all axes but the first."""
    return ops.mean(x, list(range(1, len(x.shape))))


def mse(a: Value, b: Value) -> Value:
    """Return the mean squared error."""
    return sample_mean(ops.square(a - b))


def mae(a: Value, b: Value) -> Value:
    """Return the mean absolute error."""
    return sample_mean(ops.abs(a - b))


def dssim(a: Value, b: Value, window: int) -> Value:
    """Return the structural dissimilarity (1 − SSIM) / 2 of images in [0, 1], over windows with the side `window`."""
    return (1 - sample_mean(ssim_map(a, b, window))) / 2


def ssim_map(a: Value, b: Value, window: int) -> Value:
    """Return the structural similarity (SSIM) of each channel in every window that lies wholly inside the images."""
    mean_a, mean_b, product, squares = (ops.gaussian_windows(x, window, 1.5) for x in (a, b, a * b, a * a + b * b))
    product_of_means, squares_of_means = mean_a * mean_b, ops.square(mean_a) + ops.square(mean_b)
    luminance = (2 * product_of_means + 0.01**2) / (squares_of_means + 0.01**2)
    structure = (2 * (product - product_of_means) + 0.03**2) / (squares - squares_of_means + 0.03**2)
    return luminance * structure


def style(a: Value, b: Value, sigma: float) -> Value:
    """Blur both images, and return the squared differences of their channels' means and standard deviations."""
    (mean_a, variance_a), (mean_b, variance_b) = (ops.moments(ops.gaussian_blur(x, sigma), [1, 2]) for x in (a, b))
    return mse(mean_a, mean_b) + mse(ops.sqrt(variance_a + 1e-5), ops.sqrt(variance_b + 1e-5))


def total_variation(images: Value, axes: Sequence[int]) -> Value:
    """Return the sum of the squared differences between neighbouring values along each of these axes."""

    def along(axis: int) -> Value:
        before = (slice(None),) * axis
        steps = images[(*before, slice(1, None))] - images[(*before, slice(None, -1))]
        return ops.sum(ops.square(steps), [1, 2, 3])

    return sum(map(along, axes))


def as_real(*logits: Value) -> Value:
    """Return the cross-entropy against the label 1 ("real"), summed over a discriminator's outputs."""
    return sum(sample_mean(ops.softplus(-each)) for each in logits)


def as_fake(*logits: Value) -> Value:
    """Return the cross-entropy against the label 0 ("fake"), summed over a discriminator's outputs."""
    return sum(sample_mean(ops.softplus(each)) for each in logits)
