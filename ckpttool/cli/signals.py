"""Ctrl-C, SIGTERM and a closed terminal."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK") if hasattr(signal, name)]


class Stopped(BaseException):
    """Unwinds a command, so that it tidies up before it exits with 128 + the signal's number."""

    def __init__(self, number: int) -> None:
        self.number = number


def stop_now(number: int) -> None:
    raise Stopped(number)


def die_on_stop_signal() -> None:
    """For a wait inside a library, during which Python's handlers cannot run."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)


@contextmanager
def on_stop_signal(handler: Callable[[int], None]) -> Iterator[None]:
    # `nohup` ignores SIGHUP, and means it.
    numbers = [each for each in _STOP_SIGNALS if each.name != "SIGHUP" or signal.getsignal(each) != signal.SIG_IGN]
    previous = {number: signal.signal(number, lambda received, _frame: handler(received)) for number in numbers}
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)
