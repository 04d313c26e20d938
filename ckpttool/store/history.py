"""Earlier states of a checkpoint. Each entry is a folder with a whole copy, which any command can open."""

import time
from itertools import count
from pathlib import Path

from ckpttool.store import disk
from ckpttool.store.site import Site


def set_staging_aside(site: Site, reason: str) -> Path:
    """Turn the staged files into an entry. One rename does it, so an entry is never half there."""
    disk.make_folder(site.history)
    stamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
    candidates = (site.history / f"{stamp}-{number}-{reason}" for number in count(1))
    entry = next(candidate for candidate in candidates if not candidate.exists())
    disk.replace(site.staging, entry)
    disk.sync_folder(site.history)
    return entry


def entries(site: Site) -> list[Path]:
    """Oldest first."""
    return sorted(path for path in site.history.glob("*") if path.is_dir())
