"""What ckpt takes from a Keras model's config, the JSON that describes its layers. Nothing in it is imported or run."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ckpttool.errors import DamageCode, DamageError
from ckpttool.formats.bounds import require_depth, require_name
from ckpttool.text import some_of

_LAMBDAS = ("Lambda", "__lambda__")


@dataclass(frozen=True)
class Layer:
    """A layer or a nested model.

    Attributes:
        kind: Its class, as `snake_case` spells it.
        settings: The arguments of the class, including its `name`.
    """

    kind: str
    settings: dict[str, Any]


def snake_case(class_name: str) -> str:
    """Spell a class as Keras does in paths: "Conv2DTranspose" as "conv2d_transpose", "PReLU" as "p_re_lu"."""
    require_name(class_name)
    return re.sub(r"(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])", "_", class_name.rpartition(">")[2]).lower()


def entry(config: Any, *keys: str) -> Any:
    """Return `config[keys[0]][keys[1]]` and so on, or None if there is no such entry."""
    for key in keys:
        config = config.get(key) if isinstance(config, dict) else None
    return config


def layers_by_path(model: Any, path: str = "") -> Iterator[tuple[str, Layer]]:
    """Yield each layer in the model's order, with the path under which Keras 3 stores it, such as "layers/dense_1"."""
    require_depth(path.count("/"))
    layers, counts = entry(model, "config", "layers"), Counter[str]()
    for layer in layers if isinstance(layers, list) else ():
        class_name, settings = entry(layer, "class_name"), entry(layer, "config")
        if isinstance(class_name, str) and isinstance(settings, dict):
            kind = snake_case(class_name)
            inner = f"{path}layers/{kind}" + (f"_{counts[kind]}" if counts[kind] else "")
            counts[kind] += 1
            yield inner, Layer(kind, settings)
            yield from layers_by_path(layer, f"{inner}/")


def layers_with_code(config: Any) -> tuple[str, ...]:
    """Return the names of the Lambda layers, and of the other layers that have a Python lambda among their settings."""
    names: dict[str, None] = {}
    pending = [(config, "the model")]
    while pending:
        value, name = pending.pop()
        if isinstance(value, dict):
            own = entry(value, "config", "name")
            name = own if isinstance(own, str) else name
            if value.get("class_name") in _LAMBDAS:
                names[name] = None
            value = list(value.values())
        if isinstance(value, list):
            pending += [(item, name) for item in reversed(value) if isinstance(item, dict | list)]
    return tuple(names)


def lambda_layers(path: Path, names: Sequence[str]) -> DamageError | None:
    """Return the warning about these layers with code, if there are any."""
    if not names:
        return None
    cause = f"it holds Python code, as a Lambda layer does, in {some_of(names)}"
    remedy = "ckpt never loads that code, and converting leaves it out. Load the file in Keras only if you trust it."
    return DamageError(path, DamageCode.LAMBDA_LAYER, cause, remedy)
