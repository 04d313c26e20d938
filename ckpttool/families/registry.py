"""The families that ckpt can build."""

from collections.abc import Mapping
from typing import Any

from ckpttool import limits
from ckpttool.errors import InputError
from ckpttool.families.family import Family
from ckpttool.families.saehd.model import Saehd

_FAMILIES: dict[str, type[Family]] = {family.name.lower(): family for family in (Saehd,)}


def known_family(name: str | None) -> type[Family] | None:
    return _FAMILIES.get((name or "").lower())


def require_family(name: str) -> type[Family]:
    family = known_family(name)
    if family is None:
        raise InputError(f"ckpt cannot build the family {name!r}; it builds: {', '.join(_FAMILIES)}.")
    return family


def build(family: type[Family], options: Mapping[str, Any]) -> Family:
    """The model that these options describe, with no values yet."""
    model = family(family.options_type(options))
    networks = [part for part in model.parts.values() if part.role == "weights"]
    size = sum(weight.size for network in networks for weight in network.weights.values())
    if size > limits.PARAMETERS:
        raise InputError(
            f"The options ask for {size:,} parameters; the limit is {limits.PARAMETERS:,}. Lower the dims."
        )
    return model
