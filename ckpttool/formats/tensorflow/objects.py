"""Telling weights from optimizer state in an object-based checkpoint, by its stored graph of objects.

The keys alone are not enough: Keras 3 stores a model's weights under its optimizer, and only numbers the slots.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from ckpttool import limits
from ckpttool.checkpoint import TensorRole
from ckpttool.formats.bounds import Quota
from ckpttool.formats.protobuf import Message
from ckpttool.formats.roles import STEP, rule_of_slot
from ckpttool.tensor import Tensor

GRAPH_KEY = b"_CHECKPOINTABLE_OBJECT_GRAPH"

_STEP_COUNTERS = ("_iterations", "iter", "global_step")
_SEED_STATE = "seed_generator_state"  # of a Keras layer that draws random numbers, such as Dropout
_AVERAGES = "_model_variables_moving_average"


@dataclass(frozen=True)
class _Node:
    """One object of the graph. Nodes refer to each other by their position in the graph's list.

    Attributes:
        children: The object's attributes, by name.
        key: The tensor's key if the object is a variable, or else "".
        label: The variable's own name.
        slots: For each slot of an optimizer: the weight's node, the slot's name and the slot's node.
    """

    children: dict[str, int]
    key: str
    label: str
    slots: list[tuple[int, str, int]]

    @classmethod
    def read(cls, message: Message[bytes]) -> "_Node":
        value = next(message.messages(2), None)
        children = {child.text(2): child.number(1) for child in message.messages(1)}
        slots = [(slot.number(1), slot.text(2), slot.number(3)) for slot in message.messages(3)]
        return cls(children, value.text(3) if value else "", value.text(2) if value else "", slots)

    @property
    def is_optimizer(self) -> bool:
        signs = ({"_iterations", "_variables"}, {"iter", "learning_rate"}, {"beta1_power"})
        return bool(self.slots) or any(sign <= self.children.keys() for sign in signs)


def roles_from_graph(graph: bytes, tensors: Mapping[str, Tensor]) -> dict[str, TensorRole]:
    """Return each tensor's role, given the serialized TrackableObjectGraph."""
    fields = Quota(limits.PROTOBUF_FIELDS, "fields in its graph of objects")
    nodes = list(map(_Node.read, Message(graph, fields).messages(1)))
    roles = {
        node.key: TensorRole("weight", label=None if node.label in ("", "Variable") else node.label) for node in nodes
    }
    for name, number in nodes[0].children.items():
        tensor = tensors.get(nodes[number].key)
        if tensor and tensor.shape == () and tensor.dtype.kind in "iu":  # save_counter, and a user's step or epoch
            roles[nodes[number].key] = _counter(name)
    for node in nodes:
        if node.label.endswith(_SEED_STATE):
            roles[node.key] = _counter(_SEED_STATE)
        if node.is_optimizer:
            fields.spend(
                sum(len(nodes[number].children) for number in node.children.values())
            )  # children can be shared
            roles.update(_optimizer_state(node, nodes, tensors))
    return {key: roles.get(key, TensorRole("weight")) for key in tensors}


def _optimizer_state(
    optimizer: _Node, nodes: list[_Node], tensors: Mapping[str, Tensor]
) -> Iterator[tuple[str, TensorRole]]:
    """Yield the key and role of each of an optimizer's variables. If a key repeats, the later role is more exact."""
    children = {name: nodes[number] for name, number in optimizer.children.items()}
    lists = {
        name: {index: nodes[number].key for index, number in child.children.items() if index.isdigit()}
        for name, child in children.items()
    }
    weights = lists.pop("_trainable_variables", {})
    rule = _keras_rule(children)
    for name, keys in sorted(lists.items(), key=lambda entry: entry[0] != "_variables"):
        for index, key in keys.items():
            # Each list of slots runs parallel to the list of weights.
            weight = None if name == "_variables" else weights.get(index)
            owner = weight if weight in tensors and key in tensors and weight != key else None
            if name == _AVERAGES:
                yield key, TensorRole("ema", owner)
            elif name == "_variables" or owner:
                yield key, TensorRole("slot", owner, name.lstrip("_") if owner else None, rule)
    for number, name, slot in optimizer.slots:
        yield nodes[slot].key, TensorRole("slot", nodes[number].key, name, rule or rule_of_slot(nodes[slot].label))
    for name, child in children.items():
        yield child.key, _counter(name)


def _counter(name: str) -> TensorRole:
    return TensorRole("counter", slot=STEP if name in _STEP_COUNTERS else name)


def _keras_rule(children: Mapping[str, _Node]) -> str | None:
    """Return the optimizer's name, which Keras puts into the name of its step counter, as in `adam_1/iteration`."""
    label = next((children[name].label for name in _STEP_COUNTERS if name in children), "")
    scope = label.rpartition("/")[0].rpartition("/")[2]
    return re.sub(r"_\d+$", "", scope).lower() or None
