"""A checkpoint in any registered format: a main file, and the companion files that are named after it."""

import re
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Self

from ckpttool.checkpoint import Checkpoint
from ckpttool.errors import DamageError
from ckpttool.formats import registry
from ckpttool.formats.format import Files, Format
from ckpttool.formats.leras import LERAS
from ckpttool.formats.signatures import unrecognised
from ckpttool.formats.source import Content, Source, list_folder, read_errors, read_only, real_path
from ckpttool.store.locations.location import Location, ReadResult
from ckpttool.store.locations.model_folder import ModelFolder
from ckpttool.store.transaction.commit import current_path, pending_changes
from ckpttool.store.transaction.prefix import Prefix


@dataclass(frozen=True)
class FileSet(Location):
    """The files that a `Format` reads and writes. The prefix's stem is the name of the main file."""

    link: Path | None = None
    """The symbolic link by which the user named the file. In Hugging Face's cache, the file's own name is a hash."""

    @classmethod
    def at(cls, path: Path, format: Format) -> Self:
        """Return the location of the checkpoint with this main file, whether it exists or not."""
        # A save must replace the file that a link leads to, not the link. Companions are found by the link's name.
        file, link = (real_path(path), path) if path.is_symlink() and not format.suffixes else (path, None)
        return cls(Prefix.of_file(file), link, format=format)

    @classmethod
    def find(cls, path: Path) -> list[Location]:
        """Ask each format in turn for the checkpoints at `path`. For a file that none claims, raise an error."""
        is_folder = path.is_dir()
        main_file = cache(lambda: None if is_folder else current_file(path))  # not needed if a format locates it
        for format in registry.FORMATS:
            if found := format.locate(path):
                return [cls.at(each, format) for each in found]
            if (main := main_file()) and format.recognises(Source.at(main)):
                return [cls.at(path, format)]
        if is_folder:
            return []
        raise unrecognised(Source.at(main_file() or path))

    @property
    def path(self) -> Path:
        return self.link or self.prefix.path("")

    def files(self) -> dict[str, Path]:
        pending = pending_changes(self.prefix) if self.format.write else {}
        suffixes = {""}
        if self.format.suffixes:
            stem, folder = self.prefix.stem, self.prefix.folder
            names = [path.name for path in list_folder(folder)] if folder.is_dir() else []
            suffixes = {name.removeprefix(stem) for name in names if name.startswith(stem)} | pending.keys()
        own = [suffix for suffix in suffixes if re.fullmatch(self.format.suffixes, suffix)]
        main_file_last = sorted(own, key=lambda suffix: (suffix == "", suffix))
        with read_errors(self.path):
            return {suffix: path for suffix in main_file_last if (path := current_path(self.prefix, suffix, pending))}

    def _read(self) -> ReadResult:
        # A read-only format has no staged files, so it is read by name, even in a folder that cannot be listed.
        return ReadResult(self.format.read(Files(self.path, self.files() if self.format.write else {})))

    def contents(self, checkpoint: Checkpoint) -> dict[str, Content]:
        if self.format.write is None:
            raise read_only(self.path, self.format.description)
        return self.format.write(checkpoint, self.path)

    def moved_to(self, prefix: Prefix) -> Self:
        return replace(self, prefix=prefix, link=None)

    def whole_model(self) -> Location:
        model = ModelFolder.owning(self.prefix.folder, self.path.name) if self.format is LERAS else None
        return model or self


def current_file(path: Path) -> Path | None:
    """Return where the file at `path` can be read, even if its save is committed but not yet in place."""
    try:
        return current_path(Prefix.of_file(real_path(path) if path.is_symlink() else path), "")
    except DamageError:
        # ckpt never saves a read-only format, so a damaged manifest beside such a file does not concern it.
        format = registry.format_by_content(Source.at(path)) if path.is_file() else None
        if format and format.write is None:
            return path
        raise
