"""How much main memory this process can still take."""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_MEMBERSHIP = Path("/proc/self/cgroup")
_GROUPS = Path("/sys/fs/cgroup")
# By controller, which is unnamed in version 2: the file with the limit, and the usage without file cache.
_VERSIONS = {"": ("memory.max", "anon"), "memory": ("memory.limit_in_bytes", "total_rss")}


def has_room_for(nbytes: int) -> bool:
    """Whether a copy of that size fits, with half as much to spare."""
    import psutil

    return 1.5 * nbytes < min(psutil.virtual_memory().available, min(_room_in_groups(), default=math.inf))


def _room_in_groups() -> Iterator[int]:
    """Containers, Slurm and systemd set limits of their own, on the process's control group or one above it."""
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controller, name = line.split(":", 2)
        group = Path(name.lstrip("/"))
        for each in (group, *group.parents) if controller in _VERSIONS else ():
            folder, (limit, usage) = _GROUPS / controller / each, _VERSIONS[controller]
            with suppress(OSError, ValueError, KeyError):  # not visible from here, or no limit
                statistics = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                yield int((folder / limit).read_text()) - int(statistics[usage])
