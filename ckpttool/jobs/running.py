"""What `predict` and `eval` share: opening several models, and choosing the engine and the device that run them."""

import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self, TypeVar

from ckpttool.engines import TensorFlowOnlyError, is_installed, load_engine, use_engine
from ckpttool.engines.choice import choose_engine, requested_name
from ckpttool.engines.devices import DeviceRequest
from ckpttool.engines.placement import Placement
from ckpttool.errors import InputError
from ckpttool.families.dfl.face_swap import FaceSwapFamily
from ckpttool.families.dfl.files import DISCRIMINATORS
from ckpttool.families.family import Family
from ckpttool.families.registry import AnyFamily
from ckpttool.jobs.inspect import optimizer_summary
from ckpttool.jobs.opening import find_sources
from ckpttool.models.fit import missing_part
from ckpttool.models.loading import load_weights, read_for_loading
from ckpttool.models.portability import tensorflow_use_explained
from ckpttool.store import AnyPath, Location

T = TypeVar("T")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class OpenModel:
    """A `model` at an `iteration`, with the `path` by which the user knows it. Its weights are read on first use."""

    path: str
    iteration: int | None
    model: Family

    @classmethod
    def at(cls, path: str, location: Location, family: AnyFamily | None) -> Self:
        """Build the model at `location`. Of the optimizers, only moving averages matter, which a family may use."""
        stored = read_for_loading(location)
        used = stored.with_parts(
            part
            for part in stored.parts.values()
            if part.role == "weights" or optimizer_summary(stored, part).has_averages
        )
        with tensorflow_use_explained():
            loaded = load_weights(used, location, options={}, family=family, may_lack=["optimizer", "weights"])
        # Users delete the discriminators, on which no output or reported loss depends.
        for name in loaded.model.networks:
            if name in loaded.absent and not (isinstance(loaded.model, FaceSwapFamily) and name in DISCRIMINATORS):
                raise missing_part(location.part_path(name), name)
        return cls(path, stored.iteration, loaded.model)

    def unload(self) -> None:
        """Free the weights' memory for the next model. A model refers to itself, so dropping it would not be enough."""
        for holder in self.model.parts.values():
            for weight in holder.weights_by_key.values():
                weight.discard()


def find_models(paths: AnyPath | Sequence[AnyPath], model: str | Sequence[str] | None) -> list[tuple[str, Location]]:
    """Find one model or several. Return each with its path, or with its state file's if it shares that with another."""
    given = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    if not given:
        raise InputError("Give the path of at least one model.")
    found = list(zip((os.fspath(path) for path in given), find_sources(given, model), strict=True))
    shared = {path for path, location in found if any(path == other and location != at for other, at in found)}
    return [(str(location.state_path) if path in shared else path, location) for path, location in found]


def on_device(engine: str | None, device: str, work: Callable[[Placement], T]) -> T:
    """Do `work` on one device. If "auto" chose PyTorch and a model turns out to need TensorFlow, do it again there."""
    request = DeviceRequest.parse(device)
    if len(request.numbers) > 1:
        raise InputError(f"Only training uses several devices. Give one, as in {request.kind}:{request.numbers[0]}.")
    try:
        with use_engine(chosen := choose_engine(engine, request)):
            return work(chosen.placement(request))
    except TensorFlowOnlyError as error:
        if requested_name(engine) != "auto" or not is_installed("tensorflow"):
            raise
        log.warning("Running on TensorFlow, although only PyTorch sees the GPU: the model uses %s.", error.name)
    with use_engine(chosen := load_engine("tensorflow")):
        return work(chosen.placement(request))
