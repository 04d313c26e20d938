"""One training iteration: each of the model's phases in turn, on every replica, on either engine.

A phase is one optimizer's step. It runs as two functions: one computes the gradients, and the other applies them. That
way no weight changes while the backward pass reads it, and the gradients of several pieces of a batch can be added.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from ckpttool.data.batches import Batch
from ckpttool.engines import Value, use_engine
from ckpttool.engines.placement import Placement
from ckpttool.families.family import Family, Inputs, Objective, Phase
from ckpttool.families.registry import user_family_errors
from ckpttool.nn import ops
from ckpttool.nn.modes import mixed_precision
from ckpttool.nn.randomness import Randomness
from ckpttool.optim.gradients import is_sparse, scaled, stored_values, sum_gradients
from ckpttool.seeding import derive
from ckpttool.train.precision import LossScale
from ckpttool.train.pure_objective import PureObjective

Gradients: TypeAlias = dict[str, Value]

# The engine compiles the update of weights with at least this many values. That takes a good part of a second for each
# weight at each start, and smaller weights gain little from it.
COMPILED_FROM = 2_000_000
# The key under which the objective is averaged along with the losses. No loss has this name.
_TOTAL = ""


@dataclass(frozen=True)
class Setup:
    """How a `Trainer` computes.

    Attributes:
        placement: The devices and machines.
        seed: The seed from which every random draw is derived.
        pieces: The number of pieces (micro-batches) into which a replica splits its share of a batch.
        dtype: The dtype in which layers multiply.
        slots_on_host: Whether the optimizers' state stays in main memory, and is updated there.
        randomness: Makes the source of random draws. Tests replace it to supply recorded draws.
    """

    placement: Placement
    seed: int
    pieces: int = 1
    dtype: str = "float32"
    slots_on_host: bool = False
    randomness: Callable[..., Randomness] = Randomness


@dataclass(frozen=True)
class StepResult:
    """The reported `losses` by name, and the minimised `objectives` by optimizer.

    Each is a mean over the batch, taken before its phase updated the weights.
    """

    losses: dict[str, float]
    objectives: dict[str, float]


class Trainer:
    """Trains a model one iteration at a time.

    The batches that it takes are this machine's share of the whole batch. `scales` are the `loss_scales` of an
    earlier run.

    Attributes:
        before_update: Is called when a phase has its gradients, before it changes any weight.
    """

    def __init__(self, model: Family, setup: Setup, scales: Mapping[str, Any] | None = None) -> None:
        self.model, self._setup, self._placement = model, setup, setup.placement
        self.before_update: Callable[[], None] = lambda: None
        with self._errors_explained():
            self._make_variables()
        self._phases = [
            _PhaseRunner(phase, number, setup, self._scale((scales or {}).get(str(number))))
            for number, phase in enumerate(model.phases)
        ]
        weights = {name: weight for each in model.networks.values() for name, weight in each.weights.items()}
        self._weights = list(weights.values())
        self._untrained = {name: weight for name, weight in weights.items() if not weight.trainable}

    @property
    def loss_scales(self) -> dict[str, Any]:
        """The loss scale of each phase, in the form that a checkpoint stores. Empty unless the dtype is float16."""
        return {str(number): phase.scale.to_dict() for number, phase in enumerate(self._phases) if phase.scale}

    def step(self, batch: Batch, iteration: int) -> StepResult:
        """Run every phase on `batch`. A phase whose float16 gradients overflow is repeated with a lower loss scale."""
        losses: dict[str, float] = {}
        objectives = {}
        with self._errors_explained():
            pieces = self._split(batch)
            for phase, runner in zip(self.model.phases, self._phases, strict=True):
                reset_statistics = self._remember_statistics() if runner.scale else lambda: None
                self._copy_to_replicas()
                while (result := runner.step(pieces, iteration, self.before_update)) is None:
                    reset_statistics()
                objectives[str(phase.optimizer.name)] = result.objective
                losses |= result.losses
                self._average_statistics()
        return StepResult(self.model.in_loss_order(losses), objectives)

    def evaluate(self, batch: Batch, iteration: int) -> dict[str, float]:
        """Return the losses of `batch`, without changing the model."""
        losses: dict[str, float] = {}
        with self._errors_explained():
            reset_statistics = self._remember_statistics()
            try:
                pieces = self._split(batch)
                self._copy_to_replicas()
                for runner in self._phases:
                    if not losses.keys() >= set(self.model.loss_names):
                        losses |= runner.measure(pieces, iteration).losses
            finally:
                reset_statistics()
        return self.model.in_loss_order(losses)

    def _make_variables(self) -> None:
        """Create every variable up front, because a save replaces the files from which their values are read."""
        for holder in self.model.parts.values():
            is_on_host = self._setup.slots_on_host and holder.role == "optimizer"
            with self._placement.engine.on_host() if is_on_host else self._placement.replicating_variables():
                for weight in holder.weights_by_key.values():
                    weight.storage()

    def _scale(self, stored: Any) -> LossScale | None:
        return LossScale.from_dict(stored) if self._setup.dtype == "float16" else None

    def _split(self, batch: Batch) -> list[Any]:
        """Split a batch into pieces, each distributed over the replicas. A replica gets consecutive samples."""
        replicas, pieces = self._placement.local_replicas, self._setup.pieces
        split = {name: np.split(array, replicas * pieces) for name, array in batch.items()}
        shares = [{name: arrays[share] for name, arrays in split.items()} for share in range(replicas * pieces)]
        return [self._placement.distribute(shares[piece::pieces]) for piece in range(pieces)]

    def _copy_to_replicas(self) -> None:
        self._placement.copy_to_replicas(weight.storage() for weight in self._weights)

    def _remember_statistics(self) -> Callable[[], None]:
        """Return a function that resets the running statistics, such as batch norm's, to their current values."""
        engine = self._placement.engine
        with use_engine(engine), self._placement.on_first_device():
            kept = [(weight.storage(), weight.value()) for weight in self._untrained.values()]

        def reset_statistics() -> None:
            for variable, value in kept:
                engine.assign(variable, value)

        return reset_statistics

    def _average_statistics(self) -> None:
        """Average batch norm's running statistics over the replicas, each of which has seen only its own samples."""
        if self._placement.replicas > 1:
            moved = {name: weight.storage() for name, weight in self._untrained.items() if weight.is_updated}
            self._placement.average_variables(moved)

    @contextmanager
    def _errors_explained(self) -> Iterator[None]:
        placement = self._placement
        with use_engine(placement.engine), user_family_errors(type(self.model)), placement.failures_explained():
            yield


@dataclass(frozen=True)
class _PhaseResult:
    """One phase's objective and losses, as means over the whole batch."""

    objective: float
    losses: dict[str, float]


class _PhaseRunner:
    """The functions of one phase: measuring its losses, computing its gradients, and applying them."""

    def __init__(self, phase: Phase, number: int, setup: Setup, scale: LossScale | None) -> None:
        self.scale = scale
        self._phase, self._number, self._setup = phase, number, setup
        self._placement = placement = setup.placement
        self._compiles_updates = not setup.slots_on_host and placement.compiles_updates
        self._trained_objective = PureObjective(phase, placement) if placement.fuses_objectives else phase.objective
        self._measure = placement.replicated(lambda *each: self._download(self._objective(phase.objective, *each)))
        self._differentiate = placement.replicated(self._gradients)
        self._add = placement.replicated(lambda *terms: sum_gradients(terms))
        self._update = placement.applying_gradients(self._apply, on_host=setup.slots_on_host)

    def measure(self, pieces: Sequence[Any], iteration: int) -> _PhaseResult:
        return self._result([self._measure(inputs, iteration, piece) for piece, inputs in enumerate(pieces)])

    def step(self, pieces: Sequence[Any], iteration: int, before_update: Callable[[], None]) -> _PhaseResult | None:
        """Update the weights. Return None instead if the gradients overflowed and a lower scale is worth a retry."""
        gradients, losses, overflows = self._accumulate(pieces, iteration)
        if self.scale:
            if any(self._mean(overflows).values()):
                result = self._result(losses)
                # An overflow that no scale avoids makes the objective infinite, which ends the run.
                return (
                    None if np.isfinite(result.objective) and self.scale.halve() else replace(result, objective=np.inf)
                )
            self.scale.count_good_step()
        before_update()
        self._update(gradients, iteration)
        # The losses are ready after the forward pass. So a GPU still has the backward pass and the update to do when
        # this returns, and the next step is queued behind those.
        return self._result(losses)

    def _accumulate(self, pieces: Sequence[Any], iteration: int) -> tuple[Any, list[Any], list[Any]]:
        """Return the sum of the pieces' gradients, and the downloads of each piece's losses and overflow flag."""
        factor = self.scale.factor if self.scale else 1.0
        total, losses, overflows = None, [], []
        for piece, inputs in enumerate(pieces):
            gradients, means, overflow = self._differentiate(inputs, iteration, piece, factor)
            total = gradients if total is None else self._add(total, gradients)
            losses.append(means)
            overflows.append(overflow)
            del gradients  # frees them before those of the next piece are computed
        return total, losses, overflows

    def _result(self, downloads: Sequence[Any]) -> _PhaseResult:
        losses = self._mean(downloads)
        return _PhaseResult(losses.pop(_TOTAL), losses)

    def _mean(self, downloads: Sequence[Any]) -> dict[str, float]:
        """Wait for each piece's scalars, and return their means over all pieces and replicas."""
        means = list(map(self._placement.mean, downloads))
        return {name: sum(mean[name] for mean in means) / len(means) for name in means[0]}

    # The methods below run on the replicas. TensorFlow traces them once, and PyTorch calls them at each step.

    def _objective(
        self, function: Callable[..., Objective], inputs: Inputs, iteration: Value, piece: Value
    ) -> Objective:
        setup = self._setup
        share = self._placement.replica_number() * setup.pieces + piece
        seed, shares = derive(setup.seed, "phase", self._number), self._placement.replicas * setup.pieces
        with mixed_precision(setup.dtype):
            return function(inputs, setup.randomness(seed, iteration, share=share, shares=shares))

    def _download(self, objective: Objective) -> Any:
        losses = {_TOTAL: objective.total, **objective.reported}
        return self._placement.start_download({name: ops.mean(loss) for name, loss in losses.items()})

    def _gradients(self, inputs: Inputs, iteration: Value, piece: Value, factor: Value) -> tuple[Gradients, Any, Any]:
        def scaled_loss() -> tuple[Value, Any]:
            objective = self._objective(self._trained_objective, inputs, iteration, piece)
            return objective.total * factor if self.scale else objective.total, self._download(objective)

        phase = self._phase
        trained = {
            name: weight.storage() for name, weight in phase.optimizer.trained.items() if name not in phase.frozen
        }
        values, losses = self._placement.engine.differentiate(scaled_loss, list(trained.values()))
        gradients = dict(zip(trained, values, strict=True))
        if not self.scale:
            return gradients, losses, None
        unscaled = {name: scaled(gradient, 1 / factor) for name, gradient in gradients.items()}
        return unscaled, losses, self._placement.start_download({"overflow": _overflowed(values)})

    def _apply(self, gradients: Gradients, iteration: Value) -> None:
        optimizer = self._phase.optimizer
        for name, gradient in gradients.items():
            updater = optimizer.updaters[name]
            is_large = updater.weight.size >= COMPILED_FROM
            updater.is_compiled = self._compiles_updates and is_large and not is_sparse(gradient)
        optimizer.apply(gradients, self._setup.randomness(derive(self._setup.seed, "update", self._number), iteration))


def _overflowed(gradients: Sequence[Value]) -> Value:
    """Return 1 if any gradient is not finite, and 0 otherwise."""
    sums = [ops.cast(ops.sum(stored_values(each)), "float32") for each in gradients if each is not None]
    return ops.max(1 - ops.cast(ops.is_finite(ops.stack(sums)), "float32")) if sums else ops.constant(0.0)
