"""One iteration of a model, as TensorFlow graphs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ckpttool.backend import Value, tf
from ckpttool.data.batches import Batch
from ckpttool.errors import InputError, WorkError
from ckpttool.families.family import Family, Inputs, Objective
from ckpttool.families.user import blaming
from ckpttool.nn.randomness import Randomness
from ckpttool.seeding import derive
from ckpttool.tensor import Array, in_memory


@dataclass(frozen=True)
class StepResult:
    """Batch means, each from before its own update."""

    losses: dict[str, float]
    objectives: dict[str, float]
    """By optimizer."""


class Trainer:
    """`randomness` makes the source of a step's random draws from the seed and the iteration."""

    def __init__(
        self,
        model: Family,
        seed: int,
        device: str = "/CPU:0",
        randomness: Callable[[int, Value], Randomness] = Randomness,
    ) -> None:
        self.model = model
        self.device = device
        self._seed, self._randomness = seed, randomness
        for holder in model.parts.values():  # all now, since a save replaces the files that they come from
            for weight in holder.weights_by_key.values():
                with tf.device(device):
                    _ = weight.variable
        # A graph for each phase: one starts only when the phase before it has changed every weight.
        self._phases = [_graph(partial(self._train, number)) for number in range(len(model.phases))]
        self._preview = _graph(model.preview)

    def step(self, batch: Batch, iteration: int) -> StepResult:
        losses: dict[str, Any] = {}
        objectives = {}
        for phase, graph in zip(self.model.phases, self._phases, strict=True):
            objective, reported = self._run(graph, batch, np.array(iteration, np.int64))
            objectives[str(phase.optimizer.name)] = float(objective)
            losses |= reported
        return StepResult(self._in_order(losses), objectives)

    def evaluate(self, batch: Batch, iteration: int) -> dict[str, float]:
        """The losses, with no change to the model."""
        losses: dict[str, Any] = {}
        with self._running_statistics_kept():
            for number in range(len(self.model.phases)):
                if not losses.keys() >= set(self.model.loss_names):
                    losses |= self._run(_graph(partial(self._measure, number)), batch, np.array(iteration, np.int64))
        return self._in_order(losses)

    def preview(self, batch: Batch) -> Array | None:
        with self._running_statistics_kept():
            picture: Array | None = self._run(self._preview, batch)
        return picture

    def _objective(self, number: int, inputs: Inputs, iteration: Value) -> Objective:
        return self.model.phases[number].objective(
            inputs, self._randomness(derive(self._seed, "phase", number), iteration)
        )

    def _measure(self, number: int, inputs: Inputs, iteration: Value) -> dict[str, Value]:
        return _means(self._objective(number, inputs, iteration))[1]

    def _train(self, number: int, inputs: Inputs, iteration: Value) -> tuple[Value, dict[str, Value]]:
        phase, objective = self.model.phases[number], self._objective(number, inputs, iteration)
        trained = {
            name: weight.variable for name, weight in phase.optimizer.trained.items() if name not in phase.frozen
        }
        # Summed in pairs: AddN of three or more gradients rounds differently from one process to the next.
        in_pairs = tf.AggregationMethod.EXPERIMENTAL_TREE
        gradients = tf.gradients(objective.total, list(trained.values()), aggregation_method=in_pairs)
        random = self._randomness(derive(self._seed, "update", number), iteration)
        phase.optimizer.apply(dict(zip(trained, gradients, strict=True)), random)
        return _means(objective)

    @contextmanager
    def _running_statistics_kept(self) -> Iterator[None]:
        """A look at the model must not change how it trains on."""
        weights = [weight for network in self.model.networks.values() for weight in network.weights.values()]
        kept = {weight: in_memory(weight.tensor()) for weight in weights if not weight.trainable}
        try:
            yield
        finally:
            for weight, value in kept.items():
                weight.assign(value)

    def _run(self, graph: Callable[..., Any], *arguments: Any) -> Any:
        with blaming(type(self.model)), tf.device(self.device):
            try:
                return tf.nest.map_structure(lambda value: None if value is None else value.numpy(), graph(*arguments))
            except tf.errors.ResourceExhaustedError as error:
                message = f"{self.device} ran out of memory. The last save is intact; try --set batch_size with fewer."
                raise WorkError(message) from error

    def _in_order(self, losses: dict[str, Any]) -> dict[str, float]:
        if losses.keys() != set(self.model.loss_names):
            raise InputError(
                f"{self.model.name} reports the losses {tuple(losses)}, but its loss_names are {self.model.loss_names}."
            )
        return {name: float(losses[name]) for name in self.model.loss_names}


def _graph(function: Callable[..., Any]) -> Any:
    return tf.function(function, autograph=False)


def _means(objective: Objective) -> tuple[Value, dict[str, Value]]:
    return tf.reduce_mean(objective.total), {name: tf.reduce_mean(loss) for name, loss in objective.reported.items()}
