"""A model's layers, rebuilt to learn their output shapes."""

from dataclasses import dataclass, replace
from pathlib import Path

from ckpttool.backend import Value
from ckpttool.checkpoint import Checkpoint
from ckpttool.families.family import Family
from ckpttool.families.inference import infer_options
from ckpttool.families.registry import AnyFamily, build, family_for
from ckpttool.families.user import blaming
from ckpttool.health.fit import misfit
from ckpttool.nn import Module, Randomness, tracing
from ckpttool.tensor import Shape


@dataclass(frozen=True)
class LayerSummary:
    part: str
    name: str
    type: str
    output_shape: Shape | None
    """Of one sample. None if the model never calls the layer."""
    parameters: int


def layer_graph(checkpoint: Checkpoint, family: AnyFamily | None = None) -> list[LayerSummary]:
    """Every layer, in weight order. Loads TensorFlow, but no weights."""
    model = _rebuilt(checkpoint, family)

    def everything(*arrays: Value) -> None:
        inputs = dict(zip(model.inputs, arrays, strict=True))
        model.predict(inputs)
        for phase in model.phases:
            phase.objective(inputs, Randomness(0, 0))

    with blaming(type(model)):
        shapes = tracing.trace(everything, [("float32", (1, *shape)) for shape in model.inputs.values()]).by_module
    return [
        LayerSummary(
            part, name, type(layer).__name__, shapes[layer][0][1:] if layer in shapes else None, layer.as_part().size
        )
        for part, network in model.parts.items()
        if isinstance(network, Module)
        for name, layer in (network.layers or {part: network}).items()
    ]


def _rebuilt(checkpoint: Checkpoint, family: AnyFamily | None) -> Family:
    if checkpoint.iteration is None and not family:  # what the shapes cannot tell changes no shape
        inference = infer_options(checkpoint.family, checkpoint.parts)
        checkpoint = replace(checkpoint, family=inference.family, options=inference.options)
    kind = family_for(checkpoint, family)
    checkpoint = kind.upgrade(checkpoint)
    model = build(kind, checkpoint.options)
    for name, network in model.networks.items():
        if (part := checkpoint.parts.get(name)) and (damage := misfit(network, name, part, part.path or Path(name))):
            raise damage
    return model
