"""Reading single keys from the terminal, without Enter and without echo. A keyboard belongs to one thread."""

import os
import re
import signal
import sys
import time
from contextlib import suppress
from typing import Any

_STDIN, _STDERR = 0, 2


def _belongs_to_us(descriptor: int) -> bool:
    """Return whether a descriptor is a terminal that this process may use now, unlike a background job's."""
    if sys.platform == "win32":
        return os.isatty(descriptor)
    try:
        return os.tcgetpgrp(descriptor) == os.getpgrp()
    except OSError:  # no terminal, a closed one, or another session's, as for a worker that torchrun started
        return False


def is_in_foreground() -> bool:
    """Return whether stderr is a terminal in which this process is the foreground job."""
    return _belongs_to_us(_STDERR)


if sys.platform == "win32":
    import msvcrt

    class Keyboard:
        """The console's keys. Windows needs no change of mode for that, so there is nothing to restore."""

        is_listening = False

        def listen(self) -> None:
            """Start to take keys, if stdin is the console."""
            if not self.is_listening and _belongs_to_us(_STDIN):
                self.is_listening = True
                self._typed()  # it was meant for the shell

        def release(self) -> None:
            self.is_listening = False

        def read(self, seconds: float) -> str:
            """Wait for some time, and return the keys that were pressed."""
            time.sleep(seconds)
            return self._typed() if self.is_listening else ""

        def job_signal(self, keys: str) -> int | None:
            """Return None, as Windows has no job control."""
            return None

        def _typed(self) -> str:
            keys = ""
            while msvcrt.kbhit():
                key = msvcrt.getwch()
                if key in "\0\xe0":  # a key such as Delete or Page Down, whose second code is a letter
                    msvcrt.getwch()
                else:
                    keys += key
            return keys

else:
    import select
    import termios

    _LOCAL_FLAGS, _INPUT_FLAGS, _CHARACTERS = 3, 0, 6  # indices into a terminal's mode
    _JOB_SIGNALS = {termios.VSUSP: signal.SIGTSTP, termios.VQUIT: signal.SIGQUIT}
    # What keys such as the arrows and F4 send, or any key with Alt. These end in a letter.
    _ESCAPE_SEQUENCE = re.compile(r"\x1b(\[\[?[0-?]*[ -/]*[@-~]|O?[ -~])?")

    class Keyboard:
        """The terminal's keys.

        Ctrl-Z and Ctrl-\\ arrive as keys too, so that the terminal can be put in order before their signals are sent.
        A signal handler could not do that in time, since Python runs it only once the step in progress has ended.
        """

        def __init__(self) -> None:
            self._original: list[Any] | None = None

        @property
        def is_listening(self) -> bool:
            return self._original is not None

        def listen(self) -> None:
            """Start to take keys, if stdin is this job's terminal. Call it again at intervals.

            A shell resets the terminal whenever a job is stopped, which another program can do unnoticed.
            """
            # Otherwise the system would stop the process if it were moved to the background at the wrong moment.
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTIN, signal.SIGTTOU])
            if not _belongs_to_us(_STDIN):
                return
            with suppress(termios.error):
                mode = termios.tcgetattr(_STDIN)
                if not mode[_LOCAL_FLAGS] & termios.ICANON:  # it is set already, or a pager is reading keys
                    return
                self._original = termios.tcgetattr(_STDIN)
                mode[_LOCAL_FLAGS] &= ~(termios.ICANON | termios.ECHO)
                mode[_INPUT_FLAGS] &= ~termios.IXON  # Ctrl-S, pressed to save, would block the output and so the run
                for index in _JOB_SIGNALS:
                    mode[_CHARACTERS][index] = os.fpathconf(_STDIN, "PC_VDISABLE")
                mode[_CHARACTERS][termios.VMIN] = mode[_CHARACTERS][termios.VTIME] = 0  # a read never waits
                termios.tcsetattr(_STDIN, termios.TCSANOW, mode)
                termios.tcflush(_STDIN, termios.TCIFLUSH)  # what was typed so far was meant for the shell

        def release(self) -> None:
            """Put the terminal's mode back, unless the shell has taken the terminal and done so."""
            original, self._original = self._original, None
            if original and _belongs_to_us(_STDIN):
                with suppress(termios.error):
                    termios.tcsetattr(_STDIN, termios.TCSANOW, original)

        def read(self, seconds: float) -> str:
            """Wait at most some time for keys, and return them."""
            with suppress(OSError):
                if self.is_listening:
                    if not select.select([_STDIN], [], [], seconds)[0]:
                        return ""
                    if typed := os.read(_STDIN, 4096):
                        return _ESCAPE_SEQUENCE.sub("", typed.decode("latin-1"))
            time.sleep(seconds)
            return ""

        def job_signal(self, keys: str) -> int | None:
            """Return the signal that one of these keys would have sent to the job, if any."""
            sent = (
                number
                for index, number in _JOB_SIGNALS.items()
                if self._original and self._original[_CHARACTERS][index].decode("latin-1") in keys.replace("\0", "")
            )
            return next(sent, None)
