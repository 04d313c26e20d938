"""TensorFlow, imported on first use. That takes seconds, which most commands never pay."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeAlias

Value: TypeAlias = Any
"""A TensorFlow tensor."""

# Defaults only: the user's own environment wins.
_ENVIRONMENT = {
    "TF_CPP_MIN_LOG_LEVEL": "3",
    "TF_ENABLE_ONEDNN_OPTS": "1",
    "TF_FORCE_GPU_ALLOW_GROWTH": "true",
}


def prepare_environment() -> None:
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)


@cache
def load_tensorflow() -> Any:
    prepare_environment()
    with _start_up_noise_dropped(), _keras_put_off():
        import tensorflow

        tensorflow.config.list_physical_devices()  # probes the drivers, which complain too
    tensorflow.get_logger().setLevel("ERROR")
    # This pass merges sums into AddN, whose order of addition varies from one process to the next.
    tensorflow.config.optimizer.set_experimental_options({"arithmetic_optimization": False})
    # DSSIM takes variances as differences of matrix products, for which ten bits of mantissa are too few.
    tensorflow.config.experimental.enable_tensor_float_32_execution(False)
    return tensorflow


class _TensorFlow:
    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # tools that probe a module's globals must not trigger the import
            raise AttributeError(name)
        return getattr(load_tensorflow(), name)


tf: Any = _TensorFlow()


@contextmanager
def _start_up_noise_dropped() -> Iterator[None]:
    """Some of it is written from C++ before the log level applies, so only the descriptor can stop it."""
    if os.environ["TF_CPP_MIN_LOG_LEVEL"] != "3":
        yield
        return
    stderr, nowhere = os.dup(2), os.open(os.devnull, os.O_WRONLY)
    try:
        os.dup2(nowhere, 2)
        yield
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)
        os.close(nowhere)


@contextmanager
def _keras_put_off() -> Iterator[None]:
    """TensorFlow imports this if it can, which takes longer than all the rest. `tf.keras` still loads on first use."""
    name = "keras.src.optimizers"
    sys.modules.setdefault(name, None)  # type: ignore[arg-type]
    try:
        yield
    finally:
        if sys.modules[name] is None:
            del sys.modules[name]
