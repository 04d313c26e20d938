"""Families from users' own modules. Only a user's word causes an import; a checkpoint never does."""

import importlib
import inspect
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ckpttool.backend import prepare_environment
from ckpttool.errors import CkptError, InputError, suggest
from ckpttool.families.family import Family

_PACKAGE = Path(__file__).parents[1]


def import_family(reference: str) -> type[Family]:
    """`reference` is `package.module:Class`, looked for in the current folder first, or `path/file.py:Class`."""
    where, _, name = reference.rpartition(":")
    is_file = where.endswith(".py")
    if is_file and not Path(where).is_file():
        raise InputError(f"{where}: no such file. Check the path.")
    folder, module_name = (Path(where).resolve().parent, Path(where).stem) if is_file else (Path.cwd(), where)
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    prepare_environment()  # the module may import TensorFlow itself
    try:
        module = importlib.import_module(module_name)
    except Exception as error:
        raise InputError(f"{where} cannot be imported: {_described(error, folder)} Fix that, or the name.") from error
    if is_file and Path(module.__file__ or "").resolve() != Path(where).resolve():
        raise InputError(f"{where}: Python already has a module named {module_name}. Rename the file.")
    families: dict[str, type[Family]] = {key: value for key, value in vars(module).items() if _is_family(value)}
    if name not in families:
        advice = suggest(name, families) if families else "Define a subclass of ckpttool.Family with a build method."
        raise InputError(f"{where} has no family {name!r}. {advice}")
    return families[name]


@contextmanager
def blaming(family: type[Family]) -> Iterator[None]:
    """Report a fault in a user's family as theirs, with its line."""
    try:
        yield
    except (CkptError, MemoryError):
        raise
    except Exception as error:
        file = getattr(inspect.getmodule(family), "__file__", None)
        if file is None or Path(file).is_relative_to(_PACKAGE):
            raise
        raise InputError(f"{family.name} failed: {_described(error, Path(file).parent)} --debug shows more.") from error


def _is_family(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, Family) and not inspect.isabstract(value)


def _described(error: Exception, folder: Path) -> str:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if Path(frame.filename).parent == folder]
    place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0].rstrip('.')}{place}."
