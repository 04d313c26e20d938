"""The interface that every engine implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from types import ModuleType
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias

import numpy as np

from ckpttool.engines.devices import Device, DeviceRequest
from ckpttool.errors import InputError
from ckpttool.tensor import Array, Shape

if TYPE_CHECKING:
    from ckpttool.engines.placement import Placement

Value: TypeAlias = Any
"""A tensor of the current engine. It never changes once it is computed."""

Variable: TypeAlias = Any
"""An engine's mutable storage for one weight. Only its engine looks inside."""


def as_array(given: Any, dtype: Any) -> Array:
    """Return a new array for `ops.constant`. Without a `dtype`, Python's numbers get 32 bits, as in TensorFlow."""
    values = np.array(given, dtype)
    if dtype is None and not hasattr(given, "dtype"):
        if values.dtype.kind == "f":
            return values.astype(np.float32)
        if values.dtype.kind == "i" and np.array_equal(values, values.astype(np.int32)):
            return values.astype(np.int32)
    return values


class TensorFlowOnlyError(InputError):
    """A model used TensorFlow directly while another engine was computing."""

    def __init__(self, name: str) -> None:
        super().__init__(
            f"This model uses {name}, which only TensorFlow can run: give --engine tensorflow, "
            "or write the model with ckpttool.nn.ops."
        )
        self.name = name


class Engine(ABC):
    """A library that computes. It supplies what cannot be written once: variables, gradients, compilation and devices.

    Attributes:
        name: Its name for `--engine`.
        title: Its name for people.
        operations: A module with a function for each primitive operation of `nn.ops`, under the same name.
        has_narrow_activations: Whether `with_narrow_activations` in `nn.modes` takes effect. On TensorFlow it does
            not, so that a run there gives the same bits as in release 0.1.0.
        joins_batches: Whether `ops.apply_jointly` joins its batches. If not, a result depends on its own batch alone.
    """

    name: ClassVar[str]
    title: ClassVar[str]
    operations: ModuleType
    has_narrow_activations: ClassVar[bool] = False
    joins_batches: ClassVar[bool] = True

    # Variables

    @abstractmethod
    def new_variable(self, initial: Array, *, trainable: bool) -> Variable:
        """Create a variable on the current device. It may take over the array's memory."""

    @abstractmethod
    def read(self, variable: Variable) -> Value:
        """Return a variable's value, on the current device. Later changes to the variable do not affect it."""

    @abstractmethod
    def assign(self, variable: Variable, value: Value | Array) -> None:
        """Set a variable to a value of its shape and dtype."""

    @abstractmethod
    def to_array(self, source: Variable | Value) -> Array:
        """Return a variable's or a value's elements as a NumPy array, which may share their memory."""

    @abstractmethod
    def update(
        self,
        variables: Mapping[str, Variable],
        function: Callable[..., Mapping[str, Value]],
        arguments: Sequence[Value | None],
        *,
        is_elementwise: bool,
        is_compiled: bool,
    ) -> None:
        """Set variables to the result of a pure function of their values, using as little memory as possible.

        Args:
            variables: The variables, by name.
            function: Takes their values by name, followed by `arguments`, and returns new values for some of them.
            arguments: Tensors or None.
            is_elementwise: Whether each element of each result depends only on the elements at the same position,
                so that the engine may work piece by piece. All tensors then are scalars or have the same shape.
            is_compiled: Whether to fuse the function into one pass. See `Placement.compiles_updates`.
        """

    # Gradients

    @abstractmethod
    def differentiate(
        self, function: Callable[[], tuple[Value, Any]], variables: Sequence[Variable]
    ) -> tuple[list[Value | None], Any]:
        """Call a function that returns a loss and anything else, and return the loss's gradients and that other result.

        The gradients are those of the loss's sum, one for each variable, and None where the loss does not depend on it.
        A variable that is read only through `ops.gather` may get a sparse gradient.
        """

    @abstractmethod
    def sparse_rows(self, gradient: Value) -> tuple[Value, Value] | None:
        """Return the values and the row numbers in a sparse gradient, or None for a dense one. Rows may repeat."""

    @abstractmethod
    def sparse_gradient(self, values: Value, rows: Value, like: Value) -> Value:
        """Make a sparse gradient for the same weight as the sparse gradient `like`."""

    # Running functions

    @abstractmethod
    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return a function that runs on this engine in any thread, as a graph if the engine has those.

        Its arguments are arrays or values, or lists or dicts of them.
        """

    @abstractmethod
    def output_shapes(self, function: Callable[..., Any], inputs: Sequence[tuple[Any, Shape]]) -> list[Shape]:
        """Find the shapes that `function` returns for inputs of these dtypes and shapes, without computing anything.

        A size that is None stands for any size.
        """

    def flatten(self, nest: Any) -> list[Any]:
        """Return the leaves of nested lists, tuples and dicts. A dict's are in the order of its sorted keys."""
        if isinstance(nest, Mapping):
            nest = [nest[key] for key in sorted(nest)]
        return [leaf for each in nest for leaf in self.flatten(each)] if isinstance(nest, list | tuple) else [nest]

    def map_nest(self, function: Callable[[Any], Any], nest: Any) -> Any:
        """Return nested lists, tuples and dicts with `function` applied to each leaf."""
        if isinstance(nest, Mapping):
            return {key: self.map_nest(function, each) for key, each in nest.items()}
        if not isinstance(nest, list | tuple):
            return function(nest)
        items = (self.map_nest(function, each) for each in nest)
        return getattr(nest, "_make", type(nest))(items)  # `_make` builds a named tuple

    # Devices

    @property
    @abstractmethod
    def version(self) -> str:
        """The library's version."""

    @abstractmethod
    def gpus(self) -> list[Device]:
        """Return the GPUs that the library can use."""

    @abstractmethod
    def why_no_gpu(self) -> str:
        """Return the likely reason why it sees no GPU, and what to do about it."""

    @abstractmethod
    def placement(self, request: DeviceRequest) -> "Placement":
        """Return the placement for these devices. They are claimed only on its first use."""

    @abstractmethod
    def on_host(self) -> AbstractContextManager[Any]:
        """Make the CPU the current device inside a block."""

    @abstractmethod
    def to_host(self, value: Value) -> Value:
        """Return a value in main memory. One that is already there is not copied."""

    @abstractmethod
    def without_tf32(self) -> AbstractContextManager[None]:
        """Make a GPU multiply in full float32 inside a block, so that its results can be compared with a CPU's.

        Otherwise NVIDIA's GPUs since the RTX 30 series round the factors in convolutions to TF32's 10-bit mantissa.
        """

    @property
    def has_exact_matmul(self) -> bool:
        """Whether `ops.matmul` multiplies in full float32 on the current device, and never in TF32."""
        return True
