"""A model's layers, rebuilt to learn their output shapes."""

from dataclasses import dataclass

from ckpttool.backend import Value
from ckpttool.checkpoint import Checkpoint
from ckpttool.errors import InputError
from ckpttool.families.registry import build, require_family
from ckpttool.nn import Module, tracing
from ckpttool.tensor import Shape


@dataclass(frozen=True)
class LayerSummary:
    part: str
    name: str
    type: str
    output_shape: Shape | None
    """Of one sample. None if the model never calls the layer."""
    parameters: int


def layer_graph(checkpoint: Checkpoint) -> list[LayerSummary]:
    """Every layer, in weight order. Loads TensorFlow, but no weights."""
    if checkpoint.family is None or checkpoint.iteration is None:
        raise InputError("without a model's options, its layers cannot be rebuilt. Give the whole model.")
    family = require_family(checkpoint.family)
    model = build(family, family.upgrade(checkpoint).options)

    def everything(*arrays: Value) -> None:
        inputs = dict(zip(model.inputs, arrays, strict=True))
        model.predict(inputs)
        for phase in model.phases:
            phase.objective(inputs)

    shapes = tracing.trace(everything, [("float32", (1, *shape)) for shape in model.inputs.values()]).by_module
    return [
        LayerSummary(
            part, name, type(layer).__name__, shapes[layer][0][1:] if layer in shapes else None, layer.as_part().size
        )
        for part, network in model.parts.items()
        if isinstance(network, Module)
        for name, layer in network.layers.items()
    ]
