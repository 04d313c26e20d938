"""A TensorFlow checkpoint: an index and data shards that share a prefix."""

import logging
import re
from pathlib import Path

from ckpttool.errors import DamageError
from ckpttool.formats.source import Source
from ckpttool.formats.tensorflow import is_pointer, is_table, latest_prefix, read_bundle
from ckpttool.store.discovery import visible_files
from ckpttool.store.location import Location, Reading
from ckpttool.store.read_only import ReadOnly
from ckpttool.store.site import Site
from ckpttool.text import some_of

_INDEX, _POINTER = ".index", "checkpoint"
_SAVED_MODEL, _VARIABLES = ("saved_model.pb", "saved_model.pbtxt"), "variables"
_FILE = re.compile(r"(.+)(\.index|\.meta|\.data-\d{5}-of-\d{5})", re.DOTALL)

log = logging.getLogger(__name__)


class TensorFlowFiles(ReadOnly):
    format = "tensorflow"
    kind = "a TensorFlow checkpoint"

    @property
    def path(self) -> Path:
        return self.site.path("")

    def files(self) -> dict[str, Path]:
        matches = ((_FILE.fullmatch(name), path) for name, path in sorted(visible_files(self.site.folder).items()))
        return {match[2]: path for match, path in matches if match and match[1] == self.site.stem}

    def _read(self) -> Reading:
        index = self.site.path(_INDEX)
        if not index.is_file():
            cause = "the file is missing, and with it the names and places of the tensors"
            raise DamageError(index, "not-a-checkpoint", cause, "Copy or download it into the same folder.")
        return Reading(read_bundle(Source.at(index), self.path))


def tensorflow_checkpoints(path: Path) -> list[Location]:
    """Find checkpoints by folder, prefix, one of their files, the `checkpoint` file or a SavedModel's graph."""
    if path.is_dir():
        if (path / _POINTER).is_file():
            return _latest(path / _POINTER)
        graphs = [path / name for name in _SAVED_MODEL if (path / name).is_file()]
        return _all_in(path) or (_variables_of(graphs[0]) if graphs else _all_in(path / _VARIABLES))
    if not path.is_file():
        return [TensorFlowFiles(Site.of_file(path))] if path.with_name(path.name + _INDEX).is_file() else []
    if path.name in _SAVED_MODEL:
        return _variables_of(path)
    if match := _FILE.fullmatch(path.name):
        checkpoint = TensorFlowFiles(Site(path.parent, match[1]))
        return [checkpoint] if match[2] != ".meta" or _INDEX in checkpoint.files() else []
    source = Source.at(path)
    if is_pointer(source) or (path.name == _POINTER and _all_in(path.parent)):
        return _latest(path)
    if is_table(source):
        remedy = "Name its files PREFIX.index and PREFIX.data-00000-of-00001; if it is one file, save it again."
        cause = "this is a renamed TensorFlow index, or a checkpoint in the format from before TensorFlow 0.12"
        raise DamageError(path, "not-a-checkpoint", cause, remedy)
    return []


def _all_in(folder: Path) -> list[Location]:
    matches = map(_FILE.fullmatch, visible_files(folder) if folder.is_dir() else ())
    prefixes = {match[1] for match in matches if match and match[2].startswith(".data")}
    prefixes |= {path.stem for path in folder.glob(f"[!.]*{_INDEX}") if path.is_file() and is_table(Source.at(path))}
    return [TensorFlowFiles(Site(folder, prefix)) for prefix in sorted(prefixes, key=lambda name: (len(name), name))]


def _variables_of(graph: Path) -> list[Location]:
    if found := _all_in(graph.parent / _VARIABLES):
        return found
    cause = f"this SavedModel has no checkpoint in a folder `{_VARIABLES}` beside it"
    remedy = "Copy or download that folder too. If it is empty, the graph is frozen, and ckpt cannot read its weights."
    raise DamageError(graph, "not-a-checkpoint", cause, remedy)


def _latest(pointer: Path) -> list[Location]:
    present = _all_in(pointer.parent)
    name = latest_prefix(Source.at(pointer))
    if named := [each for each in present if name in (each.site.stem, each.site.stem + _INDEX)]:
        return named
    if len(present) == 1:
        stem = present[0].site.stem
        log.warning("%s names %s, which is not there. Reading %s.", pointer, name, stem, extra={"once": True})
        return present
    others = some_of([each.site.stem for each in reversed(present)])
    remedy = f"Give one that is: {others}." if others else "Copy its .index and .data files into the same folder."
    raise DamageError(pointer, "not-a-checkpoint", f"it names {name}, which is not in this folder", remedy)
