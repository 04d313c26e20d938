"""The devices of this machine, and which of them a user asks for."""

import logging
import os
import re
import shutil
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ckpttool.backend import tf
from ckpttool.errors import InputError

_BFLOAT16_FROM = 8
_NEWEST_FOR_2_22 = 9  # its build information does not say
_BFLOAT16_CPU_FLAGS = {"avx512_bf16", "amx_bf16"}

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Device:
    name: str
    """As `--device` takes it."""
    description: str
    bfloat16: bool
    """Whether it has instructions for bfloat16."""


@dataclass(frozen=True)
class Devices:
    tensorflow: str
    """Its version."""
    devices: tuple[Device, ...]
    why_no_gpu: str | None


def devices() -> Devices:
    """What TensorFlow can compute on."""
    gpus = list(map(_gpu, range(len(_physical("GPU")))))
    return Devices(tf.version.VERSION, (_cpu(), *gpus), None if gpus else _why_no_gpu())


@dataclass(frozen=True)
class DeviceRequest:
    kind: str
    numbers: tuple[int, ...]

    @classmethod
    def parse(cls, text: str) -> "DeviceRequest":
        match = re.fullmatch(r"auto|(cpu|gpu)(?::([0-9]{1,2}(?:,[0-9]{1,2})*))?", text.lower())
        numbers = tuple(map(int, (match[2] or "0").split(","))) if match else ()
        if match is None or len(set(numbers)) < len(numbers):
            raise InputError(f"There is no device {text!r}. Give auto, cpu, gpu, or their numbers, as in gpu:0,1.")
        return cls(match[1] or "auto", numbers)

    def claim(self) -> dict[str, Device]:
        """Hide all other devices from TensorFlow, which would take memory on each. Keys are its names for the rest."""
        if self.kind == "gpu" or (self.kind == "auto" and _physical("GPU")):
            return self._claim_gpus()
        if self.kind == "auto" and shutil.which("nvidia-smi"):
            log.warning("TensorFlow sees no GPU, so training will be slow. %s", _why_no_gpu())
        return self._cpus()

    def _claim_gpus(self) -> dict[str, Device]:
        gpus = _physical("GPU")
        if (highest := max(self.numbers)) >= len(gpus):
            cause = f"It sees {len(gpus)}, numbered from 0." if gpus else _why_no_gpu()
            raise InputError(f"TensorFlow sees no gpu:{highest}. {cause} Or train with --device cpu.")
        wanted = [gpus[number] for number in self.numbers]
        with suppress(RuntimeError):  # too late once TensorFlow has computed
            tf.config.set_visible_devices(wanted, "GPU")
        visible = tf.config.get_visible_devices("GPU")
        if not set(wanted) <= set(visible):
            raise _too_late()
        for number in self.numbers:
            _warn_if_too_new(number)
        return {f"/GPU:{visible.index(gpus[number])}": _gpu(number) for number in self.numbers}

    def _cpus(self) -> dict[str, Device]:
        count = max(self.numbers) + 1
        with suppress(RuntimeError):
            tf.config.set_visible_devices([], "GPU")
            if count > 1:
                halves = [tf.config.LogicalDeviceConfiguration()] * count
                tf.config.set_logical_device_configuration(_physical("CPU")[0], halves)
        if count > 1 and len(tf.config.list_logical_devices("CPU")) < count:
            raise _too_late()
        return {f"/CPU:{number}": _cpu(number) for number in self.numbers}


def _physical(kind: str) -> list[object]:
    return list(tf.config.list_physical_devices(kind))


def _cpu(number: int = 0) -> Device:
    cpuinfo = Path("/proc/cpuinfo")
    flags = set(cpuinfo.read_text().split()) if cpuinfo.exists() else set()
    return Device(f"cpu:{number}", f"{os.cpu_count()} cores", bool(flags & _BFLOAT16_CPU_FLAGS))


def _gpu(number: int) -> Device:
    return Device(f"gpu:{number}", _details(number).get("device_name", "GPU"), _generation(number) >= _BFLOAT16_FROM)


def _details(number: int) -> dict[str, Any]:
    return dict(tf.config.experimental.get_device_details(_physical("GPU")[number]))


def _generation(number: int) -> int:
    """The major number of a GPU's compute capability."""
    return int((_details(number).get("compute_capability") or (0, 0))[0])


def _warn_if_too_new(number: int) -> None:
    """TensorFlow's own warning is lost with the rest of its log."""
    if tf.version.VERSION.startswith("2.22.") and _generation(number) > _NEWEST_FOR_2_22:
        log.warning("gpu:%d is newer than this TensorFlow, so the first step may take very long, or fail.", number)


def _why_no_gpu() -> str:
    if sys.platform == "win32":
        return "TensorFlow has no GPU support on native Windows: run ckpt in WSL2."
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return "CUDA_VISIBLE_DEVICES hides all GPUs: unset it."
    if not tf.test.is_built_with_cuda():
        return "This build of TensorFlow has no CUDA support, which needs Linux or WSL2."
    if not shutil.which("nvidia-smi"):
        return "There is no nvidia-smi, so this machine has no NVIDIA GPU or lacks its driver."
    return "NVIDIA's driver is there, so CUDA's libraries are likely missing: install ckpt with its `cuda` extra."


def _too_late() -> InputError:
    return InputError("TensorFlow has already set up other devices. Train on these in a new process.")
