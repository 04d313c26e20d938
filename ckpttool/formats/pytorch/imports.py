"""Sorting the names that a PyTorch file would import: PyTorch's own, foreign classes, and code."""

import re
import sys
from collections.abc import Iterable
from os import PathLike

from ckpttool.errors import DamageCode, DamageError
from ckpttool.text import some_of

_TORCH_DTYPE = (
    r"bool|u?int\d+|b?float\d+|float[48]_\w+|complex\d+|qu?int\d\w*|bits\d\w*|half|float|double|short|int|long"
)
DTYPE = re.compile(rf"torch\.({_TORCH_DTYPE})")
_TENSORS_AND_CONTAINERS = re.compile(
    rf"""torch\.(
        {_TORCH_DTYPE} | Size | device | per_(tensor|channel)_\w+ | serialization\._get_layout
        | (cuda\.|storage\.)?(sparse\.)?\w*(Storage|Tensor) | _(utils|tensor)\._rebuild_\w+
        | nn\.parameter\.(Parameter|Buffer) | autograd\.variable\.Variable | jit\._pickle\.\w+
    )
    | collections\.(OrderedDict|Counter|defaultdict|deque) | _codecs\.encode
    | builtins\.(dict|list|tuple|set|frozenset|bytes|bytearray|complex|int|float|bool|str)""",
    re.VERBOSE,
)
# The standard library's classes that only hold data. A `partial` holds another name, which is judged by itself.
# Pickle stores a pattern and a logger as calls of `re._compile` and `getLogger`, with only text for arguments.
_PLAIN_DATA = re.compile(
    r"""argparse\.Namespace | types\.(SimpleNamespace|NoneType|GenericAlias)
    | pathlib\.(_local\.)?(Pure)?(Posix|Windows)?Path
    | builtins\.(object|slice|range|Ellipsis|NotImplemented) | copyreg\.(_reconstructor|__newobj__) | functools\.partial
    | collections\.(ChainMap|User(Dict|List|String)) | array\.(array|_array_reconstructor) | random\.Random
    | datetime\.(date|time|datetime|timedelta|timezone) | decimal\.Decimal | fractions\.Fraction | uuid\.UUID
    | time\.struct_time | zoneinfo\.ZoneInfo(\._unpickle)? | _io\.(Bytes|String)IO | itertools\.count
    | typing\.(Any|Dict|List|Tuple|Set|Optional|Union|Sequence|Mapping|Iterable|Callable|Literal|Type)
    | re\.(_compile|RegexFlag(\.[A-Z]+)?) | dataclasses\._MISSING_TYPE | logging\.getLogger""",
    re.VERBOSE,
)
# With the modules that other versions of Python have.
_STANDARD_MODULES = sys.stdlib_module_names | {"popen2", "imp", "pipes", "distutils", "telnetlib"}
# Another module's imports and any object's internals lead there too, as in `torch.serialization.os.system`.
_DETOUR = re.compile(r"\.(_?os|_?sys|subprocess|builtins|importlib|shutil|pickle|socket|__\w+__)(\.|$)")


def beyond_tensors(names: Iterable[str]) -> tuple[str, ...]:
    """Return the names other than those of PyTorch's tensors and of plain containers, sorted."""
    return tuple(sorted({name for name in names if not _TENSORS_AND_CONTAINERS.fullmatch(name)}))


def is_code(name: str) -> bool:
    """Return whether a name is from Python's standard library and is not plain data, such as `os.system`."""
    if _PLAIN_DATA.fullmatch(name) or _TENSORS_AND_CONTAINERS.fullmatch(name):
        return False
    return name.partition(".")[0] in _STANDARD_MODULES or bool(_DETOUR.search(name))


def unsafe_pickle(path: str | PathLike[str], names: Iterable[str]) -> DamageError | None:
    """Return the error for a file that names code, or None if none of `names` is code."""
    if not (code := list(filter(is_code, names))):
        return None
    cause = f"the pickle names {some_of(code, 10)}, which is code and not data; ckpt ran none of it"
    remedy = (
        "Unless you trust whoever made this file, do not load it with PyTorch, which would run that code. "
        "If you do, load it there and save only the weights: `torch.save(model.state_dict(), path)`."
    )
    return DamageError(path, DamageCode.UNSAFE_PICKLE, cause, remedy)


def foreign_classes(path: str | PathLike[str], names: Iterable[str]) -> DamageError | None:
    """Return the warning about those of `names` that are not code, or None if there are none."""
    if not (classes := [name for name in names if not is_code(name)]):
        return None
    cause = (
        f"PyTorch would import {some_of(classes, 30)} to load it; ckpt imports nothing, and reads them as plain data"
    )
    remedy = "Load it with PyTorch only if you trust it. `ckpt convert` makes a copy that needs none of them."
    return DamageError(path, DamageCode.FOREIGN_CLASS, cause, remedy)
