"""Asking the run that holds a model's lock for a snapshot, from another process.

While a run trains, its sidecar has the folder `requests`. To ask, a process puts NAME.ask there, with the label.
The run deletes that file when it has seen it, and later writes NAME.answer, with the new entry's id or an error.
Files need no port and no token, and admit exactly those who may write to the model anyway.
"""

import json
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from ckpttool.errors import CkptError, WorkError
from ckpttool.store.history import Entry, list_entries
from ckpttool.store.locations.location import Location
from ckpttool.store.plain_files import unwritable, write_atomically
from ckpttool.store.transaction import disk
from ckpttool.store.transaction.recovery import BusyError, locked

_POLL_SECONDS = 0.25
_PATIENCE_SECONDS = 30  # for a run to see a request, and not to serve it
_LAST_ANSWERS_POLLS = 8  # how long a run that has ended leaves its answers to be read
_MAX_BYTES = 1 << 16

_answered_here: ContextVar[Path | None] = ContextVar("answered_here", default=None)


def takes_requests(location: Location) -> bool:
    """Return whether the holder of the lock is a run that can be waited for. Its own `Observer` would wait for ever."""
    return location.prefix.requests.is_dir() and not (
        (own := _answered_here.get()) and own.exists() and own.samefile(location.prefix.requests)
    )


def request_snapshot(location: Location, label: str | None) -> Entry | None:
    """Ask the run for a snapshot, and wait for it. Return None if the run ends first.

    Raises:
        WorkError: If the run does not see the request, or cannot serve it.
    """
    ask = location.prefix.requests / f"{secrets.token_hex(8)}.ask"
    answer, deadline = ask.with_suffix(".answer"), time.monotonic() + _PATIENCE_SECONDS
    try:
        write_atomically(ask, json.dumps({"label": label}).encode())
    except CkptError:
        if location.prefix.requests.is_dir():
            raise
    try:
        while not (reply := _read(answer)):
            with suppress(BusyError), locked(location.prefix):
                return None
            if time.monotonic() > deadline and ask.exists():
                raise WorkError(f"{location.path}: the run that trains it does not answer. If it is paused, resume it.")
            time.sleep(_POLL_SECONDS)
    finally:
        for path in (ask, answer):
            with suppress(OSError):
                disk.remove(path)
    if entry := next((each for each in list_entries(location) if each.id == reply.get("id")), None):
        return entry
    raise WorkError(f"{location.path}: the run that trains it took no snapshot. {reply.get('error', '')}")


@contextmanager
def answering_requests(location: Location, take_snapshot: Callable[[str | None], Future[Entry]]) -> Iterator[None]:
    """Pass each request to `take_snapshot` during a block, in another thread. The caller holds the lock."""
    folder, is_over = location.prefix.requests, threading.Event()
    pending: dict[Path, Future[Entry]] = {}

    def look() -> None:
        for ask in folder.glob("*.ask"):
            label = _read(ask).get("label", False)
            if isinstance(label, str | None):  # otherwise try again: a virus scanner may have the file open
                disk.remove(ask)
                pending[ask.with_suffix(".answer")] = take_snapshot(label)
        for answer in [path for path, request in pending.items() if request.done()]:
            error = pending[answer].exception()
            reply = {"error": str(error)} if error else {"id": pending[answer].result().id}
            write_atomically(answer, json.dumps(reply).encode())
            del pending[answer]

    def keep_looking() -> None:
        is_last = False
        while not is_last:
            is_last = is_over.wait(_POLL_SECONDS)
            with suppress(OSError, CkptError):  # if the disk is failing, the run's next save reports that
                look()

    try:
        disk.add_folder(folder)
    except OSError as error:  # a disk that refuses this would refuse the first save too
        raise unwritable(location.path, error) from error
    thread, token = threading.Thread(target=keep_looking, name="requests", daemon=True), _answered_here.set(folder)
    thread.start()
    try:
        yield
    finally:
        _answered_here.reset(token)
        is_over.set()
        thread.join()
        with suppress(OSError):
            for _ in range(_LAST_ANSWERS_POLLS):
                if any(folder.glob("*.answer")):
                    time.sleep(_POLL_SECONDS)
        disk.remove_if_empty(folder)  # or else the next writer removes it


def _read(path: Path) -> dict[str, Any]:
    """Return a request or an answer. It is empty if the file is missing or malformed."""
    try:
        with path.open("rb") as file:
            content = json.loads(file.read(_MAX_BYTES))
    except (OSError, ValueError, RecursionError):
        return {}
    return content if isinstance(content, dict) else {}
