"""A model as DeepFaceLab keeps it: several files, flat in a folder that it may share with others."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ckpttool.checkpoint import Checkpoint
from ckpttool.errors import DamageError, InputError
from ckpttool.formats import data_dat, leras
from ckpttool.formats.inheritance import inherited_options, inheriting
from ckpttool.formats.source import Source
from ckpttool.formats.summary import Summary, read_summary, write_summary
from ckpttool.segments import RECORD_KEY, plain_record
from ckpttool.store import discovery
from ckpttool.store.commit import current_path
from ckpttool.store.consistency import seconds_since_change
from ckpttool.store.discovery import BACKUPS, DATA, SUMMARY, TEMPORARY, part_suffix
from ckpttool.store.location import STATE, Location, Reading
from ckpttool.store.notes import Notes, read_notes
from ckpttool.store.site import SIDECAR, Site
from ckpttool.store.staging import Content
from ckpttool.text import some_of

_NOTES = f"{SIDECAR}/state.json"

# DeepFaceLab touches no file while it pickles the next. An unfinished save that has been still for longer was cut off.
_SAVE_PAUSE_SECONDS = 5

log = logging.getLogger(__name__)


class ModelFolder(Location):
    format = "leras"

    @property
    def path(self) -> Path:
        return self.site.folder

    def part_path(self, name: str) -> Path:
        return self.site.path(part_suffix(self.site.stem, name))

    def backups(self) -> list[Path]:
        return sorted(path for path in self.site.path(BACKUPS).glob("*") if path.is_dir() and any(path.iterdir()))

    def files(self) -> dict[str, Path]:
        files = {part_suffix(self.site.stem, part): path for part, path in self._part_files().items()}
        return files | {suffix: path for suffix in (SUMMARY, _NOTES, DATA) if (path := current_path(self.site, suffix))}

    def _read(self) -> Reading:
        damage, parts = {}, {}
        try:
            state = self.read_state()
        except DamageError as error:
            state, damage[STATE] = Checkpoint({}), error
        for part, path in self._part_files().items():
            try:
                parts[part] = leras.read_part(Source.at(path), part)
            except DamageError as error:
                damage[part] = error
        name, family = discovery.split_stem(self.site.stem)
        try:
            notes = self.read_notes()
        except DamageError as error:
            if error.code == "changed":
                raise
            log.warning("%s: %s.", error.path, error.cause)
            notes = Notes()
        extras = state.extras | ({RECORD_KEY: notes.training} if notes.training else {})
        state = replace(state, seed=notes.seed, metadata=notes.metadata, extras=extras)
        return Reading(replace(state, parts=parts, name=name, family=family), damage)

    def is_being_saved(self, reading: Reading) -> bool:
        if seconds_since_change(self.site) >= _SAVE_PAUSE_SECONDS:
            return False
        announced, stored = self.read_summary().iteration, reading.checkpoint.iteration
        return bool(self.temporaries() or (announced and stored and announced > stored))

    def read_state(self) -> Checkpoint:
        """Read what `data.dat` holds, with the options that the model inherits."""
        if not self.site.stem:
            return Checkpoint({})
        path = current_path(self.site, DATA)
        if path is None:
            cause = "the file is missing, and with it the model's options and iteration"
            remedy = "Run `ckpt repair` on the model before DeepFaceLab, which would overwrite the weights."
            raise DamageError(self.site.path(DATA), "missing-state", cause, remedy)
        return inheriting(data_dat.read_state(Source.at(path)), self.default_options())

    def read_notes(self) -> Notes:
        path = current_path(self.site, _NOTES)
        return read_notes(Source.at(path)) if path else Notes()

    def read_summary(self) -> Summary:
        path = current_path(self.site, SUMMARY)
        return read_summary(Source.at(path)) if path else Summary()

    def default_options(self) -> dict[str, Any]:
        """DeepFaceLab takes an option that a model lacks from the model last created in the folder."""
        path = self.site.folder / f"{discovery.split_stem(self.site.stem)[1]}_default_options.dat"
        try:
            return data_dat.read_options(Source.at(path)) if path.is_file() else {}
        except DamageError as error:
            if error.code == "changed":
                raise
            log.warning("%s: %s. Options that the model lacks take their built-in defaults.", path, error.cause)
            return {}

    def temporaries(self) -> dict[str, Path]:
        """What DeepFaceLab wrote but did not get to rename, by the part, or `STATE`, that it was to become."""
        files = discovery.visible_files(self.site.folder)
        targets = {name.removesuffix(TEMPORARY): path for name, path in files.items() if name.endswith(TEMPORARY)}
        names = self._own([*files, *targets]) | {STATE: self.site.stem + DATA}
        return {part: targets[name] for part, name in names.items() if name in targets}

    def contents(self, checkpoint: Checkpoint) -> dict[str, Content]:
        self._require_findable(checkpoint.parts)
        stem = self.site.stem
        record = plain_record(checkpoint)
        notes = Notes(checkpoint.seed, checkpoint.metadata, data_dat.stored_iteration(checkpoint), training=record)
        extras = {key: value for key, value in checkpoint.extras.items() if key != RECORD_KEY}
        parts = checkpoint.map(lambda part, key, tensor: notes.recording(part.name, key, leras.storable(tensor))).parts
        contents: dict[str, Content] = {
            part_suffix(stem, name): partial(leras.write_part, part.tensors) for name, part in parts.items()
        }
        if checkpoint.family is None:
            return contents
        self._warn_of_other_defaults(checkpoint)
        contents[_NOTES] = notes.write  # after the parts, whose digests it gathers as they are written
        contents[SUMMARY] = partial(write_summary, checkpoint, stem)
        contents[DATA] = partial(data_dat.write_state, replace(checkpoint, extras=extras))
        return contents

    def _warn_of_other_defaults(self, checkpoint: Checkpoint) -> None:
        """Warn when a model first comes to a folder in which DeepFaceLab would not find the values it inherited."""
        inherited = inherited_options(checkpoint)
        if not inherited or self.site.path(DATA).exists():
            return
        defaults = self.default_options()
        if lost := [f"{name}={value}" for name, value in inherited.items() if defaults.get(name) != value]:
            log.warning(
                "%s: the model inherited %s from the folder it came from. ckpt goes on using that, but DeepFaceLab "
                "takes this folder's defaults. `ckpt edit --set` stores an option for both.",
                self.path,
                some_of(lost),
            )

    def _require_findable(self, parts: Iterable[str]) -> None:
        """A file that the next reading would overlook, or that Windows would take for another, is a lost part."""
        stem, seen = self.site.stem, set()
        for part in parts:
            if part not in self._own([stem + part_suffix(stem, part)]) or part.lower() in seen:
                raise InputError(
                    f"{self.path}: the part {part!r} cannot be a file of a model folder, whose names are ASCII "
                    "letters, digits and _, and differ in more than case. Keep this model as safetensors."
                )
            seen.add(part.lower())

    def _part_files(self) -> dict[str, Path]:
        files = discovery.visible_files(self.site.folder)
        return {part: files[name] for part, name in self._own(files).items()}

    def _own(self, names: Iterable[str]) -> dict[str, str]:
        """By part. A user's own part names are told by the model's `data.dat`, which may be lost."""
        stem = self.site.stem
        return discovery.group_by_model([*names, stem + DATA] if stem else [*names]).get(stem, {})


class ModelFolderWithTemporaries(ModelFolder):
    """Counts `.tmp` files among the model's own, so that a save keeps them in the history and clears them away."""

    def files(self) -> dict[str, Path]:
        paths = self.temporaries().values()
        return {path.name.removeprefix(self.site.stem): path for path in paths} | super().files()


def with_temporaries(location: Location) -> Location:
    return ModelFolderWithTemporaries(location.site) if type(location) is ModelFolder else location


def model_folders(path: Path) -> list[Location]:
    """By the folder, or by a model's `data.dat` or summary."""
    if path.is_dir():
        stems = list(discovery.group_by_model(discovery.visible_files(path)))
        # Loose parts, such as pretrained ones, count as a model only where there is no other.
        return [ModelFolder(Site(path, stem)) for stem in [stem for stem in stems if stem] or stems]
    return model_named_by(path) if path.is_file() else []


def model_named_by(path: Path) -> list[Location]:
    """The model whose `data.dat` or summary this is or was, if any."""
    suffixes = filter(path.name.endswith, (DATA, SUMMARY))
    return [ModelFolder(Site(path.parent, path.name.removesuffix(suffix))) for suffix in suffixes]
