"""What the commands need to know of a kind of model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeAlias

from ckpttool.backend import Value
from ckpttool.checkpoint import Checkpoint
from ckpttool.data.recipe import FaceRecipe
from ckpttool.nn.saveable import Saveable
from ckpttool.optim.optimizer import Optimizer
from ckpttool.options import Options
from ckpttool.tensor import Shape

Inputs: TypeAlias = Mapping[str, Value]


@dataclass(frozen=True)
class Objective:
    """One value a sample. The gradient is that of the sum of `total`; the means of `reported` go into the history."""

    total: Value
    reported: Mapping[str, Value] = field(default_factory=dict)


@dataclass(frozen=True)
class Phase:
    """One optimizer's step within an iteration. It sees the weights as the phases before it left them."""

    optimizer: Optimizer
    objective: Callable[[Inputs], Objective]
    frozen: Collection[str] = ()
    """Full names of weights that have slots but are not trained."""


class Family(ABC):
    """A model, built from its options. Building declares names and shapes, and loads no TensorFlow."""

    name: ClassVar[str]
    options_type: ClassVar[type[Options]]
    loss_names: ClassVar[tuple[str, ...]]

    parts: dict[str, Saveable]
    """The networks and optimizers, by the name of their file."""
    phases: Sequence[Phase]
    inputs: dict[str, Shape]
    """The shape of one sample of each array in a batch."""

    def __init__(self, options: Any) -> None:
        self.options = options

    @abstractmethod
    def predict(self, inputs: Inputs) -> dict[str, Value]: ...

    @abstractmethod
    def preview(self, inputs: Inputs) -> Value:
        """One BGR picture with values in [0, 1], from a few samples."""

    def face_recipe(self) -> FaceRecipe | None:
        """How aligned faces become this model's inputs, if it trains on faces."""
        return None

    def restarted_parts(self, previous: Mapping[str, Any]) -> Collection[str] | None:
        """If coming from the `previous` options begins the training anew, the parts that take fresh values."""
        return None

    def notices(self, stored: Mapping[str, Any]) -> list[str]:
        """What a user should know about the stored options before training."""
        return []

    @classmethod
    def upgrade(cls, checkpoint: Checkpoint) -> Checkpoint:
        """Bring what an earlier version of DeepFaceLab saved into today's form, or refuse it by name."""
        return checkpoint

    @classmethod
    def may_be_deleted(cls, part: str) -> bool:
        """Whether users delete this network's file on purpose, to start it afresh."""
        return False
