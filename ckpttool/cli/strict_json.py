"""The one way in which a command answers `--json`."""

import json
import math
from typing import Any

import click
import numpy as np

from ckpttool.cli.terminal import out
from ckpttool.tensor import Tensor


def print_json(document: dict[str, Any]) -> None:
    click.echo(json.dumps(strict(document), allow_nan=False, indent=2 if out.is_terminal else None))


def strict(value: Any) -> Any:
    """`value` in JSON's own types, with null for numbers that are not finite."""
    match value:
        case Tensor():
            return strict(value.read().tolist())
        case np.generic():
            return strict(value.item())
        case float():
            return value if math.isfinite(value) else None
        case dict():
            return {str(key): strict(item) for key, item in value.items()}
        case list() | tuple() | set():
            return list(map(strict, value))
        case None | int() | str():
            return value
    return str(value)
