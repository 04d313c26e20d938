"""From a path that a user gave to the `Location` of one existing checkpoint.

The path may be a file or a folder, may lead into a zip, and may end in `@REF` to name an entry of a model's history.
"""

import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Literal

from ckpttool.checkpoint import Checkpoint
from ckpttool.errors import DamageError, InputError
from ckpttool.formats.hugging_face import MARKERS, PYTORCH_STEMS
from ckpttool.formats.leras.file_names import BACKUPS, SUMMARY, group_by_model
from ckpttool.formats.registry import format_by_content, format_by_ending, known_endings
from ckpttool.formats.safetensors import SAFETENSORS
from ckpttool.formats.signatures import is_zip
from ckpttool.formats.source import Source, list_folder, read_errors
from ckpttool.formats.zips import ZipPath
from ckpttool.store.destinations import AnyPath, file_destination
from ckpttool.store.history import Entry, entries_named, find_entry, has_history, list_entries
from ckpttool.store.locations import arrangements_at
from ckpttool.store.locations.file_set import FileSet, current_file
from ckpttool.store.locations.hugging_face import HuggingFaceFolder
from ckpttool.store.locations.location import Location, with_retries
from ckpttool.store.locations.model_folder import ModelFolder, models_in
from ckpttool.store.locations.shards import UNSHARDED, Shards, is_index_name, shards_named_by
from ckpttool.store.transaction.commit import visible_files
from ckpttool.store.transaction.prefix import SIDECAR, Prefix, as_listed, composed
from ckpttool.text import some_of

# A path that does not exist may still name a lost model, a TensorFlow checkpoint or shards, by one of these.
_IMPLIED_ENDINGS = ("", SIDECAR, ".index", ".index.json")

log = logging.getLogger(__name__)


def find_checkpoint(
    path: AnyPath,
    model: str | None = None,
    *,
    purpose: Literal["use", "check", "history"] = "use",
    is_healthy: Callable[[Entry], bool] | None = None,
) -> Location:
    """Return the location of the one checkpoint that `path` means.

    Args:
        path: A file, a folder, a zip, a path into a zip, or `PATH@REF`.
        model: The name, or `NAME_FAMILY`, of one of several models in a folder.
        purpose: How much may be missing. To "use" a checkpoint, its files must exist and be recognisable. Its "history"
            is found even if the files are gone. "check" also takes a file too damaged to recognise, by its ending.
        is_healthy: Judges entries of the history, to resolve a `REF`. Without it `PATH@REF` is refused, which is
            right for any command that changes the checkpoint.

    Raises:
        InputError: If the path leads to no checkpoint, or to several.
    """
    path = Path(path)
    if reference := split_reference(path):
        if is_healthy is None:
            raise _entry_is_read_only(path)
        base, ref = reference
        return find_entry(history_with(_find_by_history(base, model), ref), ref, is_healthy).location
    if purpose == "history":
        return _find_by_history(path, model)
    try:
        return _only_one(path, _find_all(path, model))
    except DamageError as error:
        if purpose == "check" and format_by_ending(path, writable=True) and Path(error.path) == path:
            return file_destination(path)
        raise
    except InputError:
        if purpose == "check":
            return _find_by_history(path, model)
        raise


def find_candidates(path: AnyPath, model: str | None = None) -> list[Location]:
    """Return the checkpoints that `path` and `model` may mean if there are several, and otherwise none."""
    found = [] if split_reference(Path(path)) else _find_all(Path(path), model)
    return found if len(found) > 1 else []


def read_checkpoint(path: AnyPath) -> Checkpoint:
    """Read an undamaged checkpoint. Unlike `open_checkpoint` it takes no `PATH@REF`, so the lower layers can use it."""
    return find_checkpoint(path).read().whole()


def file_exists(path: Path) -> bool:
    """Return whether a file exists, in shards too, or will once its committed save is finished."""
    return path.exists() or bool(current_file(path) or shards_named_by(path))


# Checkpoints whose files are there


def _find_all(path: Path, model: str | None) -> list[Location]:
    """Return the checkpoints that `path` and `model` may mean: at least one."""

    def search() -> list[Location]:
        with read_errors(path):
            place = _enter_zip(as_listed(path))
            arrangements = arrangements_at(place)
            if not (found := next(arrangements, [])):
                raise InputError(f"{place}: the folder holds no model. {_where_else(place)}")
            if not place.is_dir():
                return found
            if model is None:
                _note_hidden_pytorch(place, found)
                return found
            if chosen := _named(found, model) or next(filter(None, (_named(each, model) for each in arrangements)), []):
                return chosen
            raise InputError(f"{place}: there is no model {model!r}. Pick one with --model: {_choices(found)}.")

    return with_retries(search)


def _note_hidden_pytorch(folder: Path, found: list[Location]) -> None:
    """Say so if a folder opens as something other than the `.bin` that `from_pretrained` would load."""
    for hidden in HuggingFaceFolder.find_pytorch(folder):
        if hidden not in found and not found[0].has_file_per_part:
            message = "%s: this opens %s. For the PyTorch weights beside that, add --model %s."
            log.warning(message, folder, _choices(found), hidden.full_name, extra={"once": True})


def _only_one(path: Path, found: list[Location]) -> Location:
    if len(found) > 1:
        raise InputError(f"{path}: the folder holds several models. Pick one with --model: {_choices(found)}.")
    return found[0]


def _named(found: list[Location], model: str) -> list[Location]:
    """Return the locations that `--model` picks: by full name, or failing that by short name."""
    wanted = composed(model)
    return [each for each in found if composed(each.full_name) == wanted] or [
        each for each in found if each.short_name is not None and composed(each.short_name) == wanted
    ]


def _choices(locations: list[Location]) -> str:
    return ", ".join(f'"{location.full_name}"' for location in locations)


def _where_else(folder: Path) -> str:
    """Return advice for a user who gave a folder without a model."""
    names = sorted(visible_files(folder))
    for inner in (folder / "model", folder / "workspace" / "model"):
        if inner.is_dir():
            return f"Did you mean {inner}?"
    if single := next((name for name in names if name.endswith((".zip", *known_endings()))), None):
        return f"To open one file, name it, as in {folder / single}."
    if any(path.is_dir() and not path.name.endswith((SIDECAR, BACKUPS)) for path in list_folder(folder)):
        return "Give one of the checkpoints in its subfolders, which `ckpt ls` lists."
    if not set(MARKERS).isdisjoint(names):
        return "It has a Hugging Face config, but no weights. Copy or download those too."
    return "Give the folder with the files named like NAME_SAEHD_data.dat."


def _enter_zip(path: Path) -> Path:
    """Return a `ZipPath` if `path` is a zip or leads into one, and otherwise `path`. An .npz counts as a file."""
    inside = ZipPath(path)
    archive = inside.archive_path()
    if archive is None or not is_zip(source := Source.at(archive)) or format_by_content(source):
        return path
    return _model_folder_in_zip(inside) if inside.is_dir() else inside


def _model_folder_in_zip(top: ZipPath) -> ZipPath:
    """Return the shallowest folder that holds a model. One with only loose parts is the last resort."""
    level, loose = [top], None
    while level:
        stems = {folder: list(models_in(folder)) for folder in level}
        match [folder for folder in level if any(stems[folder])]:
            case [folder]:
                return folder
            case [first, *_] as folders:
                names = some_of([str(folder.relative_to(top)) for folder in folders])
                raise InputError(f"{top}: it holds several model folders ({names}). Give one, as in {first}.")
        loose = loose or next((folder for folder in level if stems[folder]), None)
        inner = (path for folder in level for path in folder.iterdir())
        level = sorted(path for path in inner if not path.name.endswith((BACKUPS, SIDECAR)) and path.is_dir())
    if loose is None:
        raise InputError(f"{top}: the zip holds no DeepFaceLab model. Unpack it, and give the checkpoint itself.")
    return loose


# Checkpoints of which only the history may be left


def _find_by_history(path: Path, model: str | None) -> Location:
    """Find a checkpoint by its files or, if those are gone or unrecognisable, by its history or its summary."""
    try:
        found = _find_all(path, model)
    except InputError:
        with read_errors(path):
            lost = _lost_models_in(path, model) if path.is_dir() else _histories_of(path)[:1]
        if len(lost) > 1:
            names = ", ".join(f'"{each.prefix.stem}"' for each in lost)
            raise InputError(f"{path}: the folder has had several models. Pick one with --model: {names}.") from None
        if lost:
            return lost[0]
        raise
    location = _only_one(path, found)
    if isinstance(location, HuggingFaceFolder):
        return next(iter(_histories_of(location.weights_path)), location)
    # A restore may have turned shards back into one file, whose history is still stored under the shards' prefix.
    may_have_other = _is_unsharded(location) or HuggingFaceFolder.named_by(location.path)
    return next(iter(_histories_of(location.path)), location) if may_have_other else location


def other_history(location: Location) -> Path | None:
    """Return the second history folder of a safetensors checkpoint that has been both one file and shards."""
    other = _other_form(location)
    return other.prefix.history if other else None


def history_with(location: Location, ref: str) -> Location:
    """Return `location` or, if only its second history has the entry `ref`, the same file under that history.

    A Hugging Face folder and its `model.safetensors` alone each have a history, and a label must stay within reach.
    """
    other = _other_form(location)
    if other is None or not _is_unsharded(other) or not other.files() or entries_named(list_entries(location), ref):
        return location
    return other if entries_named(list_entries(other), ref) else location


def _other_form(location: Location) -> Location | None:
    if location.format is not SAFETENSORS:
        return None
    forms = _histories_of(location.path if _is_unsharded(location) else location.prefix.path(UNSHARDED))
    return next((form for form in forms if not form.prefix.is_same(location.prefix)), None)


def _is_unsharded(location: Location) -> bool:
    return location.format is SAFETENSORS and location == FileSet.at(location.path, SAFETENSORS)


def _lost_models_in(folder: Path, model: str | None) -> list[Location]:
    """Return the checkpoints that have left a history, autobackups or a summary in a folder."""
    names = [path.name for path in folder.iterdir()]
    stems = {name.removesuffix(end) for name in names for end in (SIDECAR, BACKUPS, SUMMARY) if name.endswith(end)}
    found = [
        location
        for stem in sorted(stems)
        for location in _histories_of(folder / (stem + UNSHARDED if stem in PYTORCH_STEMS else stem))
        or [ModelFolder(Prefix(folder, stem))]
        if has_history(location) or location.read_summary().iteration is not None
    ]
    if model is not None:
        return _named(found, model)
    others = group_by_model(names).keys() - {"", *(location.prefix.stem for location in found)}
    return found and [*found, *(ModelFolder(Prefix(folder, stem)) for stem in sorted(others))]


def _histories_of(file: Path) -> list[Location]:
    """Return the locations with a history that a file name may mean, the one with the latest entry first."""
    candidates = ModelFolder.named_by(file)
    if format := format_by_ending(file, writable=True) or (SAFETENSORS if file.is_file() else None):
        candidates.append(FileSet.at(file, format))
    if folder := HuggingFaceFolder.named_by(file):
        candidates.append(folder)
    elif file.suffix == UNSHARDED or is_index_name(file):
        candidates.append(Shards.at(file))
    # A file that was split into shards in place has two histories. The later one can undo the last command.
    return sorted(filter(has_history, candidates), key=_latest_entry_time, reverse=True)


def _latest_entry_time(location: Location) -> float:
    return max((entry.time.timestamp() for entry in list_entries(location)), default=0)


# PATH@REF


def split_reference(path: Path) -> tuple[Path, str] | None:
    """Split `PATH@REF` in two. Return None for a plain path, such as an existing one with an @ in its name."""
    text = str(path)
    splits = [(Path(text[:at]), text[at + 1 :]) for at in reversed(range(len(text) - 1)) if text[at] == "@"]
    if not splits or _names_something(path):
        return None
    return next(((base, ref) for base, ref in splits if _names_something(base)), None)


def refuse_entry(target: Path) -> None:
    """Refuse to write to an entry of a history, or to a name like `model@s3` that would hide one."""
    if _names_entry(target) or any(folder.match(f"*{SIDECAR}/history") for folder in target.absolute().parents):
        raise _entry_is_read_only(target)


def _names_something(path: Path) -> bool:
    with read_errors(path):
        return any(os.path.lexists(f"{path}{end}") for end in _IMPLIED_ENDINGS) or bool(ZipPath(path).archive_path())


def _names_entry(path: Path) -> bool:
    try:
        return bool(split_reference(path) and find_checkpoint(path, is_healthy=lambda _entry: True))
    except InputError:
        return False


def _entry_is_read_only(path: Path) -> InputError:
    return InputError(
        f"{path}: this is an entry of a model's history, which can only be read. "
        "Write to another path (--output), or bring the entry back with `ckpt restore PATH REF` and give PATH alone."
    )
