"""The paths of one checkpoint's files and of ckpt's sidecar folder, and the checks on their names."""

import os
import unicodedata
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path, PurePosixPath

from ckpttool.errors import InputError
from ckpttool.formats.source import file_system, real_path, unencodable
from ckpttool.windows import long_path

SIDECAR = "_ckpt"
BESIDE = "/"
"""Starts a suffix that is a whole path in the folder, for a file that is not named after the stem: `/config.json`."""
PREVIEW = f"{SIDECAR}/preview.png"
# What belongs to a model besides the files that a save writes. The last three are DeepFaceLab's.
MOVED_ON_RENAME = (f"{SIDECAR}/history", "_autobackups", "_history", "_model.dfm")
# The longest path inside the sidecar, as in /history/s123456-interrupted/STEM_ckpt/state.json, with a margin.
_DEEPEST_IN_SIDECAR = 90


@dataclass(frozen=True)
class Prefix:
    """A folder and a stem. A checkpoint's files are those named `stem` plus a suffix.

    The stem `tiny_SAEHD` has suffixes like `_encoder.npy`, while `model.safetensors` has only the empty suffix.
    Everything else that ckpt stores is in the sidecar folder, `STEM_ckpt`. With that name, DeepFaceLab's own rename
    moves it along with the model.
    """

    folder: Path
    stem: str

    @classmethod
    def of_file(cls, path: Path) -> "Prefix":
        return cls(path.parent, path.name)

    @cached_property
    def sidecar(self) -> Path:
        path = self.path(SIDECAR)
        return path if file_system(path).is_archive else long_path(path, len(self.stem) + _DEEPEST_IN_SIDECAR)

    @cached_property
    def manifest(self) -> Path:
        return self.sidecar / "commit.json"

    @cached_property
    def staging(self) -> Path:
        """The folder in which new files are written before a commit."""
        return self.sidecar / "staging"

    @property
    def entry_draft(self) -> Path:
        """The folder in which the history's next entry is put together."""
        return self.sidecar / "keeping"

    @property
    def requests(self) -> Path:
        """The folder through which a training run is asked for snapshots."""
        return self.sidecar / "requests"

    @property
    def history(self) -> Path:
        return self.sidecar / "history"

    def within(self, folder: Path) -> "Prefix":
        """Return the same stem in another folder."""
        return Prefix(folder, self.stem)

    def path(self, suffix: str) -> Path:
        """Return the path of the file with this suffix.

        Suffixes come from files, so they are checked. They may lead into the sidecar, as `_ckpt/state.json` does,
        but never out of the folder, nor to anything hidden such as `.git`.
        """
        if suffix.startswith(BESIDE):
            if f"{BESIDE}." in suffix:
                raise InputError(f"{self.folder}: {suffix!r} is hidden, or outside the folder. Use a plain name.")
            return self.folder.joinpath(*map(self._checked, suffix.split(BESIDE)[1:]))
        if suffix.startswith(f"{SIDECAR}/"):
            return self.sidecar / self._checked(suffix.removeprefix(f"{SIDECAR}/"))
        return self.folder / self._checked(self.stem + suffix)

    def name(self, suffix: str) -> str:
        """Return the path of the file with this suffix, relative to the folder and with forward slashes."""
        return suffix.removeprefix(BESIDE) if suffix.startswith(BESIDE) else self.stem + suffix

    def subfolders(self, suffixes: Iterable[str]) -> list[Path]:
        """Return the folders that lie between the prefix's own and these files, outermost first."""
        names = (PurePosixPath(suffix) for suffix in suffixes if suffix.startswith(BESIDE))
        return [self.path(str(folder)) for folder in sorted({each for name in names for each in name.parents[:-1]})]

    def require_reachable(self, suffixes: Collection[str]) -> None:
        """Refuse files that a commit could not put in place, or only by writing through a link to another folder."""
        for folder in self.subfolders(suffixes):
            if folder.is_file() or real_path(folder).parent != real_path(folder.parent) or folder.is_symlink():
                raise InputError(f"{folder}: this is a file or a link, but a folder is to be written. Move it away.")
        for path in (self.path(suffix) for suffix in suffixes if suffix.startswith(BESIDE)):
            if path.is_dir():
                raise InputError(f"{path}: this is a folder, but a file is to be written. Move it away.")

    def _checked(self, name: str) -> str:
        if not _is_plain(name):
            raise InputError(f"{self.folder}: {name!r} is not a plain file name. Use a name without separators.")
        return name

    def require_storable(self) -> None:
        """Refuse a name that no file on this system can have."""
        try:
            os.fsencode(self.sidecar)
        except UnicodeEncodeError as error:
            raise unencodable(self.folder / self.stem, error) from error
        if os.name == "nt" and (forbidden := sorted({*self.stem} & {*'<>:"|?*'})):
            raise InputError(
                f"{self.folder / self.stem}: Windows allows no {forbidden[0]} in a file name. "
                "Choose another name. `ckpt edit --rename` changes a model's."
            )

    def owns(self, path: Path) -> bool:
        """Return whether `path` may be one of the checkpoint's files, or lies in its sidecar."""
        real, folder = real_path(path), real_path(self.folder)
        is_beside = real.parent == folder and real.name.startswith(self.stem)
        return is_beside or real.is_relative_to(real_path(self.sidecar))

    def is_same(self, other: "Prefix") -> bool:
        """Return whether both name the same files, after following links."""
        return self.stem == other.stem and real_path(self.folder) == real_path(other.folder)


@lru_cache
def _is_plain(name: str) -> bool:
    return name not in ("", "..") and Path(name).name == name and "\0" not in name


def require_plain_names(stem: str, suffixes: Iterable[str]) -> None:
    """Refuse names from a file that would lead out of their folder."""
    for suffix in (SIDECAR, *suffixes):
        Prefix(Path(), stem).path(suffix)


def composed(name: str) -> str:
    """Return a name in Unicode's NFC form. macOS stores accents decomposed, while keyboards type them composed."""
    return unicodedata.normalize("NFC", name)


def as_listed(path: Path) -> Path:
    """Return a file's path, spelt as its folder lists it. Any other path is returned as it is.

    On Windows and macOS a file also opens under a name that differs in case. But a model's files are grouped by the
    names in the listing, so that spelling is the one that counts.
    """
    with suppress(OSError):  # a file can be readable in a folder that is not
        names = [each.name for each in path.parent.iterdir()] if path.is_file() else []
        if path.name not in names:
            wanted = composed(path.name).casefold()
            return next((path.with_name(name) for name in names if composed(name).casefold() == wanted), path)
    return path


def refuse_other_spelling(target: Path) -> None:
    """Refuse to write `target` if that would silently replace a file whose name differs only in case or accents."""
    if (listed := as_listed(target)).name != target.name:
        raise InputError(
            f"{listed}: on this disk, writing {target.name} would replace this file. "
            "Spell the name as it is there, or choose another name or folder."
        )
