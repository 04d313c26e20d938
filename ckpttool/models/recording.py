"""Recording a stored model as an ONNX graph, by running its own code on the recording engine."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NoReturn

import numpy as np

from ckpttool import __version__
from ckpttool.arithmetic.cast import Cast
from ckpttool.checkpoint import Checkpoint
from ckpttool.engines import TensorFlowOnlyError, Value, use_engine
from ckpttool.engines.recording.engine import ENGINE
from ckpttool.engines.recording.graph import UnrecordableError, graph_input, stored
from ckpttool.errors import InputError, errors_about
from ckpttool.families.family import Family
from ckpttool.families.registry import AnyFamily, build, family_for, user_family_errors
from ckpttool.formats.onnx.writer import OnnxFile, onnx_file
from ckpttool.models.fit import first_mismatch
from ckpttool.models.portability import tensorflow_use_explained
from ckpttool.nn import Weight, modes, ops
from ckpttool.store import Location
from ckpttool.tensor import Tensor


def record_model(checkpoint: Checkpoint, location: Location, family: AnyFamily | None, dtype: str) -> OnnxFile:
    """Build a checkpoint's model, and record what its `onnx_interface` computes. This reads no tensor data.

    Args:
        checkpoint: The stored model.
        location: Where it is stored.
        family: The model's family, if it is not built in.
        dtype: "float32", or "float16" to store the weights so, and to convolve and multiply in it.

    Returns:
        The file's content. Reading it raises an `InputError` if a weight that it needs is missing or overflows `dtype`.

    Raises:
        InputError: If the model cannot be built, has no outputs, or does what a graph cannot express.
    """
    # A module may ask for shapes while it is built, which would import another engine.
    with errors_about(location.path), use_engine(ENGINE):
        try:
            with tensorflow_use_explained():
                kind = family_for(checkpoint, family)
            with user_family_errors(kind), tensorflow_use_explained(kind):
                checkpoint = kind.upgrade(checkpoint)
                return _record(build(kind, checkpoint.options), checkpoint, location, dtype)
        except TensorFlowOnlyError as error:
            raise UnrecordableError(
                f"uses {error.name}, which only TensorFlow can run", "Write what `predict` calls with ckpttool.nn.ops."
            ) from error


def _record(model: Family, checkpoint: Checkpoint, location: Location, dtype: str) -> OnnxFile:
    interface = model.onnx_interface()
    inputs = {name: graph_input(name, shape) for name, shape in interface.inputs.items()}
    with modes.substitute_weights(dict(_weights(model, checkpoint, location, dtype))), modes.mixed_precision(dtype):
        outputs = interface.compute(inputs)
    if not outputs:
        raise InputError(f"{model.name} has no outputs to export.", remedy="Give its class a `predict` method.")
    facts: dict[str, Any] = {
        "family": checkpoint.family,
        "architecture": interface.architecture,
        "face_type": (recipe := model.face_recipe()) and recipe.face_type,
        "iteration": checkpoint.iteration,
        "ckpt_version": __version__,
    }
    metadata = {key: str(value) for key, value in facts.items() if value is not None}
    return onnx_file(inputs, outputs, model.name, interface.opset, metadata)


def _weights(model: Family, checkpoint: Checkpoint, location: Location, dtype: str) -> Iterator[tuple[Weight, Value]]:
    """Give each weight its stored values, unread, and yield it with a constant that has them in `dtype`.

    A part that does not fit is an error only once it is read, because an export needs no optimizer or discriminator.
    """
    for name, holder in model.parts.items():
        part, path = checkpoint.parts.get(name), location.part_path(name)
        damage = first_mismatch(holder, name, part, path)
        for key, weight in holder.weights_by_key.items():
            unreadable = Tensor(weight.dtype, weight.shape, partial(_raise, damage))
            tensor = part.tensors[key].reshape(weight.shape) if part and not damage else unreadable
            weight.assign(tensor)
            cast = Cast(np.dtype(dtype) if weight.dtype == np.float32 else weight.dtype, wider="float32")
            tensor = cast.tensor(tensor, f"{name}/{key}", path).astype(cast.dtype)
            yield weight, ops.cast(stored(tensor, f"{name}/{key}"), weight.dtype)


def _raise(error: Any) -> NoReturn:
    raise error
