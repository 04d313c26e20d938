"""The manifest of a commit: a JSON file that lists everything the commit changes, in the model and in its history."""

import io
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import xxhash

from ckpttool import limits
from ckpttool.errors import DamageCode, DamageError, InputError
from ckpttool.formats.bounds import load_json
from ckpttool.formats.source import Source, file_system, read_errors
from ckpttool.store.transaction import disk
from ckpttool.store.transaction.entry_folders import NAME
from ckpttool.store.transaction.prefix import BESIDE, Prefix, require_plain_names
from ckpttool.store.transaction.staging import MALFORMED, FileDigest, content_of, read_file_digests, write_durably

_VERSION, _RENAMING_VERSION, _BESIDE_VERSION = 1, 2, 3
_FINGERPRINT_BYTES = 1 << 16


@dataclass(frozen=True)
class FormerName:
    """The model that a rename replaces, and whose history moves to the new name."""

    stem: str
    files: dict[str, str | None]
    """The fingerprint of each of its files by suffix, in the order in which they are removed."""


@dataclass(frozen=True)
class Manifest:
    """Everything that one commit changes. The names of the fields are the keys in `commit.json`.

    Attributes:
        stem: The stem of the staged files. It differs from the model's if DeepFaceLab has renamed that since.
        files: The staged files by suffix, in the order in which they are moved into place.
        before: The fingerprint of each live file. Those that no staged file replaces are removed.
        adds: The new entries of the history: by the entry's folder name, the sidecar's folder that becomes it.
        drops: The ids of the entries to delete.
        former: The model's old name, if the commit renames it.
    """

    stem: str
    files: dict[str, FileDigest] = field(default_factory=dict)
    before: dict[str, str | None] = field(default_factory=dict)
    adds: dict[str, str] = field(default_factory=dict)
    drops: list[str] = field(default_factory=list)
    former: FormerName | None = None

    @property
    def last(self) -> str:
        """The suffix of the file that is moved into place last."""
        return next(reversed(self.files), "")

    @property
    def version(self) -> int:
        """The earliest version of the format that can describe this commit."""
        if any(suffix.startswith(BESIDE) for suffix in (*self.files, *self.before)):
            return _BESIDE_VERSION
        return _RENAMING_VERSION if self.former else _VERSION


def publish(prefix: Prefix, manifest: Manifest) -> None:
    """Write the manifest and rename it into place. That rename is the commit point."""
    disk.remove(draft_path(prefix))
    fields = {"version": manifest.version, **asdict(manifest)}
    write_durably(draft_path(prefix), content_of(json.dumps(fields).encode()))
    disk.replace(draft_path(prefix), prefix.manifest)


def withdraw(prefix: Prefix) -> None:
    """Remove the manifest of a finished commit."""
    # Without the sync, a power cut could bring the manifest back after its files have changed again.
    disk.remove_open(prefix.manifest, prefix.sidecar)
    disk.sync_folder(prefix.sidecar)


def is_published(prefix: Prefix) -> bool:
    """Return whether a commit has passed its commit point and is not yet finished."""
    return prefix.manifest.exists()


def draft_path(prefix: Prefix) -> Path:
    """Return the temporary file in which a manifest is written."""
    return prefix.sidecar / "commit.draft"


def read_manifest(prefix: Prefix) -> Manifest | None:
    """Read the published manifest, if there is one."""
    path = prefix.manifest
    with read_errors(path):
        try:
            with io.BufferedReader(file_system(path).open(path)) as stream:
                data = stream.read(limits.HEADER_BYTES + 1)
        except (FileNotFoundError, NotADirectoryError):
            return None
    try:
        if (fields := load_json(data))["version"] <= _BESIDE_VERSION:
            return _manifest_of(fields, prefix)
    except MALFORMED as error:
        raise interrupted_and_damaged(path, DamageCode.MALFORMED) from error
    raise InputError(f"{path}: a later ckpt was interrupted while it saved here. Upgrade ckpt.")


def _manifest_of(fields: Any, prefix: Prefix) -> Manifest:
    """Build a manifest from JSON, refusing any name that would lead outside the model's own files."""
    stem, before, adds = str(fields["stem"]), dict(**fields["before"]), dict(**fields["adds"])
    require_plain_names(stem, before)
    if not all(map(NAME.fullmatch, adds)) or not {*adds.values()} <= {prefix.staging.name, prefix.entry_draft.name}:
        raise ValueError(adds)
    if former := fields.get("former"):
        former = FormerName(str(former["stem"]), dict(**former["files"]))
        require_plain_names(former.stem, former.files)
    drops = list(map(str, fields["drops"]))
    manifest = Manifest(stem, read_file_digests(fields["files"], stem), before, adds, drops, former or None)
    if manifest.version == _BESIDE_VERSION > fields["version"]:
        raise ValueError(fields["version"])
    prefix.require_reachable([*manifest.files, *before, *(former.files if former else ())])
    return manifest


def interrupted_and_damaged(path: Path, code: DamageCode) -> DamageError:
    remedy = "Run `ckpt restore` on the model with last-good, which keeps what is left of that save."
    return DamageError(path, code, "this file of an interrupted save is damaged", remedy)


def fingerprint(path: Path) -> str | None:
    """Return a hash of a file's size and both its ends, or None if there is no file.

    It is cheap, and unlike a time stamp it survives copying. The ends of `data.dat` hold the iteration and losses.
    """
    if not path.is_file():
        return None
    source = Source.at(path)
    ends = [source.read(offset, _FINGERPRINT_BYTES) for offset in (0, max(0, source.size - _FINGERPRINT_BYTES))]
    return xxhash.xxh3_64_hexdigest(b"".join(ends), seed=source.size)
