"""What the `state_dict` of a PyTorch optimizer shows: its update rule, its settings, and the weight of each slot."""

from collections import Counter, defaultdict
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from ckpttool.checkpoint import Checkpoint, Part, TensorRole
from ckpttool.errors import DamageError
from ckpttool.nesting import Reference, bare, plain, substitute
from ckpttool.tensor import Shape

# The file does not name the class. Each rule is told by the settings that it has, and the first that fits is taken.
_SETTINGS_OF_RULES = {
    "adam": {"betas", "amsgrad"},
    "nadam": {"betas", "momentum_decay"},
    "radam": {"betas", "decoupled_weight_decay"},
    "adamw": {"betas", "correct_bias"},  # that of Transformers
    "muon": {"ns_steps"},
    "sgd": {"momentum", "dampening"},
    "rmsprop": {"alpha", "centered"},
    "adagrad": {"lr_decay"},
    "adadelta": {"rho", "eps"},
    "adafactor": {"beta2_decay"},
    "asgd": {"lambd", "t0"},
    "rprop": {"etas"},
    "lbfgs": {"history_size"},
}
_SHAPED_LIKE_WEIGHT = {"exp_avg", "momentum_buffer", "square_avg", "sum", "ax", "prev"}
_BUFFERS = ("running_mean", "running_var", "num_batches_tracked")
_COUNTERS = ("step", "mu_product", "eta", "mu")
_WEIGHT_LISTS = ("params", "param_names")


def is_optimizer(value: Any) -> bool:
    """Return whether a value is an optimizer's `state_dict`."""
    return isinstance(value, dict) and isinstance(bare(value.get("param_groups")), list | dict) and "state" in value


def settings_of(part: Part) -> list[dict[Any, Any]]:
    """Return the settings of each of an optimizer's groups of weights. A part of any other kind has none."""
    groups = [{key: value for key, value in group.items() if key not in _WEIGHT_LISTS} for group in _groups(part)]
    settings: list[dict[Any, Any]] = substitute(groups, partial(_number, part))  # a learning rate may be a tensor
    return settings


def _number(part: Part, reference: Reference) -> Any:
    """Return the value of a tensor that is a single number. For any other, or a damaged one, return None."""
    with suppress(DamageError):
        if (tensor := part.tensors.get(reference.key or "")) and tensor.size == 1 and tensor.dtype.kind != "c":
            return tensor.read().item()
    return None


def rules_of(part: Part) -> list[str]:
    """Return the update rules that fit an optimizer. Before PyTorch 2.6, Adam and AdamW stored the same settings."""
    if not (groups := _groups(part)):
        return []
    rule = next((rule for rule, names in _SETTINGS_OF_RULES.items() if names <= groups[0].keys()), None)
    if rule == "adam" and isinstance(is_decoupled := groups[0].get("decoupled_weight_decay"), bool):
        return ["adamw" if is_decoupled else "adam"]
    if rule == "adam" and any(group.get("weight_decay") for group in groups):
        return ["adam", "adamw"]
    if rule is None and any("exp_inf" in slots for slots in _slots(part).values()):
        return ["adamax"]
    return [rule] if rule else []


def step_of(part: Part) -> int | None:
    """Return the count of steps of the first weight that has one."""
    for step in (slots.get("step") for slots in _slots(part).values()):
        count = _number(part, step) if isinstance(step, Reference) else step
        if isinstance(count, int | float) and abs(count) < 2**63:
            return int(count)
    return None


def with_roles(checkpoint: Checkpoint) -> Checkpoint:
    """Return the checkpoint with a role for each tensor of its optimizers."""
    optimizers = [part for part in checkpoint.parts.values() if part.role == "optimizer"]
    if not optimizers:
        return checkpoint
    weights = _Weights(checkpoint)
    return replace(checkpoint, parts=checkpoint.parts | {part.name: _with_roles(part, weights) for part in optimizers})


class _Weights:
    """The keys of a checkpoint's networks. `by_shape` lacks known buffers, and further names of a tied tensor."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.keys: set[str] = set()
        self.by_shape: dict[Shape, set[str]] = defaultdict(set)
        repeats = {place for places in checkpoint.ties for place in places[1:]}
        for part in checkpoint.parts.values():
            for key, tensor in part.tensors.items() if part.role == "weights" else ():
                self.keys.add(key)
                if not key.endswith(_BUFFERS) and (part.name, key) not in repeats:
                    self.by_shape[tensor.shape].add(key)


def _with_roles(part: Part, weights: _Weights) -> Part:
    rules, owners = rules_of(part), _owners(part, weights)
    rule = rules[0] if len(rules) == 1 else None
    roles = dict.fromkeys(part.tensors, TensorRole("slot", rule=rule))
    for index, slots in _slots(part).items():
        for name, slot in slots.items():
            if isinstance(slot, Reference) and slot.key:
                roles[slot.key] = TensorRole("counter" if name in _COUNTERS else "slot", owners[index], str(name), rule)
    return replace(part, roles=roles)


def _owners(part: Part, weights: _Weights) -> dict[Any, str | None]:
    """Return the key of the weight for each entry of an optimizer's state, where the file proves it.

    A position proves nothing, because the optimizer may have been given any of the weights in any order. A name does,
    and so does a shape that only one weight has, provided that the file has a weight for every entry.
    """
    names = {
        index: name
        for group in _groups(part)
        if all(isinstance(group.get(each), list) for each in _WEIGHT_LISTS)
        for index, name in zip(group["params"], group["param_names"], strict=False)
        if isinstance(index, int) and isinstance(name, str)
    }
    shapes = {index: _weight_shape(part, slots) for index, slots in _slots(part).items()}
    counts = Counter(shape for shape in shapes.values() if shape is not None)
    has_all = all(len(weights.by_shape.get(shape, ())) >= count for shape, count in counts.items())

    def owner(index: Any, shape: Shape | None) -> str | None:
        if (name := names.get(index, index)) in weights.keys:
            return str(name)
        candidates: Collection[str] = weights.by_shape.get(shape, ()) if has_all and shape is not None else ()
        return next(iter(candidates)) if len(candidates) == 1 else None

    return {index: owner(index, shape) for index, shape in shapes.items()}


def _weight_shape(part: Part, slots: dict[Any, Any]) -> Shape | None:
    keys = (slot.key for name, slot in slots.items() if name in _SHAPED_LIKE_WEIGHT and isinstance(slot, Reference))
    return next((part.tensors[key].shape for key in keys if key), None)


def _groups(part: Part) -> list[dict[Any, Any]]:
    """Return the groups of weights. A distributed checkpoint may have one for each weight, in a dict."""
    groups = plain(bare(part.nesting)["param_groups"]) if is_optimizer(bare(part.nesting)) else []
    return [each for each in (groups.values() if isinstance(groups, dict) else groups) if isinstance(each, dict)]


def _slots(part: Part) -> dict[Any, dict[Any, Any]]:
    """Return the slots by name, for each weight's position, address or name."""
    state = plain(bare(part.nesting)["state"]) if is_optimizer(bare(part.nesting)) else None
    return {index: each for index, each in state.items() if isinstance(each, dict)} if isinstance(state, dict) else {}
