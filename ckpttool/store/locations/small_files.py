"""Choosing the files that a converted copy of a Hugging Face folder gets beside its new weights."""

import logging
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path

from ckpttool import limits
from ckpttool.errors import InputError
from ckpttool.formats.hugging_face import BLOBS, MODEL_FILES, MODULES, WEIGHT_FILES, cached_repository, module_folders
from ckpttool.formats.source import Source, list_folder, read_errors, real_path
from ckpttool.store.transaction.commit import pending_changes, visible_files
from ckpttool.store.transaction.entry_folders import RECORD_FILE
from ckpttool.store.transaction.prefix import BESIDE, SIDECAR, Prefix
from ckpttool.text import some_of

log = logging.getLogger(__name__)


def small_files(prefix: Prefix, weights: Collection[Path]) -> list[str]:
    """Return the paths of the files to copy, relative to the folder, and log a notice of those that are left out.

    Args:
        prefix: The model's prefix.
        weights: The files of the weights that are being converted.

    Raises:
        InputError: If there are too many, or `modules.json` is damaged.
    """
    folder, listing = prefix.folder, visible_files(prefix.folder)
    home, stores = real_path(folder), {real_path(path).parent for path in weights}
    if repository := cached_repository(home):
        stores.add(real_path(repository / BLOBS))

    def is_own(path: Path) -> bool:
        """A cloned folder may link to any file of its user, which a copy would give away. The hub's cache links too."""
        real = real_path(path)
        return real.is_relative_to(home) or real.parent in stores

    # A save that is committed but not yet in place may have files for subfolders that do not exist yet.
    names = [prefix.name(suffix) for suffix in pending_changes(prefix) if suffix.count(BESIDE) > 1]
    left_out: list[str] = []
    with read_errors(folder):
        for name, path in sorted(listing.items()):
            if not (name.startswith(".") or name == RECORD_FILE or path in weights):
                is_wanted = bool(MODEL_FILES.fullmatch(name)) or _is_small(path)
                (names if is_wanted and is_own(path) else left_out).append(name)
        modules = module_folders(Source.at(listing[MODULES])) if MODULES in listing else set()
        for subfolder in sorted(filter(_is_plain_folder, list_folder(folder))):
            files = list(islice(_files_under(subfolder), limits.COMPANIONS + 1))
            is_wanted = subfolder.name in modules or all(map(_is_small, files))
            if is_wanted and len(files) <= limits.COMPANIONS and all(map(is_own, files)):
                names += [path.relative_to(folder).as_posix() for path in files]
            else:
                left_out.append(f"{subfolder.name}/")
    if len(names) > limits.COMPANIONS:
        raise InputError(
            f"{folder}: it has more than {limits.COMPANIONS:,} small files to copy. "
            "Move the model to a folder of its own, or give a file name to convert just the weights."
        )
    if left_out:
        log.warning("Not copied, as other weights, large files or links: %s.", some_of(left_out, 10))
    return list(dict.fromkeys(names))


def _is_small(path: Path) -> bool:
    return path.stat().st_size <= limits.COMPANION_BYTES and not WEIGHT_FILES.fullmatch(path.name)


def _is_plain_folder(path: Path) -> bool:
    is_skipped = path.name.startswith(".") or path.name.endswith((SIDECAR, "__pycache__"))
    return path.is_dir() and not is_skipped and not path.is_symlink()


def _files_under(folder: Path) -> Iterator[Path]:
    for path in sorted(list_folder(folder)):
        if _is_plain_folder(path):
            yield from _files_under(path)
        elif path.is_file() and not path.name.startswith("."):
            yield path
