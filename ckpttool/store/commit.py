"""The atomic commit: after a crash at any moment, a site shows all of its old files or all of its new ones.

1. The new files are staged and synced.
2. A manifest of them is published by one rename. This is the commit point.
3. They replace the live files one by one, and the manifest is removed.

While a manifest stands, readers look through it (`pending_changes`) and the next writer finishes it (`recover`).
"""

import json
from collections.abc import Collection
from dataclasses import asdict, dataclass
from pathlib import Path

import xxhash

from ckpttool.errors import DamageError
from ckpttool.formats.source import Source, reading
from ckpttool.store import disk
from ckpttool.store.history import set_staging_aside
from ckpttool.store.site import Site
from ckpttool.store.staging import Receipt, content_of, write_durably

_MANIFEST = "commit.json"
_FINGERPRINT_BYTES = 1 << 16


@dataclass(frozen=True)
class Manifest:
    stem: str
    """The staged files keep this name when DeepFaceLab renames the model."""
    files: dict[str, Receipt]
    """By suffix, in the order of replacement."""
    removals: list[str]
    replaces: str | None
    """The fingerprint of the live file that is replaced last."""

    @property
    def last(self) -> str:
        return next(reversed(self.files), "")


def publish(site: Site, staged: dict[str, Receipt], removals: Collection[str]) -> Manifest:
    manifest = Manifest(site.stem, staged, list(removals), _fingerprint(site.path(list(staged)[-1])))
    draft = site.staging / f"{_MANIFEST}.draft"
    write_durably(draft, content_of(json.dumps(asdict(manifest)).encode()))
    disk.replace(draft, site.sidecar / _MANIFEST)
    return manifest


def apply(site: Site, manifest: Manifest) -> None:
    """Safe to repeat after an interruption."""
    disk.sync_folder(site.sidecar)
    for suffix in manifest.removals:
        disk.remove(site.path(suffix))
    for suffix, staged in _still_staged(site, manifest).items():
        if suffix == manifest.last:  # DeepFaceLab reads no manifest, so data.dat must not reach the disk first
            disk.sync_folder(site.folder)
        disk.replace(staged, site.path(suffix))
    disk.sync_folder(site.folder)
    disk.sync_folder(site.sidecar)
    _withdraw(site)
    disk.remove(site.staging)


def recover(site: Site) -> None:
    """Finish a committed save and discard an uncommitted one. The caller holds the lock."""
    manifest = _read_manifest(site)
    if manifest is None:
        disk.remove(site.staging)
    elif _is_overtaken(site, manifest):
        _withdraw(site)
        set_staging_aside(site, "overtaken")
    else:
        for suffix, staged in _still_staged(site, manifest).items():
            if not manifest.files[suffix].matches(staged):
                raise DamageError(staged, "checksum", "a file of an interrupted save is damaged", _start_over(site))
        apply(site, manifest)


def is_published(site: Site) -> bool:
    return (site.sidecar / _MANIFEST).exists()


def pending_changes(site: Site) -> dict[str, Path | None]:
    """By suffix, where a committed file still waits to be moved, or None for one that is to go."""
    manifest = _read_manifest(site)
    if manifest is None or _is_overtaken(site, manifest):
        return {}
    return {**dict.fromkeys(manifest.removals), **_still_staged(site, manifest)}


def current_path(site: Site, suffix: str) -> Path | None:
    """Where the site's file of this suffix is to be read, if it has one."""
    path = pending_changes(site).get(suffix, site.path(suffix))
    return path if path and path.is_file() else None


def _read_manifest(site: Site) -> Manifest | None:
    path = site.sidecar / _MANIFEST
    with reading(path):
        if not is_published(site):
            return None
        data = path.read_bytes()
    try:
        fields = json.loads(data)
        files = {suffix: Receipt(**receipt) for suffix, receipt in fields["files"].items()}
        return Manifest(str(fields["stem"]), files, [str(suffix) for suffix in fields["removals"]], fields["replaces"])
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise DamageError(
            path, "malformed", "the record of an interrupted save is damaged", _start_over(site)
        ) from error


def _still_staged(site: Site, manifest: Manifest) -> dict[str, Path]:
    staged = Site(site.staging, manifest.stem)
    return {suffix: staged.path(suffix) for suffix in manifest.files if staged.path(suffix).exists()}


def _is_overtaken(site: Site, manifest: Manifest) -> bool:
    """Whether another program saved the model after the crash. Finishing the old save would undo its work."""
    is_waiting = manifest.last in _still_staged(site, manifest)
    return is_waiting and _fingerprint(site.path(manifest.last)) not in (manifest.replaces, None)


def _fingerprint(path: Path) -> str | None:
    """Cheap, and unlike a time stamp it survives copying. Iteration and latest losses stand at a file's ends."""
    if not path.is_file():
        return None
    source = Source.at(path)
    ends = [source.read(offset, _FINGERPRINT_BYTES) for offset in (0, max(0, source.size - _FINGERPRINT_BYTES))]
    return xxhash.xxh3_64_hexdigest(b"".join(ends), seed=source.size)


def _withdraw(site: Site) -> None:
    # Durably, or after a power cut this manifest could vouch for the next save's half-written files.
    disk.remove(site.sidecar / _MANIFEST)
    disk.sync_folder(site.sidecar)


def _start_over(site: Site) -> str:
    return f"Restore the model from a backup or from {site.history}, then delete {site.sidecar / _MANIFEST}."
