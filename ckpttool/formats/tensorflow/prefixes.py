"""Finding a TensorFlow checkpoint's prefix, such as `model.ckpt-1000`, and keeping the file that lists the prefixes."""

import logging
import os
import re
from pathlib import Path, PureWindowsPath

from ckpttool.errors import DamageCode, DamageError
from ckpttool.formats.source import Source, list_folder
from ckpttool.formats.tensorflow.table import is_table
from ckpttool.text import some_of

INDEX = ".index"
SUFFIXES = r"\.index|\.meta|\.data-\d{5}-of-\d{5}"

_FILE = re.compile(rf"(.+)({SUFFIXES})", re.DOTALL)
_SAVED_MODEL, _VARIABLES = ("saved_model.pb", "saved_model.pbtxt"), "variables"

# The text file in which TensorFlow notes which save is the latest.
STATE_FILE = "checkpoint"
_STATE_BYTES = 1 << 16
_PATH = rb"""\s*:\s*(["'])((?:\\.|[^\\\r\n])+?)\1"""
_LATEST = re.compile(rb"(?m)^[^\w#\n]*model_checkpoint_path" + _PATH)
_LISTED = re.compile(rb"(?m)^[ \t]*all_model_checkpoint_paths" + _PATH + rb".*\n?")
_TIMESTAMP = re.compile(rb"(?m)^[ \t]*all_model_checkpoint_timestamps\b.*\n?")
# Any other backslash was typed by hand, as part of a Windows path.
_ESCAPE = re.compile(rb"""\\(?:([0-3][0-7]{2})|(["'\\]))""")

log = logging.getLogger(__name__)


def find_prefixes(path: Path) -> list[Path]:
    """Find checkpoints by their folder, their prefix, one of their files, the `checkpoint` file or a SavedModel."""
    if path.is_dir():
        if (path / STATE_FILE).is_file():
            return _latest(path / STATE_FILE)
        graphs = [path / name for name in _SAVED_MODEL if (path / name).is_file()]
        return _all_in(path) or (_variables_of(graphs[0]) if graphs else _all_in(path / _VARIABLES))
    if not path.is_file():
        return [path] if path.with_name(path.name + INDEX).is_file() else []
    if path.name in _SAVED_MODEL:
        return _variables_of(path)
    if match := _FILE.fullmatch(path.name):
        is_stray_meta = match[2] == ".meta" and not path.with_suffix(INDEX).is_file()
        return [] if is_stray_meta else [path.parent / match[1]]
    source = Source.at(path)
    if _is_state_file(source) or (path.name == STATE_FILE and _all_in(path.parent)):
        return _latest(path)
    if is_table(source):
        remedy = "Name its files PREFIX.index and PREFIX.data-00000-of-00001; if it is one file, save it again."
        cause = "this is a renamed TensorFlow index, or a checkpoint in the format from before TensorFlow 0.12"
        raise DamageError(path, DamageCode.NOT_A_CHECKPOINT, cause, remedy)
    return []


def _all_in(folder: Path) -> list[Path]:
    """Return the prefixes in a folder, in the order of their step numbers."""
    files = [path for path in list_folder(folder) if path.is_file()] if folder.is_dir() else []
    matches = (_FILE.fullmatch(path.name) for path in files)
    names = {match[1] for match in matches if match and match[2].startswith(".data")}
    names |= {path.stem for path in folder.glob(f"[!.]*{INDEX}") if path.is_file() and is_table(Source.at(path))}
    return [folder / name for name in sorted(names, key=lambda name: (len(name), name))]


def _variables_of(graph: Path) -> list[Path]:
    if found := _all_in(graph.parent / _VARIABLES):
        return found
    cause = f"this SavedModel has no checkpoint in a folder `{_VARIABLES}` beside it"
    remedy = "Copy or download that folder too. If it is empty, the graph is frozen, and ckpt cannot read its weights."
    raise DamageError(graph, DamageCode.NOT_A_CHECKPOINT, cause, remedy)


def _latest(state_file: Path) -> list[Path]:
    """Return the prefix that the `checkpoint` file names or, if that is gone, the only one in the folder."""
    present = _all_in(state_file.parent)
    name = latest_name(Source.at(state_file))
    if named := [prefix for prefix in present if name in (prefix.name, prefix.name + INDEX)]:
        return named
    if len(present) == 1:
        message = "%s names %s, which is not there. Reading %s."
        log.warning(message, state_file, name, present[0].name, extra={"once": True})
        return present
    others = some_of([prefix.name for prefix in reversed(present)])
    remedy = f"Give one that is: {others}." if others else "Copy its .index and .data files into the same folder."
    raise DamageError(state_file, DamageCode.NOT_A_CHECKPOINT, f"it names {name}, which is not in this folder", remedy)


def _is_state_file(source: Source) -> bool:
    head = source.read(0, 256)
    return b"model_checkpoint_path" in head and b"\0" not in head


def latest_name(source: Source) -> str:
    """Return the latest prefix without its folders, which are those of the machine that trained."""
    match = _LATEST.search(source.read(0, _STATE_BYTES))
    if not match:
        cause = 'it has no line like model_checkpoint_path: "model.ckpt-1000", in UTF-8'
        raise DamageError(source.path, DamageCode.MALFORMED, cause, "Give the checkpoint's .index file instead.")
    return _name_in(match)


def without_prefix(state: bytes, name: str) -> bytes:
    """Return the text of a `checkpoint` file without the prefix `name` in its list, nor that prefix's timestamp."""
    listed = list(_LISTED.finditer(state))
    timestamps = list(_TIMESTAMP.finditer(state))  # one for each path, in the same order, or none
    numbers = [number for number, line in enumerate(listed) if _name_in(line) == name]
    lines = [each[number] for each in (listed, timestamps) if len(each) == len(listed) for number in numbers]
    for line in sorted(lines, key=re.Match.start, reverse=True):
        state = state[: line.start()] + state[line.end() :]
    return state


def _name_in(match: re.Match[bytes]) -> str:
    path = _ESCAPE.sub(lambda escape: escape[2] or bytes([int(escape[1], 8)]), match[2])
    return PureWindowsPath(os.fsdecode(path)).name
