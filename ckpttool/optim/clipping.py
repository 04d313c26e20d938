"""Limits on L2 norms, which are taken in at least float32."""

from collections.abc import Mapping, Sequence

from ckpttool.backend import Value, tf


def clip_joint_norm(values: Mapping[str, Value], limit: float) -> dict[str, Value]:
    """All scaled by one factor, so that their norm together is at most `limit`."""
    if not values:
        return {}
    wide = _wide_dtype(*values.values())
    # Stacked and then reduced, because add_n's order of addition is not fixed.
    squares = tf.stack([tf.reduce_sum(tf.square(tf.cast(value, wide))) for value in values.values()])
    factor = _factor(tf.reduce_sum(squares), limit)
    return {name: _scaled(value, factor) for name, value in values.items()}


def clip_norm_over(value: Value, axes: Sequence[int], limit: float) -> Value:
    squares = tf.reduce_sum(tf.square(tf.cast(value, _wide_dtype(value))), axes, keepdims=True)
    return _scaled(value, _factor(squares, limit))


def _factor(sum_of_squares: Value, limit: float) -> Value:
    return limit / tf.maximum(tf.sqrt(sum_of_squares), limit)


def _scaled(value: Value, factor: Value) -> Value:
    return tf.cast(tf.cast(value, factor.dtype) * factor, value.dtype)


def _wide_dtype(*values: Value) -> Value:
    return tf.float64 if any(value.dtype == tf.float64 for value in values) else tf.float32
