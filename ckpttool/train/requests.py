"""Requests that any thread makes, and that the thread that trains takes between two steps."""

import threading
from collections.abc import Hashable
from concurrent.futures import Future
from typing import Generic, TypeVar

from ckpttool.errors import WorkError

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")

_MAX_WAITING = 16


class Requests(Generic[K, T]):
    """A short queue of requests, each with a future for its outcome. Equal requests that wait share one future."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waiting: dict[K, Future[T]] = {}
        self._refusal: str | None = None

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def add(self, request: K) -> Future[T]:
        """Queue a request. Its future fails at once if the queue is closed or full."""
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()  # so that one caller who gives up cannot cancel it for the others
        with self._lock:
            is_full = len(self._waiting) >= _MAX_WAITING and request not in self._waiting
            if not (self._refusal or is_full):
                return self._waiting.setdefault(request, future)
            future.set_exception(WorkError(self._refusal or "Too many requests are waiting. Try again in a moment."))
        return future

    def waiting(self) -> list[K]:
        """Return the requests, oldest first."""
        with self._lock:
            return list(self._waiting)

    def take(self, request: K) -> Future[T]:
        """Remove a request from the queue. The caller must complete its future."""
        with self._lock:
            return self._waiting.pop(request)

    def take_all(self) -> dict[K, Future[T]]:
        return {request: self.take(request) for request in self.waiting()}

    def refuse_waiting(self, reason: str) -> None:
        for future in self.take_all().values():
            future.set_exception(WorkError(reason))

    def open(self) -> None:
        self._refusal = None

    def close(self, reason: str) -> None:
        """Refuse the waiting requests, and all others until `open`."""
        with self._lock:
            self._refusal = reason
        self.refuse_waiting(reason)
