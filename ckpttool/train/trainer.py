"""One iteration of a model, as TensorFlow graphs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ckpttool.backend import Value, tf
from ckpttool.data.batches import Batch
from ckpttool.errors import WorkError
from ckpttool.families.family import Family, Inputs, Objective, Phase
from ckpttool.nn.randomness import Randomness
from ckpttool.tensor import Array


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
        self._randomness = partial(randomness, seed)
        # A graph for each phase: one starts only when the phase before it has changed every weight.
        self._phases = {str(phase.optimizer.name): _graph(partial(self._train, phase)) for phase in model.phases}
        self._evaluate = _graph(lambda inputs: _means(model.phases[0].objective(inputs)))
        self._predict = _graph(model.predict)
        self._preview = _graph(model.preview)

    def step(self, batch: Batch, iteration: int) -> StepResult:
        losses: dict[str, Any] = {}
        objectives = {}
        for name, phase in self._phases.items():
            objectives[name], reported = self._run(phase, batch, np.array(iteration, np.int64))
            losses |= reported
        return StepResult(self._in_order(losses), {name: float(value) for name, value in objectives.items()})

    def evaluate(self, batch: Batch) -> dict[str, float]:
        """The losses, without a step."""
        return self._in_order(self._run(self._evaluate, batch)[1])

    def predict(self, batch: Batch) -> dict[str, Array]:
        return dict(self._run(self._predict, batch))

    def preview(self, batch: Batch) -> Array:
        return np.asarray(self._run(self._preview, batch))

    def _train(self, phase: Phase, inputs: Inputs, iteration: Value) -> tuple[Value, dict[str, Value]]:
        objective = phase.objective(inputs)
        trained = {
            name: weight.variable for name, weight in phase.optimizer.trained.items() if name not in phase.frozen
        }
        # Summed in pairs: AddN of three or more gradients rounds differently from one process to the next.
        in_pairs = tf.AggregationMethod.EXPERIMENTAL_TREE
        gradients = tf.gradients(objective.total, list(trained.values()), aggregation_method=in_pairs)
        phase.optimizer.apply(dict(zip(trained, gradients, strict=True)), self._randomness(iteration))
        return _means(objective)

    def _run(self, graph: Callable[..., Any], *arguments: Any) -> Any:
        try:
            with tf.device(self.device):
                return tf.nest.map_structure(lambda value: value.numpy(), graph(*arguments))
        except tf.errors.ResourceExhaustedError as error:
            message = f"{self.device} ran out of memory. The last save is intact; try --set batch_size with fewer."
            raise WorkError(message) from error

    def _in_order(self, losses: dict[str, Any]) -> dict[str, float]:
        return {name: float(losses[name]) for name in self.model.loss_names}


def _graph(function: Callable[..., Any]) -> Any:
    return tf.function(function, autograph=False)


def _means(objective: Objective) -> tuple[Value, dict[str, Value]]:
    return tf.reduce_mean(objective.total), {name: tf.reduce_mean(loss) for name, loss in objective.reported.items()}
