"""The recording engine. It runs a model forwards only, and has neither gradients nor devices."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from ckpttool.engines.current import use_engine
from ckpttool.engines.engine import Engine, Value, Variable
from ckpttool.engines.recording import operations
from ckpttool.engines.recording.graph import BatchSize, UnrecordableError, constant, graph_input
from ckpttool.tensor import Array, Shape


class RecordingEngine(Engine):
    """An engine whose values are the nodes of an ONNX graph, and whose variables are constants."""

    name = "recording"
    title = "ONNX"
    operations = operations
    has_narrow_activations = True
    joins_batches = False  # so that a swap, which needs only dst, leaves out all that is computed for src

    def new_variable(self, initial: Array, *, trainable: bool) -> Variable:
        return initial

    def read(self, variable: Variable) -> Value:
        return constant(variable)

    def to_array(self, source: Variable | Value) -> Array:
        return operations.to_numpy(source)

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return use_engine(self)(function)

    def output_shapes(self, function: Callable[..., Any], inputs: Sequence[tuple[Any, Shape]]) -> list[Shape]:
        nodes = [graph_input(str(number), shape, dtype) for number, (dtype, shape) in enumerate(inputs)]
        shapes: list[Any] = [each.shape for each in self.flatten(self.compile(function)(*nodes)) if each is not None]
        return [tuple(None if isinstance(side, BatchSize) else side for side in shape) for shape in shapes]  # type: ignore[misc]

    def _refuse(self, *_arguments: Any, **_options: Any) -> NoReturn:
        raise UnrecordableError("takes gradients or changes weights", "Let `predict` only run the networks.")

    assign = update = differentiate = sparse_rows = sparse_gradient = _refuse
    gpus = why_no_gpu = placement = on_host = to_host = without_tf32 = _refuse
    version = property(_refuse)


ENGINE = RecordingEngine()
