"""Reading one whole save while a trainer goes on saving.

A reader takes no lock, so it can never delay a save. It looks at the files before and after reading their structure,
and starts over if they changed. Inside `holding_files`, the tensors then stay readable however often they are replaced.
"""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from typing import TypeVar

from ckpttool.errors import DamageError, InputError
from ckpttool.formats.source import holding_tentatively
from ckpttool.formats.zips import ZipPath
from ckpttool.store.site import Site

T = TypeVar("T")

_PATIENCE_SECONDS = 120
_LOOKS = 4
_MODEL_ENDINGS = (".npy", ".dat", "_summary.txt", ".tmp", ".safetensors", ".json")


def undisturbed(site: Site, read: Callable[[], T], is_unfinished: Callable[[T], bool] = lambda _result: False) -> T:
    """Call `read` until no save at `site` overlaps it, and return its result or raise its error.

    `is_unfinished` says of a result that another program is in the middle of the save that it shows.
    """
    deadline = time.monotonic() + _PATIENCE_SECONDS
    for attempt in count():
        before = _observe(site)
        with holding_tentatively() as let_go:
            try:
                result = read()
                if not is_unfinished(result) and _observe(site) == before:
                    return result
            except InputError:
                if _observe(site) == before:
                    raise
            let_go()
        if time.monotonic() > deadline:
            break
        time.sleep(min(0.005 * attempt, 0.2))
    cause = "it was saved again during each attempt to read it"
    raise DamageError(site.folder / site.stem, "changed", cause, "Let its writer finish, then try again.")


def retried(look: Callable[[], T]) -> T:
    """Take a quick `look` at a few files, and again if a trainer replaced or moved one just as it was opened."""
    for _ in range(_LOOKS - 1):
        try:
            return look()
        except InputError as error:
            if not (isinstance(error.__cause__, OSError) or getattr(error, "code", None) == "changed"):
                raise
    return look()


def seconds_since_change(site: Site) -> float:
    """Return the age of the newest of a site's files."""
    newest = max((stamp[1] for stamp in _observe(site).values() if stamp), default=0)
    return abs(time.time() - newest / 1e9)


def _observe(site: Site) -> dict[str, tuple[int, ...]]:
    """Return what any step of a save changes: each file's size, time and identity, and the names in the history."""
    if isinstance(site.folder, ZipPath):
        return {}
    seen: dict[str, tuple[int, ...]] = {}
    for folder, prefix in ((site.folder, site.stem), (site.sidecar, "")):
        with suppress(OSError), os.scandir(folder) as entries:
            for entry in entries:
                if entry.name == prefix or (entry.name.startswith(prefix) and entry.name.endswith(_MODEL_ENDINGS)):
                    with suppress(OSError):
                        status = entry.stat()
                        seen[entry.path] = (status.st_size, status.st_mtime_ns, status.st_ino)
    with suppress(OSError):
        seen |= dict.fromkeys(os.listdir(site.history), ())  # noqa: PTH208
    return seen
