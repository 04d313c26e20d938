"""Variables, gradients and shapes in PyTorch."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
import torch

from ckpttool.engines import allocator
from ckpttool.engines.current import use_engine
from ckpttool.engines.devices import Device, DeviceRequest
from ckpttool.engines.engine import Engine, Value
from ckpttool.engines.placement import Placement
from ckpttool.engines.torch import devices, operations, updates
from ckpttool.engines.torch.placement import TorchPlacement
from ckpttool.engines.torch.variables import (
    HOST,
    Variable,
    assign,
    borrow,
    current_scope,
    from_array,
    new_variable,
    read,
    scope_with,
    to_array,
)
from ckpttool.tensor import Array, Shape

# `output_shapes` tries these for a size that is None. They are multiples of any likely stride.
_TRIAL_SIZES = (256, 512)


class TorchEngine(Engine):
    name = "torch"
    title = "PyTorch"
    operations = operations
    has_narrow_activations = True

    def new_variable(self, initial: Array, *, trainable: bool) -> Variable:
        return new_variable(initial)

    def read(self, variable: Variable) -> Value:
        return read(variable)

    def assign(self, variable: Variable, value: Value | Array) -> None:
        assign(variable, value if isinstance(value, torch.Tensor) else from_array(value))

    def to_array(self, source: Variable | Value) -> Array:
        return to_array(source.tensor if isinstance(source, Variable) else source)

    def update(
        self,
        variables: Mapping[str, Variable],
        function: Callable[..., Mapping[str, Value]],
        arguments: Sequence[Value | None],
        *,
        is_elementwise: bool,
        is_compiled: bool,
    ) -> None:
        updates.update(variables, function, arguments, is_elementwise=is_elementwise, is_compiled=is_compiled)

    def differentiate(
        self, function: Callable[[], tuple[Value, Any]], variables: Sequence[Variable]
    ) -> tuple[list[Value | None], Any]:
        if current_scope().device == HOST:
            allocator.tune_for_training()
        leaves = [borrow(variable).detach().requires_grad_() for variable in variables]
        with torch.enable_grad(), scope_with(watched=dict(zip(variables, leaves, strict=True))):
            loss, other = function()
            if not (leaves and loss.requires_grad):
                return [None] * len(leaves), other
            return list(torch.autograd.grad(loss.sum(), leaves, allow_unused=True)), other

    def sparse_rows(self, gradient: Value) -> tuple[Value, Value] | None:
        return operations.listed_rows(gradient) if getattr(gradient, "is_sparse", False) else None

    def sparse_gradient(self, values: Value, rows: Value, like: Value) -> Value:
        return operations.sparse_tensor(values, rows, like.shape)

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def convert(leaf: Any) -> Any:
            return operations.as_tensor(leaf) if isinstance(leaf, np.ndarray) else leaf

        def run(*arguments: Any) -> Any:
            with use_engine(self):
                return function(*self.map_nest(convert, arguments))

        return run

    def output_shapes(self, function: Callable[..., Any], inputs: Sequence[tuple[Any, Shape]]) -> list[Shape]:
        def shapes_for(unknown: int) -> list[Shape]:
            # Tensors on the "meta" device have a shape and no values.
            with use_engine(self), scope_with(device=torch.device("meta")):
                sized = [(dtype, tuple(unknown if side is None else side for side in shape)) for dtype, shape in inputs]
                outputs = function(*(operations.zeros(shape, dtype) for dtype, shape in sized))
            return [tuple(each.shape) for each in self.flatten(outputs) if each is not None]

        if not any(None in shape for _, shape in inputs):
            return shapes_for(0)
        trials: Any = zip(*map(shapes_for, _TRIAL_SIZES), strict=True)
        return [tuple(a if a == b else None for a, b in zip(*pair, strict=True)) for pair in trials]  # type: ignore[misc]

    @property
    def version(self) -> str:
        return str(torch.__version__)

    def gpus(self) -> list[Device]:
        return devices.list_gpus()

    def why_no_gpu(self) -> str:
        return devices.why_no_gpu()

    def placement(self, request: DeviceRequest) -> Placement:
        return TorchPlacement(self, request)

    def on_host(self) -> AbstractContextManager[Any]:
        return scope_with(device=HOST)

    def to_host(self, value: Value) -> Value:
        return value.cpu()

    @contextmanager
    def without_tf32(self) -> Iterator[None]:
        was_allowed, torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.allow_tf32, False
        try:
            yield
        finally:
            torch.backends.cudnn.allow_tf32 = was_allowed


ENGINE = TorchEngine()
