"""`Weight`: one array of a model's or an optimizer's state."""

import math
from functools import partial
from typing import Any

import numpy as np

from ckpttool import seeding
from ckpttool.engines import Engine, TensorFlowOnlyError, Value, Variable, current_engine
from ckpttool.errors import InputError
from ckpttool.nn import initializers, modes, ops
from ckpttool.nn.axes import Axes
from ckpttool.nn.initializers import Initializer
from ckpttool.tensor import Array, Shape, Tensor


class Weight:
    """One array of a model's or an optimizer's state.

    It becomes a variable of an engine only when something computes with it, so it can be listed, saved and loaded
    without one. A weight that is used before it is initialised or loaded gets its initializer's values for a random
    seed.

    Args:
        shape: The array's shape.
        initializer: "zeros", "ones", "normal", "glorot_uniform", "he_normal", "ca" (convolution-aware), or a function
            `(shape, numpy.random.Generator) -> array`.
        dtype: A NumPy dtype, or its name.
        trainable: Whether optimizers may change it.

    Attributes:
        is_updated: Whether a computation has called `update`.
        axes: What its axes mean, if its layer can grow.

    Raises:
        InputError: If the initializer is unknown, or cannot fill this shape.
    """

    def __init__(
        self,
        shape: Shape,
        initializer: "str | Initializer" = "zeros",
        *,
        dtype: Any = "float32",
        trainable: bool = True,
    ) -> None:
        self.shape = tuple(map(int, shape))
        self.dtype = np.dtype(dtype)
        self.initializer = initializers.resolve(initializer, self.shape)
        self.trainable = trainable
        self.is_updated = False
        self.axes: Axes | None = None
        self._variable: Variable = None
        self._engine: Engine | None = None
        seed = seeding.new_seed()
        # The value, until there is a variable to hold it.
        self._pending = Tensor(self.dtype, self.shape, lambda: self.fresh(seed).chunks())

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_live(self) -> bool:
        """Whether an engine holds its value."""
        return self._engine is not None

    @property
    def variable(self) -> Any:
        """The `tf.Variable`, for code that takes gradients with TensorFlow itself. It is created on first use.

        Raises:
            InputError: If the current engine is not TensorFlow.
        """
        if current_engine().name != "tensorflow":
            raise TensorFlowOnlyError("Weight.variable")
        return self.storage()

    def storage(self) -> Variable:
        """Return the current engine's variable. The first call creates it, or takes it over from the other engine."""
        if self._engine is not (engine := current_engine()):
            self._variable = engine.new_variable(self.read(), trainable=self.trainable)
            self._engine = engine
            vars(self).pop("_pending", None)  # which may hold a whole copy of the value
        return self._variable

    def discard(self) -> None:
        """Free the engine's variable, and with it the value. The weight cannot be used afterwards."""
        self._variable = self._engine = None

    def value(self) -> Value:
        """Return the current value as a tensor of the current engine. Use this in `forward`."""
        if self in (substitutes := modes.substitutes()):
            return substitutes[self]
        return ops.zeros(self.shape, self.dtype) if modes.is_tracing() else current_engine().read(self.storage())

    def update(self, value: Value) -> None:
        """Replace the value from within `forward`, as batch normalisation does with its running statistics.

        Args:
            value: A tensor of the weight's shape. It is cast to the weight's dtype.
        """
        if self in (substitutes := modes.substitutes()):
            substitutes[self] = ops.cast(value, self.dtype)
        elif not modes.is_tracing():
            self.is_updated = True
            current_engine().assign(self.storage(), ops.cast(value, self.dtype))

    def read(self) -> Array:
        """Return the current value as a NumPy array. This imports no engine."""
        return self.tensor().read()

    def tensor(self) -> Tensor:
        """Return the value as a lazy `Tensor`. If the weight is live, this follows its later changes."""
        if self._engine is None:
            return self._pending
        return Tensor.deferred(self.dtype, self.shape, partial(self._engine.to_array, self._variable))

    def fresh(self, seed: int) -> Tensor:
        """Return the initializer's values for this seed, as a `Tensor` that draws them when it is read."""
        initializer = self.initializer

        def draw() -> Array:
            values = initializer(self.shape, seeding.generator(seed))
            if not self.fits(np.shape(values)):
                raise InputError(f"An initializer was asked for the shape {self.shape}, but gave {np.shape(values)}.")
            return values

        return Tensor.deferred(self.dtype, self.shape, draw)

    def fits(self, shape: Shape) -> bool:
        """Return whether a value of this shape can be assigned.

        Axes of size 1 are ignored, because early versions of DeepFaceLab stored biases with four axes.
        """
        return [side for side in shape if side != 1] == [side for side in self.shape if side != 1]

    def assign(self, tensor: Tensor) -> None:
        """Set the value from outside a computation. The tensor's shape must pass `fits`."""
        assert self.fits(tensor.shape)
        tensor = tensor.reshape(self.shape).astype(self.dtype)
        if self._engine is None:
            self._pending = tensor
        else:
            self._engine.assign(self._variable, tensor.read())
