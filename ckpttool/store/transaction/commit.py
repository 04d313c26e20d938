"""The atomic commit: after a crash at any moment, a checkpoint shows all of its old state or all of its new one.

1. The new files are written to a staging folder and synced. So is any entry that the history is to gain.
2. A manifest that lists them is published by one rename. This is the commit point.
3. The staged files replace the live ones, one by one. Then the history is changed, and the manifest is removed.

If a crash leaves a manifest behind, readers follow it to the staged files (`current_path`, `visible_files`), and the
next writer repeats step 3 (`recovery.py`).
"""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path

from ckpttool.errors import InputError
from ckpttool.formats.source import list_folder, read_errors
from ckpttool.store.transaction import disk, entry_folders
from ckpttool.store.transaction.manifest import (
    FormerName,
    Manifest,
    draft_path,
    fingerprint,
    publish,
    read_manifest,
    withdraw,
)
from ckpttool.store.transaction.prefix import MOVED_ON_RENAME, PREVIEW, SIDECAR, Prefix


def commit(prefix: Prefix, manifest: Manifest) -> None:
    """Publish a manifest whose files are already staged, and carry it out."""
    publish(prefix, manifest)
    apply(prefix, manifest)


def apply(prefix: Prefix, manifest: Manifest) -> None:
    """Carry out a published manifest, and remove it. This is safe to repeat after an interruption."""
    disk.sync_folder(prefix.sidecar)
    if manifest.files or manifest.before:
        _replace_files(prefix, manifest)
    if manifest.former:
        _remove_former_name(prefix, manifest.former)
    if manifest.adds or manifest.drops:
        _change_history(prefix, manifest)
    withdraw(prefix)
    discard_drafts(prefix)


def discard_drafts(prefix: Prefix) -> None:
    """Delete everything in the sidecar that was being prepared for a commit."""
    for draft in (prefix.staging, prefix.entry_draft, draft_path(prefix)):
        disk.remove(draft)
    disk.remove_displaced(prefix.sidecar)


def pending_manifest(prefix: Prefix) -> Manifest | None:
    """Return the manifest of a save that is committed but not finished, unless another program has saved since."""
    manifest = read_manifest(prefix)
    return None if manifest is None or is_superseded(prefix, manifest) else manifest


def pending_changes(prefix: Prefix) -> dict[str, Path | None]:
    """Return what an unfinished commit has yet to do, by suffix: a staged file to move, or None for one to remove."""
    manifest = pending_manifest(prefix)
    return _changes(prefix, manifest) if manifest else {}


def _pending_files(prefix: Prefix) -> dict[str, Path | None]:
    """Return the `pending_changes` by file name, including the files that a rename has yet to remove."""
    if (manifest := pending_manifest(prefix)) is None:
        return {}
    files = {prefix.name(suffix): path for suffix, path in _changes(prefix, manifest).items()}
    if former := manifest.former:
        files |= dict.fromkeys(former.stem + suffix for suffix in _former_files_to_remove(prefix, former))
    return files


def visible_files(folder: Path) -> dict[str, Path]:
    """Return a folder's files by name, as they will be once every committed save in it is finished."""
    entries = list_folder(folder)
    with read_errors(folder):
        files: dict[str, Path | None] = {path.name: path for path in entries if path.is_file()}
    for stem in (path.name.removesuffix(SIDECAR) for path in entries if path.name.endswith(SIDECAR)):
        files |= _pending_files(Prefix(folder, stem))
    return {name: path for name, path in files.items() if path and "/" not in name}


def current_path(prefix: Prefix, suffix: str, pending: Mapping[str, Path | None] | None = None) -> Path | None:
    """Return where the file with this suffix can be read, staged or live, or None if there is none."""
    live = prefix.path(suffix)
    staged = (pending_changes(prefix) if pending is None else pending).get(suffix, live)
    # The writer may have moved it into place by now.
    return staged and next((path for path in (staged, live) if path.is_file()), None)


def still_staged(prefix: Prefix, manifest: Manifest) -> dict[str, Path]:
    """Return the manifest's files that have not yet been moved into place, by suffix."""
    staged = Prefix(prefix.staging, manifest.stem)
    return {suffix: path for suffix in manifest.files if (path := staged.path(suffix)).exists()}


def is_superseded(prefix: Prefix, manifest: Manifest) -> bool:
    """Return whether another program has saved the model since the crash. Finishing the commit would undo that."""
    waiting = still_staged(prefix, manifest).get(manifest.last)
    if waiting is None:
        return False
    try:
        known = (None, manifest.before.get(manifest.last), fingerprint(waiting))
        return fingerprint(prefix.path(manifest.last)) not in known and waiting.exists()
    except InputError:
        if waiting.exists():
            raise
        return False  # the writer has just moved it into place


def _changes(prefix: Prefix, manifest: Manifest) -> dict[str, Path | None]:
    return {**dict.fromkeys(_still_to_remove(prefix, manifest)), **still_staged(prefix, manifest)}


def _replace_files(prefix: Prefix, manifest: Manifest) -> None:
    # DeepFaceLab knows nothing of manifests, so the order matters. The new data.dat must not reach the disk before
    # the files that it needs, and a file that only the old data.dat needs must not be removed before it.
    subfolders = prefix.subfolders(manifest.files)
    for folder in subfolders:
        disk.make_folder(folder)
    for suffix, staged in still_staged(prefix, manifest).items():
        if suffix == manifest.last:
            for folder in (prefix.sidecar, *subfolders, prefix.folder):
                disk.sync_folder(folder)
        with _ignoring_open_preview(suffix):
            disk.replace_open(staged, prefix.path(suffix), prefix.sidecar)
    disk.sync_folder(prefix.folder)
    removals = _still_to_remove(prefix, manifest)
    for suffix in removals:
        with _ignoring_open_preview(suffix):
            disk.remove_open(prefix.path(suffix), prefix.sidecar)
    for folder in sorted({prefix.path(suffix).parent for suffix in removals}):
        disk.sync_folder(folder)


def _ignoring_open_preview(suffix: str) -> AbstractContextManager[None]:
    """Ignore a failure to change the preview picture, which a viewer on Windows may hold open."""
    return suppress(PermissionError) if suffix == PREVIEW else nullcontext()


def _still_to_remove(prefix: Prefix, manifest: Manifest) -> list[str]:
    """Return the old files that the save has no replacement for, unless another program has rewritten them since."""
    unreplaced = {suffix: old for suffix, old in manifest.before.items() if suffix not in manifest.files}
    return [suffix for suffix, old in unreplaced.items() if old and fingerprint(prefix.path(suffix)) == old]


def _remove_former_name(prefix: Prefix, former: FormerName) -> None:
    """Finish a rename: move the history and the backups to the new name, and remove the old name's files."""
    old = Prefix(prefix.folder, former.stem)
    for suffix in MOVED_ON_RENAME:
        if old.path(suffix).exists() and not prefix.path(suffix).exists():
            disk.replace(old.path(suffix), prefix.path(suffix))
    for suffix in _former_files_to_remove(prefix, former):
        with _ignoring_open_preview(suffix):
            disk.remove_open(old.path(suffix), prefix.sidecar)
    for folder in (prefix.sidecar, old.sidecar, prefix.folder):
        if folder.is_dir():
            disk.sync_folder(folder)
    disk.remove_if_empty(old.sidecar)


def _former_files_to_remove(prefix: Prefix, former: FormerName) -> list[str]:
    """Return the old name's remaining files, or none if another program has since saved a model under that name."""
    old = Prefix(prefix.folder, former.stem)
    present = {suffix: found for suffix in former.files if (found := fingerprint(old.path(suffix)))}
    return list(present) if present.items() <= former.files.items() else []


def _change_history(prefix: Prefix, manifest: Manifest) -> None:
    disk.make_folder(prefix.history)
    for name, draft in manifest.adds.items():
        if (prefix.sidecar / draft).exists() and not (prefix.history / name).exists():
            disk.replace(prefix.sidecar / draft, prefix.history / name)
    entry_folders.drop(prefix, manifest.drops)
