"""Whether DeepFaceLab is in the middle of a save.

It takes no lock. It writes the summary first, then each file as a `.tmp` that it renames, and `data.dat` last.
"""

from ckpttool.errors import DamageError
from ckpttool.store.discovery import DATA, SUMMARY
from ckpttool.store.location import Location
from ckpttool.store.model_folder import ModelFolder

Stamps = dict[str, tuple[int, int]]


def is_finished(location: Location, stamps: Stamps, earlier: Stamps) -> bool:
    """`earlier` is of the last finished save. Opens files only in doubt: on Windows that could break the save."""
    if not isinstance(location, ModelFolder):
        return True
    if DATA not in stamps or stamps[DATA] == earlier.get(DATA):
        return False
    _, finished = stamps[DATA]
    if any(path.stat().st_mtime_ns >= finished for path in location.temporaries().values()):
        return False
    if SUMMARY not in stamps or stamps[SUMMARY][1] < finished:
        return True
    # The next save has begun, or the disk's clock is coarse, or the folder is a copy.
    try:
        announced = location.read_summary().iteration
        return stamps[SUMMARY][0] > 0 and announced in (None, location.read_state().iteration)
    except DamageError as error:
        return error.code != "changed"


def has_begun_again(location: Location, stamps: Stamps) -> bool:
    """Cheap enough to ask after every megabyte."""
    if SUMMARY not in stamps:
        return False
    status = location.site.path(SUMMARY).stat()
    return (status.st_size, status.st_mtime_ns) != stamps[SUMMARY]
