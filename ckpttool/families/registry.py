"""Finding a family, whether built in or in a user's module, and building a model of it."""

import importlib
import inspect
import os
import re
import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

from ckpttool import limits
from ckpttool.checkpoint import Checkpoint
from ckpttool.engines.tensorflow.loading import prepare_environment
from ckpttool.errors import CkptError, InputError, suggest
from ckpttool.families.dfl.amp import Amp
from ckpttool.families.dfl.quick96 import Quick96
from ckpttool.families.dfl.saehd import Me, Saehd, SaehdX
from ckpttool.families.dfl.xseg import XSeg
from ckpttool.families.family import LOSS_NAMES, Family
from ckpttool.families.training_options import require_effect
from ckpttool.nn import Saveable
from ckpttool.optim import Optimizer

AnyFamily: TypeAlias = str | type[Family]
"""A built-in family's name, `MODULE:CLASS`, or the class itself."""

BUILT_IN: dict[str, type[Family]] = {family.name.lower(): family for family in (Saehd, Amp, Quick96, XSeg)}
# Forks' families match only by exact name, and `init` does not list them. A user's family may have the same name.
FORKS: dict[str | None, type[Family]] = {family.name: family for family in (Me, SaehdX)}

_PACKAGE = Path(__file__).parents[1]


def known_family(name: str | None) -> type[Family] | None:
    """Return the built-in family of this name, or None. Imports nothing, so the name may come from a file."""
    return BUILT_IN.get((name or "").lower()) or FORKS.get(name)


def family_of(checkpoint: Checkpoint) -> type[Family] | None:
    """Return a checkpoint's built-in family, or None. A fork's name counts only if the options are SAEHD's."""
    is_users_own = checkpoint.family in FORKS and "archi" not in checkpoint.options
    return None if is_users_own else known_family(checkpoint.family)


def family_for(checkpoint: Checkpoint, given: AnyFamily | None) -> type[Family]:
    """Return the family that the user has `given`, or else the checkpoint's. Raise an InputError if there is none.

    The variable CKPT_FAMILY stands for `given`, except for a built-in family's model, so that it can stay set.
    """
    if checkpoint.family is None:
        raise InputError(
            "these are tensors without a model's options, so no model can be built.",
            remedy="Give the whole model. ckpt builds only DeepFaceLab's models and those written with ckpttool.nn.",
        )
    family = require_family(given) if given else family_of(checkpoint)
    if family is None and (given := os.environ.get("CKPT_FAMILY")):
        family = require_family(given)
        if family.name.lower() != checkpoint.family.lower():  # with the same layers, it would train unnoticed
            raise InputError(
                f"the model's family is {checkpoint.family}, but CKPT_FAMILY names {family.name}.",
                remedy="Change the variable, or give --family MODULE:CLASS.",
            )
    if family is None:
        raise InputError(
            f"ckpt cannot build the family {checkpoint.family}, only inspect and convert it.",
            remedy=f"It builds {', '.join(BUILT_IN)}; "
            "if the model is your own, name its class with --family MODULE:CLASS, or in the variable CKPT_FAMILY.",
        )
    return family


def require_family(given: AnyFamily) -> type[Family]:
    """Return the family that a user asked for, importing their module if necessary, or raise an InputError."""
    family = given if not isinstance(given, str) else _import_family(given) if ":" in given else known_family(given)
    if family is None:
        raise InputError(
            f"There is no family {given!r}.", remedy=f"Choose from: {', '.join(BUILT_IN)}, or your MODULE:CLASS."
        )
    if not re.fullmatch(r"[^\W_]+", family.name) or BUILT_IN.get(family.name.lower()) not in (family, None):
        raise InputError(
            f"A family cannot be named {family.name!r}.", remedy="Give it a `name` of its own: letters and digits."
        )
    return family


def _import_family(reference: str) -> type[Family]:
    """Import `package.module:Class`, searching the current folder first, or `path/file.py:Class`."""
    where, _, name = reference.rpartition(":")
    is_file = where.endswith(".py")
    if is_file and not Path(where).is_file():
        raise InputError(f"{where}: no such file.", remedy="Check the path.")
    folder, module_name = (Path(where).resolve().parent, Path(where).stem) if is_file else (Path.cwd(), where)
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    prepare_environment()  # the module may import TensorFlow itself
    try:
        module = importlib.import_module(module_name)
    except Exception as error:
        raise InputError(f"{where} cannot be imported: {_describe(error, folder)} Fix that, or the name.") from error
    if is_file and Path(module.__file__ or "").resolve() != Path(where).resolve():
        raise InputError(f"{where}: Python already has a module named {module_name}.", remedy="Rename the file.")
    families: dict[str, type[Family]] = {key: value for key, value in vars(module).items() if _is_family(value)}
    if name not in families:
        advice = suggest(name, families) if families else "Define a subclass of ckpttool.Family with a build method."
        raise InputError(f"{where} has no family {name!r}.", remedy=advice)
    return families[name]


def _is_family(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, Family) and not inspect.isabstract(value)


def build(family: type[Family], options: Mapping[str, Any], changes: Mapping[str, Any] | None = None) -> Family:
    """Build the model that `options` describe, without any weight values.

    Args:
        family: The model's class.
        options: All of the model's options.
        changes: Those of `options` that a user has just set. Each must have an effect on this model.

    Raises:
        InputError: If an option is invalid, the model is too large, or a user's family is faulty.
    """
    with user_family_errors(family):
        model = family(family.options_type(options))
        size = sum(weight.size for network in model.networks.values() for weight in network.weights.values())
    if size > limits.PARAMETERS:
        raise InputError(
            f"The options ask for {size:,} parameters; the limit is {limits.PARAMETERS:,}.", remedy="Lower the dims."
        )
    _require_complete(model)
    require_effect(changes or {}, model.optimizers.values())
    return model


def _require_complete(model: Family) -> None:
    """Check that the model trains something and saves all of it. Otherwise a resumed run would silently differ."""
    if not model.phases or not getattr(model, "inputs", None):
        raise InputError(
            f"{model.name} has nothing to train.", remedy="Set its `inputs`, and call add_phase in `build`."
        )
    saved = {weight for network in model.networks.values() for weight in network.weights.values()}
    held = [value for value in vars(model).values() if isinstance(value, Saveable) and value.role == "weights"]
    for holder in (*held, *(phase.optimizer for phase in model.phases)):
        is_saved = holder in model.parts.values() if isinstance(holder, Optimizer) else True
        weights = holder.trained if isinstance(holder, Optimizer) else holder.weights_by_key
        if not (is_saved and saved.issuperset(weights.values())):
            raise InputError(
                f"{model.name} would not save all of {holder.name}.", remedy="Pass each network and optimizer to add."
            )


def loss_names(checkpoint: Checkpoint) -> list[str]:
    """Return a name for each column of the loss history, or its number if there are several without names.

    A user's model stores the names in its checkpoint, because most commands do not have its class.
    """
    columns = checkpoint.loss_history.values.shape[1]
    family = family_of(checkpoint)
    names = family.loss_names if family else checkpoint.extras.get(LOSS_NAMES)
    is_named = isinstance(names, list | tuple) and len(names) == columns
    if names and is_named:
        return list(map(str, names))
    return ["loss"] if columns == 1 else list(map(str, range(1, columns + 1)))


@contextmanager
def user_family_errors(family: type[Family]) -> Iterator[None]:
    """Turn an exception from a user's family into an InputError that names the line in their code."""
    try:
        yield
    except (CkptError, MemoryError):
        raise
    except Exception as error:
        file = getattr(inspect.getmodule(family), "__file__", None)
        if file is None or Path(file).is_relative_to(_PACKAGE):
            raise
        raise InputError(f"{family.name} failed: {_describe(error, Path(file).parent)} --debug shows more.") from error


def _describe(error: Exception, folder: Path) -> str:
    """Summarize an exception in one sentence, with the last line of its traceback that lies in `folder`."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if Path(frame.filename).parent == folder]
    place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0].rstrip('.')}{place}."
