"""The live view of a run in the terminal, and the keys that steer the run."""

import os
import sys
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, Self

from rich.live import Live

from ckpttool.cli.keyboard import Keyboard, is_in_foreground
from ckpttool.cli.terminal import err, notify
from ckpttool.cli.views.dashboard import Dashboard
from ckpttool.train.control import RunControl

_KEYS = {"s": "save", "b": "snapshot", "q": "save and stop"}
_POLL_SECONDS = 0.1
_REDRAW_SECONDS = 1  # drawing holds the GIL, for which PyTorch's steps wait
_MAX_KEYS_AT_ONCE = 3  # more are pasted text


class LiveView:
    """Draws a run's `Dashboard` and reads keys in a thread of its own, while the command is in the foreground.

    So it answers during a long step, and follows the job to the background and back. Use it as a context manager.
    """

    def __init__(self, control: RunControl) -> None:
        self._control, self._keyboard = control, Keyboard()
        self._thread, self._is_over = threading.Thread(target=self._run, name="view", daemon=True), threading.Event()
        self._live: Live | None = None
        self._drawn_at = 0.0
        self._asked: set[Future[Any]] = set()

    @property
    def is_visible(self) -> bool:
        """Whether the terminal can show the view at this moment."""
        return self._thread.is_alive() and is_in_foreground()

    def __enter__(self) -> Self:
        if err.is_interactive:
            self._thread.start()
        return self

    def __exit__(self, *_error: object) -> None:
        self._is_over.set()
        if self._thread.is_alive():
            self._thread.join()

    def _run(self) -> None:
        with suppress(OSError):  # the terminal is gone
            try:
                while not self._is_over.is_set():
                    if is_in_foreground():
                        self._show()
                    else:
                        self._hide()
                    self._obey(self._keyboard.read(_POLL_SECONDS))
            finally:
                self._hide()

    def _show(self) -> None:
        self._keyboard.listen()
        if self._live is None:
            # rich would otherwise send what a user's family prints to stderr, even if stdout goes to a file.
            self._live = Live(console=err, auto_refresh=False, transient=True, redirect_stdout=sys.stdout.isatty())
            self._live.start()
            err.show_cursor()  # or it would stay hidden if the process were killed
        if time.monotonic() >= self._drawn_at + _REDRAW_SECONDS:
            keys = _KEYS if self._keyboard.is_listening else {"Ctrl-C": _KEYS["q"]}
            dashboard = Dashboard(self._control.status(), self._control.history(), keys, bool(self._asked))
            self._live.update(dashboard, refresh=True)
            self._drawn_at = time.monotonic()

    def _hide(self) -> None:
        self._keyboard.release()
        live, self._live, self._drawn_at = self._live, None, 0
        if live:
            live.stop()

    def _obey(self, keys: str) -> None:
        if sys.platform != "win32" and (number := self._keyboard.job_signal(keys)):
            self._hide()
            os.killpg(0, number)
            time.sleep(_POLL_SECONDS)  # another thread may get the signal, and this one must not draw meanwhile
            return
        for key in keys.lower() if len(keys) <= _MAX_KEYS_AT_ONCE else ():
            if key == "q":
                self._control.stop()
            elif key in _KEYS:
                self._follow(self._control.save() if key == "s" else self._control.snapshot())
            self._drawn_at = 0

    def _follow(self, request: Future[Any]) -> None:
        """Show a request as waiting, and report it if it fails. The run itself reports a save or a snapshot."""

        def finished(_: object) -> None:
            self._asked.discard(request)
            self._drawn_at = 0
            if error := request.exception():
                notify("Note", error, "yellow")

        if request not in self._asked:
            self._asked.add(request)
            request.add_done_callback(finished)
