"""One iteration of a model: its phases in turn, on every replica."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from ckpttool.backend import tf
from ckpttool.data.batches import Batch
from ckpttool.errors import InputError
from ckpttool.families.family import Family
from ckpttool.families.user import blaming
from ckpttool.train.phase import PhaseRunner, Setup
from ckpttool.train.placement import HOST, replica_mean
from ckpttool.train.precision import LossScale


@dataclass(frozen=True)
class StepResult:
    """Batch means, each from before its own update."""

    losses: dict[str, float]
    objectives: dict[str, float]
    """By optimizer."""


class Trainer:
    """A batch is this machine's share of the whole. `scales` are stored `loss_scales`."""

    def __init__(self, model: Family, setup: Setup, scales: Mapping[str, Any] | None = None) -> None:
        self.model, self._setup, self._placement = model, setup, setup.placement
        with self._explaining():
            self._make_variables()
        self._phases = [
            PhaseRunner(phase, number, setup, self._scale((scales or {}).get(str(number))))
            for number, phase in enumerate(model.phases)
        ]
        weights = {name: weight for each in model.networks.values() for name, weight in each.weights.items()}
        self._untrained = {name: weight for name, weight in weights.items() if not weight.trainable}
        self._pool_statistics = self._placement.replicated(self._pooled_statistics)

    @property
    def loss_scales(self) -> dict[str, Any]:
        return {str(number): phase.scale.stored() for number, phase in enumerate(self._phases) if phase.scale}

    def step(self, batch: Batch, iteration: int) -> StepResult:
        losses: dict[str, float] = {}
        objectives = {}
        with self._explaining():
            pieces = self._pieces(batch)
            for phase, runner in zip(self.model.phases, self._phases, strict=True):
                rewind = self._rewinder() if runner.scale else lambda: None
                while (measured := runner.step(pieces, iteration)) is None:
                    rewind()
                objectives[str(phase.optimizer.name)] = measured.objective
                losses |= measured.losses
                if self._placement.replicas > 1:
                    self._pool_statistics(tuple(name for name, each in self._untrained.items() if each.is_updated))
        return StepResult(self._in_order(losses), objectives)

    def evaluate(self, batch: Batch, iteration: int) -> dict[str, float]:
        """The losses, with no change to the model."""
        losses: dict[str, float] = {}
        rewind = self._rewinder()
        try:
            with self._explaining():
                pieces = self._pieces(batch)
                for runner in self._phases:
                    if not losses.keys() >= set(self.model.loss_names):
                        losses |= runner.measure(pieces, iteration).losses
        finally:
            rewind()
        return self._in_order(losses)

    def _make_variables(self) -> None:
        """All at once, since a save replaces the files that they come from."""
        for holder in self.model.parts.values():
            is_on_host = self._setup.slots_on_host and holder.role == "optimizer"
            place: Callable[[], Any] = (lambda: tf.device(HOST)) if is_on_host else self._placement.strategy.scope
            with place():
                for weight in holder.weights_by_key.values():
                    _ = weight.variable

    def _scale(self, stored: Any) -> LossScale | None:
        return LossScale.restored(stored) if self._setup.dtype == "float16" else None

    def _pieces(self, batch: Batch) -> list[Any]:
        """A replica takes consecutive samples, and a piece of those at a time."""
        replicas, pieces = self._placement.local_replicas, self._setup.pieces
        split = {name: np.split(array, replicas * pieces) for name, array in batch.items()}
        shares = [{name: arrays[share] for name, arrays in split.items()} for share in range(replicas * pieces)]
        return [self._placement.spread(shares[piece::pieces]) for piece in range(pieces)]

    def _rewinder(self) -> Callable[[], None]:
        """What puts the running statistics back to where they are now."""
        kept = {weight: weight.value() for weight in self._untrained.values()}

        def rewind() -> None:
            for weight, value in kept.items():
                weight.variable.assign(value)

        return rewind

    def _pooled_statistics(self, names: tuple[str, ...]) -> None:
        """Each replica has moved batch norm's running statistics towards its own samples."""
        moved = {name: self._untrained[name] for name in names}
        for name, mean in replica_mean({name: weight.value() for name, weight in moved.items()}).items():
            moved[name].update(mean)

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        with blaming(type(self.model)), self._placement.failures_explained():
            yield

    def _in_order(self, losses: Mapping[str, float]) -> dict[str, float]:
        if losses.keys() != set(self.model.loss_names):
            raise InputError(
                f"{self.model.name} reports the losses {tuple(losses)}, but its loss_names are {self.model.loss_names}."
            )
        return {name: losses[name] for name in self.model.loss_names}
