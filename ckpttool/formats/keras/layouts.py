"""The two ways in which Keras arranges variables in an HDF5 file, and the keys and roles that ckpt gives them.

A weight's key is the names of the layers around it and then its own, such as `encoder/conv1/kernel`, in either layout.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate, count, takewhile
from typing import Any

from ckpttool.checkpoint import Omitted, TensorRole
from ckpttool.formats.bounds import NameCheck, require_name
from ckpttool.formats.keras.config import Layer, entry, layers_by_path
from ckpttool.formats.keras.hdf5 import Hdf5
from ckpttool.formats.roles import STEP
from ckpttool.tensor import Tensor

_WEIGHT = TensorRole("weight")
_NUMBER = re.compile(r"_\d+$")  # Keras appends one to a name that is already taken
_RULES = {"adadelta", "adafactor", "adagrad", "adam", "adamax", "adamw", "ftrl", "lamb", "lion", "muon", "nadam"}
_RULES |= {"rmsprop", "sgd"}


@dataclass(frozen=True)
class Variable:
    """One stored variable.

    Attributes:
        path: Its place in the file, which is unique. The `owner` of a role is such a path.
        key: The name to show, which another variable may have too.
    """

    path: str
    key: str
    values: Tensor | Omitted
    role: TensorRole


def _rule(name: str) -> str | None:
    """Return the update rule that an optimizer's name or class stands for, as "adam_1" and "Custom>Adam" do."""
    rule = _NUMBER.sub("", name.rpartition(">")[2]).lower().replace("_", "")
    return rule if rule in _RULES else None


def _is_scalar(values: Tensor | Omitted | None, kinds: str) -> bool:
    return isinstance(values, Tensor) and values.shape == () and values.dtype.kind in kinds


# By position: .keras and .weights.h5. A layer's variables are LAYER/vars/0, LAYER/vars/1 and so on.

# The variables of Keras's own layers, in the order in which they are stored.
_VARIABLES = {
    r"(einsum_|query_|key_|value_|output_)?dense|(depthwise_)?conv\dd(_transpose)?": ("kernel", "bias"),
    r"separable_conv\dd": ("depthwise_kernel", "pointwise_kernel", "bias"),
    r"(lstm_|gru_|simple_rnn_|conv_lstm_)?cell": ("kernel", "recurrent_kernel", "bias"),
    r"embedding": ("embeddings",),
    r"batch_normalization": ("gamma", "beta", "moving_mean", "moving_variance"),
    r"(layer|group)_normalization": ("gamma", "beta"),
    r"normalization": ("mean", "variance", "count"),
    r"p_re_lu": ("alpha",),
}
_SWITCHES = {"bias": "use_bias", "gamma": "scale", "beta": "center"}  # the settings that can leave a variable out
_OLD_LAYERS = "_layer_checkpoint_dependencies"  # Keras 2.13's name for "layers"


def variables_by_position(file: Hdf5, config: Any) -> Iterator[Variable]:
    """Yield the variables of a file that Keras 3 or a late Keras 2 wrote. `config` is the model's, or None."""
    checked = NameCheck()
    layers = {checked(path): layer for path, layer in layers_by_path(config)}
    names = {path: name for path, layer in layers.items() if isinstance(name := layer.settings.get("name"), str)}
    stored: defaultdict[str, dict[str, str]] = defaultdict(dict)
    for path, attributes in file.groups.items():
        owner, _, leaf = _portable(path).rpartition("/")
        if leaf == "vars" and owner and attributes.get("name"):
            names[owner] = attributes["name"][0]
    require_name(max(names.values(), key=len, default=""))
    for path in sorted(file.datasets, key=_natural_order):
        group, _, position = _portable(path).rpartition("/")
        if stored[group.removesuffix("vars").removesuffix("/")].setdefault(position, path) != path:
            raise ValueError(f"it holds {_portable(path)} twice")

    ranks = {path: rank for rank, path in enumerate(layers)}
    for owner in sorted(stored, key=lambda owner: [ranks[path] for path in _ancestors(owner) if path in ranks]):
        values = {position: file.datasets[path] for position, path in stored[owner].items()}
        name, attribute = names.get(owner, ""), owner.rpartition("/")[2]
        roles: dict[str, TensorRole] = {}
        if _is_scalar(values.get("0"), "iu") and ("optimizer" in attribute or _rule(name)):
            rule = _rule(name) or _rule(str(entry(config, "compile_config", "optimizer", "class_name")))
            scope, own_names = owner, {"0": "iteration"}
            roles = dict.fromkeys(values, TensorRole("slot", rule=rule))
            roles["0"] = TensorRole("counter", slot=STEP, rule=rule)
            if _is_scalar(values.get("1"), "f"):  # a schedule has no variable
                own_names["1"], roles["1"] = "learning_rate", TensorRole("counter", slot="learning_rate")
        elif owner.startswith("metrics/"):
            scope, own_names, roles = owner, {}, dict.fromkeys(values, TensorRole("counter"))
        else:
            scope, own_names = _scope(owner, names), _weight_names(layers.get(owner), [attribute, name], values)
        for position, path in stored[owner].items():
            key = checked(f"{scope}/{own_names.get(position, position)}".removeprefix("/"))
            yield Variable(path, key, values[position], roles.get(position, _WEIGHT))


def _portable(path: str) -> str:
    """Return a path as today's Keras writes it. Some releases joined names with backslashes on Windows."""
    return path.replace("\\", "/").replace(_OLD_LAYERS, "layers")


def _natural_order(path: str) -> list[tuple[int, str]]:
    """Return a sort key by which "dense_2" comes before "dense_10"."""
    return [(len(run) if run.isdigit() else 0, run) for run in re.split(r"(\d+)", _portable(path))]


def _ancestors(path: str) -> list[str]:
    """Return "a", "a/b" and "a/b/c" for "a/b/c"."""
    return list(accumulate(path.split("/"), "{}/{}".format))


def _scope(owner: str, names: Mapping[str, str]) -> str:
    """Return the names of a layer and of those around it. Where the file has none, its own path serves."""
    if owner in names:
        return "/".join(names[path] for path in _ancestors(owner) if path in names)
    steps = (names.get(path, path.rpartition("/")[2]) for path in _ancestors(owner))
    return "/".join(step for step in steps if step != "layers")


def _weight_names(layer: Layer | None, hints: list[str], values: Mapping[str, Tensor | Omitted]) -> dict[str, str]:
    """Return the names of a layer's variables by position, or none unless they fit one of Keras's own layers.

    Without a config, the class is told from `hints`: a layer's path and its default name both spell it.
    """
    kinds = [layer.kind] if layer else [_NUMBER.sub("", hint).lstrip("_") for hint in hints]
    every = next((names for kind in kinds for known, names in _VARIABLES.items() if re.fullmatch(known, kind)), ())
    enabled = [name for name in every if not layer or layer.settings.get(_SWITCHES.get(name, ""), True)]
    for names in (enabled, [name for name in every if name not in _SWITCHES]):
        by_position = {str(position): name for position, name in enumerate(names)}
        if by_position.keys() == values.keys() and all(_fits(name, values[at]) for at, name in by_position.items()):
            return by_position
    return {}


def _fits(name: str, values: Tensor | Omitted) -> bool:
    """Return whether a variable can have this name. A quantized layer stores integers and scales in these places."""
    if name.endswith(("kernel", "embeddings")):
        return isinstance(values, Tensor) and values.is_float and len(values.shape) > 1
    return True


# By name: .h5 and .hdf5. Attributes list the layers, and the names of each layer's variables.

_TOP_LEVEL, _OPTIMIZER = "top_level_model_weights", "optimizer_weights"
_STEP_COUNTERS = ("iter", "iteration", "iterations")
_AVERAGE = "average"


def has_layer_names(file: Hdf5) -> bool:
    """Return whether the file has the older layout."""
    return any({"layer_names", "layer_names0"} & file.groups.get(root, {}).keys() for root in ("", "model_weights"))


def variables_by_name(file: Hdf5, training_config: Any) -> Iterator[Variable]:
    """Yield the variables of a file in the older layout. `training_config` names the optimizer, or is None."""
    root = "model_weights" if "model_weights" in file.groups else ""
    layers = dict.fromkeys(_listed(file, root, "layer_names"))
    if f"{root}/{_TOP_LEVEL}".removeprefix("/") in file.groups:
        layers[_TOP_LEVEL] = None
    weights: defaultdict[str, list[Variable]] = defaultdict(list)
    for layer in layers:
        for name, path in _variables_in(file, f"{root}/{layer}".removeprefix("/")):
            key = name.rpartition("/")[2] if layer == _TOP_LEVEL else f"{layer}/{_within(layer, name)}"
            weights[name.replace("/", "_")].append(weight := Variable(path, key, file.datasets[path], _WEIGHT))
            yield weight
    rule = _rule(str(entry(training_config, "optimizer_config", "class_name")))
    for name, path in _variables_in(file, _OPTIMIZER) if _OPTIMIZER in file.groups else ():
        yield _optimizer_variable(name, path, file.datasets[path], rule, weights)


def _listed(file: Hdf5, group: str, attribute: str) -> list[str]:
    """Return a list of names. Keras splits one that is too long for an attribute into numbered pieces."""
    if (attributes := file.groups.get(group)) is None:
        raise ValueError(f"it lists the layer {group}, which it does not hold")
    pieces = list(takewhile(attributes.__contains__, (f"{attribute}{number}" for number in count())))
    return [name for piece in pieces or [attribute] for name in attributes.get(piece, ())]


def _variables_in(file: Hdf5, group: str) -> Iterator[tuple[str, str]]:
    """Yield the name and the path of each variable that a group lists."""
    for name in dict.fromkeys(_listed(file, group, "weight_names")):
        if (path := f"{group}/{name}") not in file.datasets:
            raise ValueError(f"it lists the variable {path}, which it does not hold")
        yield name.removesuffix(":0"), path


def _within(layer: str, name: str) -> str:
    """Return a variable's name without its layer and the models around that: "kernel" for "sequential/dense/kernel"."""
    _, found, rest = f"/{name}".partition(f"/{layer}/")
    scope, _, leaf = name.rpartition("/")
    # TensorFlow numbered the scope of a layer that was built twice.
    return rest if found else leaf if _NUMBER.sub("", scope) == layer else name


def _optimizer_variable(
    name: str, path: str, values: Tensor | Omitted, rule: str | None, weights: Mapping[str, list[Variable]]
) -> Variable:
    """Give a variable of the optimizer its role. `weights` are by their stored names, with underscores for slashes."""
    steps = name.removeprefix("training/").split("/")
    rule = rule or _rule(steps[0])
    words = "_".join(steps[1:]).split("_")
    # Keras 3 writes adam/dense_kernel_momentum. Keras 2 wrote Adam/dense/kernel/m, and later Adam/m/dense/kernel.
    lengths = (1, 2, 3)  # of a slot's name, in words
    splits = [(words[:-length], words[-length:]) for length in lengths]
    splits += [(words[length:], words[:length]) for length in lengths]
    for weight, slot_words in splits:
        match weights.get("_".join(weight), []):
            case [owner] if owner.values.shape == values.shape:
                slot = "_".join(slot_words)
                role = TensorRole("ema", owner.path) if slot == _AVERAGE else TensorRole("slot", owner.path, slot, rule)
                return Variable(path, f"optimizer/{owner.key}/{slot}", values, role)
    if values.shape != ():
        return Variable(path, f"optimizer/{name}", values, TensorRole("slot", rule=rule))
    if steps[-1] in _STEP_COUNTERS:
        return Variable(path, "optimizer/iteration", values, TensorRole("counter", slot=STEP, rule=rule))
    return Variable(path, f"optimizer/{steps[-1]}", values, TensorRole("counter", slot=steps[-1]))


def unique_keys(variables: list[Variable]) -> dict[str, str]:
    """Return each variable's key by its path. Variables that would share a key keep their paths instead."""
    uses = Counter(variable.key for variable in variables) + Counter(variable.path for variable in variables)
    return {variable.path: variable.key if uses[variable.key] == 1 else variable.path for variable in variables}
