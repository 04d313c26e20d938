"""Choosing where to compute."""

import os
import re
import sys
from contextlib import suppress

from ckpttool.backend import tf
from ckpttool.errors import InputError


def choose_device(request: str) -> str:
    """TensorFlow's name for `auto`, `cpu`, `gpu` or `gpu:N`."""
    match = re.fullmatch(r"auto|cpu(?::0)?|gpu(?::(\d+))?", request := request.lower())
    if match is None:
        raise InputError(f"There is no device {request!r}. Give auto, cpu, gpu, or one GPU's number, as in gpu:1.")
    gpus = tf.config.list_physical_devices("GPU")
    if request.startswith("cpu") or (request == "auto" and not gpus):
        # Or TensorFlow would take memory on every GPU. Too late once it has computed, and then harmless.
        with suppress(RuntimeError):
            tf.config.set_visible_devices([], "GPU")
        return "/CPU:0"
    index = int(match[1] or 0)
    if index >= len(gpus):
        raise InputError(f"TensorFlow sees no {request}: {_likely_cause(len(gpus))}. Or train with --device cpu.")
    return f"/GPU:{index}"


def _likely_cause(gpus: int) -> str:
    if gpus:
        return f"it sees {gpus}, numbered from 0"
    if sys.platform == "win32":
        return "it has no GPU support on native Windows, so run ckpt in WSL2"
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return "CUDA_VISIBLE_DEVICES hides them all"
    if not tf.test.is_built_with_cuda():
        return "this build of it has no CUDA support"
    return "check that `nvidia-smi` shows one, and that ckpt was installed with its `cuda` extra"
