"""`Rule`, the base class of update rules, and the option types and epsilons that the built-in rules share."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, TypeAlias

from ckpttool.engines import Value
from ckpttool.nn import ops
from ckpttool.options import Validated, number_where


def _parse_epsilon(given: Any) -> float | None:
    if given is None or str(given).lower() == "auto":
        return None
    return number_where("a number above 0, or auto", lambda value: value > 0)(given)


Slots: TypeAlias = tuple[Value, ...]
# The types of the options that several rules have, each with its parser
Beta = Annotated[float, number_where("a number from 0 to below 1", lambda value: 0 <= value < 1)]
Epsilon = Annotated[float | None, _parse_epsilon]


@dataclass(frozen=True)
class Rule(Validated, ABC):
    """An update rule: a pure function from a gradient and slots to a step and new slots.

    A *slot* is a tensor of state that the optimizer keeps for each weight, such as Adam's first moment. Subclass `Rule`
    as a frozen dataclass, whose fields are the rule's options, and pass an instance to `Optimizer`:

        @dataclass(frozen=True)
        class Adagrad(Rule):
            name = "adagrad"
            slots = ("total",)
            epsilon: float = 1e-7

            def update(self, gradient, slots, rate):
                total = slots[0] + gradient**2
                return rate * gradient / (ops.sqrt(total) + self.epsilon), (total,)

    Attributes:
        name: The rule's name, as in `--set optimizer=NAME`.
        slots: The names of its slots, in letters and digits. "ema" and "emacount" are reserved.
        optional_slots: The slots that it does not keep under some options.
        divisors: The slots by which it divides the step, each with the power of the gradient that it follows: 2 for a
            mean square. `ckpt grow` uses this to keep the first steps of new weights short.
        default_lr: The learning rate if none is given.
        moves_listed_rows_only: Whether the rows that a sparse gradient leaves out keep their values. Otherwise they
            take the step for a gradient of 0.
        takes_train_its: Whether the options `train_its` and `polyak_epochs` may set its `beta2`.
    """

    name: ClassVar[str]
    slots: ClassVar[tuple[str, ...]] = ()
    optional_slots: ClassVar[tuple[str, ...]] = ()
    divisors: ClassVar[Mapping[str, int]] = {}
    default_lr: ClassVar[float] = 1e-3
    moves_listed_rows_only: ClassVar[bool] = False
    takes_train_its: ClassVar[bool] = False

    @abstractmethod
    def update(self, gradient: Value, slots: Slots, rate: Value) -> tuple[Value, Slots]:
        """Compute one step for one weight.

        Args:
            gradient: The dense gradient, after any clipping.
            slots: The slots' current values, in the order of `self.slots`.
            rate: The learning rate after the schedule and `corrected`, as a scalar of the weight's dtype.

        Returns:
            The step to subtract from the weight, and the slots' new values.
        """

    def start(self, slot: str) -> float:
        """Return the initial value of every element of the slot with this name. By default it is 0."""
        return 0

    def corrected(self, rate: Value, t: Value) -> Value:
        """Adjust the learning rate for the number of the step, as Adam's bias correction does.

        Args:
            rate: The scheduled learning rate, as a float64 tensor.
            t: The number of the step, counted from 1, as a float64 tensor.

        Returns:
            The rate to pass to `update`. By default it is unchanged.
        """
        return rate


def dfl_epsilon(chosen: float | None, like: Value) -> float:
    """Return `chosen`, or else DeepFaceLab's default: the decimal resolution of the dtype of `like`."""
    return chosen or {"float16": 1e-3, "float64": 1e-15}.get(ops.dtype_of(like), 1e-6)


def small_epsilon(chosen: float | None, like: Value) -> float:
    """Return `chosen`, or else 1e-8. If `like` is float16, which rounds that to 0, the default is 1e-7."""
    return chosen or (1e-7 if ops.dtype_of(like) == "float16" else 1e-8)
