"""The names of the history's folders, such as `s7-snapshot`: an id that is never given out twice, and a reason."""

import re
from collections.abc import Collection, Iterable, Iterator
from itertools import count
from pathlib import Path

from ckpttool.store import disk
from ckpttool.store.site import Site

ID = re.compile(r"s[1-9][0-9]{0,17}")
NAME = re.compile(rf"{ID.pattern}-[a-z]+")


def id_of(name: str) -> str:
    return name.partition("-")[0]


def in_order(ids: Iterable[str]) -> list[str]:
    return sorted(ids, key=_number)


def folders(site: Site) -> dict[str, Path]:
    """By id, oldest first. The last may be empty; see `drop`."""
    found = {id_of(path.name): path for path in site.history.glob("s*") if NAME.fullmatch(path.name) and path.is_dir()}
    return {each: found[each] for each in in_order(found)}


def unused(site: Site) -> Iterator[str]:
    return (f"s{number}" for number in count(max(map(_number, folders(site)), default=0) + 1))


def drop(site: Site, ids: Collection[str]) -> None:
    """The newest folder stays behind empty, so that its id never comes to mean another state."""
    for age, (each, folder) in enumerate(reversed(folders(site).items())):
        if each in ids and age == 0 and not disk.is_link(folder):
            for child in sorted(folder.iterdir()):
                disk.remove_open(child, site.sidecar)
            disk.sync_folder(folder)
        elif each in ids or (age > 0 and not any(folder.iterdir())):
            disk.remove_open(folder, site.sidecar)
    disk.sync_folder(site.history)


def _number(entry_id: str) -> int:
    return int(entry_id[1:])
