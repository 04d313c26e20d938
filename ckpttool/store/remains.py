"""Finding a model by its history or its summary, when its own files are damaged or gone."""

from pathlib import Path

from ckpttool.errors import InputError
from ckpttool.formats.source import reading
from ckpttool.store import discovery, history
from ckpttool.store.catalog import entries_of
from ckpttool.store.locate import find, find_all, named
from ckpttool.store.location import Location
from ckpttool.store.manifest import is_published
from ckpttool.store.model_folder import ModelFolder, model_named_by
from ckpttool.store.shards import WHOLE, Shards, is_index_name
from ckpttool.store.single_files import SafetensorsFile, WeightFile
from ckpttool.store.site import SIDECAR, Site

_TRACES = (SIDECAR, discovery.BACKUPS, discovery.SUMMARY)


def find_even_if_lost(path: Path, model: str | None = None) -> Location:
    try:
        find_all(path, model)
    except InputError:
        with reading(path):
            found = _in_folder(path, model) if path.is_dir() else _of_file(path)[:1]
        if len(found) > 1:
            names = ", ".join(f'"{each.site.stem}"' for each in found)
            raise InputError(f"{path}: the folder has had several models. Pick one with --model: {names}.") from None
        if found:
            return found[0]
        raise
    location = find(path, model)
    # Restoring may have turned shards into one file again, whose history is still theirs.
    return next(iter(_of_file(location.path)), location) if isinstance(location, SafetensorsFile) else location


def other_history(location: Location) -> Path | None:
    """Of a safetensors model that has been both one file and shards: each form keeps its own."""
    forms = _of_file(location.site.path(WHOLE) if isinstance(location, Shards) else location.path)
    return next((form.site.history for form in forms if not form.site.is_same(location.site)), None)


def _in_folder(folder: Path, model: str | None) -> list[Location]:
    names = [path.name for path in folder.iterdir()]
    stems = {name.removesuffix(end) for name in names for end in _TRACES if name.endswith(end)}
    found = [each for stem in sorted(stems) for each in (_of_file(folder / stem) or [ModelFolder(Site(folder, stem))])]
    found = [each for each in found if _has_history(each) or _has_summary(each)]
    if model is not None:
        return named(found, model)
    others = discovery.group_by_model(names).keys() - {"", *(each.site.stem for each in found)}
    return found and [*found, *(ModelFolder(Site(folder, stem)) for stem in sorted(others))]


def _of_file(path: Path) -> list[Location]:
    kinds = model_named_by(path)
    if path.suffix.lower() == ".npy":
        kinds.append(WeightFile.at(path))
    elif path.suffix.lower() == WHOLE or path.is_file():
        kinds.append(SafetensorsFile.at(path))
    if path.suffix == WHOLE or is_index_name(path):
        kinds.append(Shards.named(path))
    # A file that was split into shards in place has two histories, and the later one can undo the last command.
    return sorted(filter(_has_history, kinds), key=_last_kept, reverse=True)


def _last_kept(location: Location) -> float:
    return max((entry.time.timestamp() for entry in entries_of(location)), default=0)


def _has_summary(location: Location) -> bool:
    return isinstance(location, ModelFolder) and location.read_summary().iteration is not None


def _has_history(location: Location) -> bool:
    return bool(history.entries(location.site) or location.backups()) or is_published(location.site)
