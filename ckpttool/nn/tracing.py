"""Following a computation for its shapes alone. No weight is read, and no variable is made."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from ckpttool.backend import Value, tf
from ckpttool.tensor import Shape


@dataclass
class Trace:
    outputs: list[Shape] = field(default_factory=list)
    by_module: dict[object, list[Shape]] = field(default_factory=dict)
    """The output shapes of each module's first call."""


_current: ContextVar[Trace | None] = ContextVar("trace", default=None)


def trace(function: Callable[..., Any], inputs: Sequence[tuple[Any, Shape]]) -> Trace:
    """Call `function` on stand-ins of the given dtypes and shapes."""
    result = Trace()

    def run(*arguments: Value) -> None:
        result.outputs = _shapes(function(*arguments))

    token = _current.set(result)
    try:
        tf.function(run, autograph=False).get_concrete_function(*(tf.TensorSpec(s, dtype) for dtype, s in inputs))
    finally:
        _current.reset(token)
    return result


def is_active() -> bool:
    return _current.get() is not None


def record(module: object, outputs: Any) -> None:
    if current := _current.get():
        current.by_module.setdefault(module, _shapes(outputs))


def _shapes(outputs: Any) -> list[Shape]:
    return [tuple(output.shape) for output in tf.nest.flatten(outputs) if output is not None]
