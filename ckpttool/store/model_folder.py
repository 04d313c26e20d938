"""A model as DeepFaceLab keeps it: several files, flat in a folder that it may share with others."""

import json
import logging
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ckpttool.checkpoint import Checkpoint
from ckpttool.errors import DamageError
from ckpttool.formats import data_dat, leras
from ckpttool.formats.source import Source
from ckpttool.formats.summary import write_summary
from ckpttool.store import discovery
from ckpttool.store.commit import current_path
from ckpttool.store.discovery import DATA, SUMMARY, part_suffix
from ckpttool.store.location import STATE, Location, Reading
from ckpttool.store.site import SIDECAR
from ckpttool.store.staging import Content, content_of

_NOTES = f"{SIDECAR}/state.json"
_NOTES_VERSION = 1

log = logging.getLogger(__name__)


class ModelFolder(Location):
    format = "leras"

    @property
    def path(self) -> Path:
        return self.site.folder

    def part_path(self, name: str) -> Path:
        return self.site.path(part_suffix(self.site.stem, name))

    def backups(self) -> list[Path]:
        return sorted(
            path for path in self.site.path("_autobackups").glob("*") if path.is_dir() and any(path.iterdir())
        )

    def files(self) -> dict[str, Path]:
        files = {part_suffix(self.site.stem, part): path for part, path in self._part_files().items()}
        return files | {suffix: path for suffix in (SUMMARY, _NOTES, DATA) if (path := current_path(self.site, suffix))}

    def read(self) -> Reading:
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
        return Reading(replace(state, parts=parts, name=name, family=family), damage)

    def read_state(self) -> Checkpoint:
        """All but the name, the family and the parts."""
        if not self.site.stem:
            return Checkpoint({})
        path = current_path(self.site, DATA)
        if path is None:
            cause = "the file is missing, and with it the model's options and iteration"
            remedy = "Restore it from a backup before DeepFaceLab runs, which would overwrite the weights."
            raise DamageError(self.site.path(DATA), "missing-state", cause, remedy)
        state = data_dat.read_state(Source.at(path))
        inherited = {key: value for key, value in self._default_options().items() if key not in state.options}
        return replace(state, options=state.options | inherited, **self._read_notes())

    def contents(self, checkpoint: Checkpoint) -> dict[str, Content]:
        stem = self.site.stem
        contents: dict[str, Content] = {
            part_suffix(stem, name): partial(leras.write_part, part.tensors) for name, part in checkpoint.parts.items()
        }
        if checkpoint.family is None:
            return contents
        if checkpoint.seed is not None or checkpoint.metadata:
            notes = {"version": _NOTES_VERSION, "seed": checkpoint.seed, "metadata": checkpoint.metadata}
            contents[_NOTES] = content_of(json.dumps(notes).encode())
        contents[SUMMARY] = partial(write_summary, checkpoint, stem)
        contents[DATA] = partial(data_dat.write_state, checkpoint)
        return contents

    def _part_files(self) -> dict[str, Path]:
        files = discovery.visible_files(self.site.folder)
        return {part: files[name] for part, name in discovery.group_by_model(files).get(self.site.stem, {}).items()}

    def _default_options(self) -> dict[str, Any]:
        """DeepFaceLab takes an option that a model lacks from the model last created in the folder."""
        path = self.site.folder / f"{discovery.split_stem(self.site.stem)[1]}_default_options.dat"
        try:
            return data_dat.read_options(Source.at(path)) if path.is_file() else {}
        except DamageError as error:
            log.warning("%s: %s. Options that the model lacks take their built-in defaults.", path, error.cause)
            return {}

    def _read_notes(self) -> dict[str, Any]:
        path = current_path(self.site, _NOTES)
        if path is None:
            return {}
        source = Source.at(path)
        try:
            notes = json.loads(source.read(0, source.size))
        except (ValueError, RecursionError):
            notes = None
        match notes:
            case {"seed": int() | None as seed, "metadata": dict(metadata)}:
                return {"seed": seed, "metadata": {key: str(value) for key, value in metadata.items()}}
        raise DamageError(path, "malformed", "the file is damaged", "Delete it; the model then gets a new seed.")
