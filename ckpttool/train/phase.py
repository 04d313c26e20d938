"""One optimizer's step, as two TensorFlow graphs: the gradients, and then the update.

Apart, no weight changes while the backward pass reads it, and the gradients of several pieces of a batch can be added.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from ckpttool.backend import Value, tf
from ckpttool.families.family import Inputs, Objective, Phase
from ckpttool.nn.precision import multiplying_in
from ckpttool.nn.randomness import Randomness
from ckpttool.optim.gradients import is_sparse, scaled, sum_gradients
from ckpttool.seeding import derive
from ckpttool.train.placement import HOST, Placement, replica_mean, replica_number
from ckpttool.train.precision import LossScale

Gradients: TypeAlias = dict[str, Value]

# Compiling a weight's update takes a good part of a second at each start, and smaller weights gain little from it.
COMPILED_FROM = 2_000_000
# No loss has such a name.
_TOTAL, _OVERFLOW = "", " "


@dataclass(frozen=True)
class Setup:
    placement: Placement
    seed: int
    pieces: int = 1
    """How many parts of its share of a batch a replica takes in turn."""
    dtype: str = "float32"
    slots_on_host: bool = False
    randomness: Callable[..., Randomness] = Randomness


@dataclass(frozen=True)
class Measured:
    """Means over the whole batch."""

    objective: float
    losses: dict[str, float]


class PhaseRunner:
    def __init__(self, phase: Phase, number: int, setup: Setup, scale: LossScale | None) -> None:
        self.scale = scale
        self._phase, self._number, self._setup = phase, number, setup
        placement = setup.placement
        self._measure = placement.replicated(lambda *arguments: _means(self._objective(*arguments)))
        self._differentiate = placement.replicated(self._gradients)
        self._add = placement.replicated(lambda *terms: sum_gradients(terms))
        on_host = tf.function(self._update_on_host, autograph=False)
        self._update = on_host if setup.slots_on_host else placement.replicated(self._update_replica)

    def measure(self, pieces: Sequence[Any], iteration: int) -> Measured:
        means = [self._measure(inputs, *_counts(iteration, piece)) for piece, inputs in enumerate(pieces)]
        return _measured(self._mean(means))

    def step(self, pieces: Sequence[Any], iteration: int) -> Measured | None:
        """None if the gradients overflowed, and the step is worth another try now that the scale is lower."""
        gradients, means = self._accumulated(pieces, iteration)
        if self.scale and means[_OVERFLOW]:
            return None if np.isfinite(means[_TOTAL]) and self.scale.lower() else _measured(means)
        if self.scale:
            self.scale.note_success()
        self._update(gradients, *_counts(iteration))
        return _measured(means)

    def _accumulated(self, pieces: Sequence[Any], iteration: int) -> tuple[Any, dict[str, float]]:
        factor = np.array(self.scale.factor if self.scale else 1, np.float32)
        total, means = None, []
        for piece, inputs in enumerate(pieces):
            gradients, mean = self._differentiate(inputs, *_counts(iteration, piece), factor)
            total = gradients if total is None else self._add(total, gradients)
            means.append(mean)
            del gradients
        return total, self._mean(means)

    def _mean(self, by_piece: Sequence[Mapping[str, Value]]) -> dict[str, float]:
        means = list(map(self._setup.placement.mean, by_piece))
        return {name: sum(mean[name] for mean in means) / len(means) for name in means[0]}

    # All that follows is traced into graphs.

    def _objective(self, inputs: Inputs, iteration: Value, piece: Value) -> Objective:
        setup = self._setup
        share = tf.cast(replica_number(), tf.int64) * setup.pieces + piece
        seed, shares = derive(setup.seed, "phase", self._number), setup.placement.replicas * setup.pieces
        with multiplying_in(setup.dtype):
            return self._phase.objective(inputs, setup.randomness(seed, iteration, share=share, shares=shares))

    def _gradients(self, inputs: Inputs, iteration: Value, piece: Value, factor: Value) -> tuple[Gradients, Value]:
        phase, objective = self._phase, self._objective(inputs, iteration, piece)
        trained = {name: weight for name, weight in phase.optimizer.trained.items() if name not in phase.frozen}
        values = tf.gradients(
            objective.total * factor if self.scale else objective.total,
            [weight.variable.handle for weight in trained.values()],
            # AddN of three or more gradients rounds differently from one process to the next.
            aggregation_method=tf.AggregationMethod.EXPERIMENTAL_TREE,
        )
        gradients, means = dict(zip(trained, values, strict=True)), _means(objective)
        if self.scale:
            gradients = {name: scaled(gradient, 1 / factor) for name, gradient in gradients.items()}
            means[_OVERFLOW] = _overflowed(values)
        return gradients, means

    def _update_replica(self, gradients: Gradients, iteration: Value) -> None:
        for name, gradient in gradients.items():
            updater = self._phase.optimizer.updaters[name]
            updater.is_compiled = updater.weight.size >= COMPILED_FROM and not is_sparse(gradient)
        self._apply(replica_mean(gradients), iteration)

    def _update_on_host(self, gradients: Gradients, iteration: Value) -> None:
        placement = self._setup.placement
        mean = placement.first(placement.replicated(replica_mean)(gradients))
        with tf.device(HOST):
            self._apply(mean, iteration)

    def _apply(self, gradients: Gradients, iteration: Value) -> None:
        random = self._setup.randomness(derive(self._setup.seed, "update", self._number), iteration)
        self._phase.optimizer.apply(gradients, random)


def _counts(*numbers: int) -> list[Value]:
    """As arrays, since a graph is traced anew for each Python number."""
    return [np.array(number, np.int64) for number in numbers]


def _means(objective: Objective) -> dict[str, Value]:
    losses = {_TOTAL: objective.total, **objective.reported}
    return {name: tf.reduce_mean(loss) for name, loss in losses.items()}


def _overflowed(gradients: Sequence[Value]) -> Value:
    sums = [tf.reduce_sum(each.values if is_sparse(each) else each) for each in gradients if each is not None]
    return 1 - tf.cast(tf.reduce_all([tf.math.is_finite(each) for each in sums]), tf.float32)


def _measured(means: Mapping[str, float]) -> Measured:
    """Gradients that overflow at any scale count as a loss that is not finite."""
    losses = {name: value for name, value in means.items() if name not in (_TOTAL, _OVERFLOW)}
    return Measured(np.inf if means.get(_OVERFLOW) else means[_TOTAL], losses)
