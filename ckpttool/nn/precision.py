"""Mixed precision: convolutions and dense layers multiply in a narrow type. All else stays float32."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from ckpttool.backend import Value, tf

_dtype: ContextVar[str] = ContextVar("precision", default="float32")


@contextmanager
def multiplying_in(dtype: str) -> Iterator[None]:
    token = _dtype.set(dtype)
    try:
        yield
    finally:
        _dtype.reset(token)


def narrowly(product: Callable[[Value, Value], Value], x: Value, kernel: Value) -> Value:
    dtype = _dtype.get()
    if dtype == "float32" or x.dtype != tf.float32:
        return product(x, kernel)
    return tf.cast(product(tf.cast(x, dtype), tf.cast(kernel, dtype)), tf.float32)
