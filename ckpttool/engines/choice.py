"""Choosing an engine: the one that the user named, or the one that `auto` means on this machine."""

import os
from collections.abc import Callable

from ckpttool.engines.cards import find_cards, is_wsl
from ckpttool.engines.cluster import engine_of_cluster
from ckpttool.engines.devices import DeviceRequest
from ckpttool.engines.engine import Engine
from ckpttool.engines.installing import how_to_install, suits_tensorflow
from ckpttool.engines.loading import NAMES, is_installed, load_engine
from ckpttool.engines.status import status_here, status_without_import
from ckpttool.errors import InputError
from ckpttool.options import choice, validate


def requested_name(given: str | None, *, trains: bool = True) -> str:
    """Return the engine's name that the user gave, or else that in CKPT_ENGINE, or that of a cluster, or "auto"."""
    source, name = ("engine", given) if given else ("CKPT_ENGINE", os.environ.get("CKPT_ENGINE") or "auto")
    if (name := validate(source, name, choice("auto", *NAMES))) != "auto" or not trains:
        return name
    return engine_of_cluster() or "auto"


def choose_engine(given: str | None = None, devices: DeviceRequest | None = None) -> Engine:
    """Return the engine that the user asked for. For "auto", that is the one that sees a GPU, or else TensorFlow.

    Without `devices`, no GPU is going to be used, so none is looked for.
    """
    if (name := requested_name(given, trains=devices is not None)) != "auto":
        return load_engine(name)
    if not any(map(is_installed, NAMES)):
        raise InputError(f"This needs TensorFlow or PyTorch, and neither is installed. {how_to_install('torch')}")
    return load_engine(automatic_name(devices.kind if devices else "cpu", _sees_gpu))


def automatic_name(kind: str, sees_gpu: Callable[[str], bool]) -> str:
    """Return the engine that "auto" means for this kind of device. `sees_gpu` is called only if its answer matters."""
    if not is_installed("tensorflow"):
        return "torch"
    may_find_gpu = kind == "gpu" or (kind == "auto" and (find_cards() or is_wsl()))
    if not (may_find_gpu and is_installed("torch")):
        return "tensorflow"
    # TensorFlow also lists a card that is too new for it, such as an RTX 50. That does not count.
    if any(map(suits_tensorflow, find_cards())) and sees_gpu("tensorflow"):
        return "tensorflow"
    return "torch" if sees_gpu("torch") else "tensorflow"


def _sees_gpu(name: str) -> bool:
    # PyTorch is asked last, so it is imported only to train, or if no GPU will be used.
    return (status_here if name == "torch" else status_without_import)(name).sees_gpu
