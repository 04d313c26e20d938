"""Opening files on Windows as other systems do: without blocking their writers, and whatever a path's length."""

import os
import sys
from pathlib import Path

_MAX_PATH = 260
_EXTENDED = "\\\\?\\"

if sys.platform == "win32":
    import ctypes
    import msvcrt
    from ctypes import wintypes

    _GENERIC_READ, _SHARE_READ_WRITE_DELETE, _OPEN_EXISTING = 0x80000000, 7, 3
    _create_file = ctypes.WinDLL("kernel32", use_last_error=True).CreateFileW
    _create_file.restype = wintypes.HANDLE
    _create_file.argtypes = (
        *(wintypes.LPCWSTR, wintypes.DWORD, wintypes.DWORD, wintypes.LPVOID),
        *(wintypes.DWORD, wintypes.DWORD, wintypes.HANDLE),
    )

    def open_shared(path: str | os.PathLike[str], flags: int) -> int:
        """Open a file for reading so that other programs may still delete or rename it. An `opener` for `open`."""
        handle = _create_file(os.fspath(path), _GENERIC_READ, _SHARE_READ_WRITE_DELETE, None, _OPEN_EXISTING, 0, None)
        if handle == wintypes.HANDLE(-1).value:
            raise ctypes.WinError(ctypes.get_last_error())
        return msvcrt.open_osfhandle(handle, os.O_RDONLY | os.O_NOINHERIT)

else:
    open_shared = os.open


def with_room(folder: Path, characters: int) -> Path:
    """Return `folder` in a form to which that many characters can be added.

    Unless a policy that is off by default lifts it, Windows refuses a path of 260, except in the extended form.
    """
    if sys.platform != "win32" or str(folder).startswith(_EXTENDED):
        return folder
    absolute = os.path.abspath(folder)  # noqa: PTH100 (the extended form allows no "..")
    if len(absolute) + characters < _MAX_PATH:
        return folder
    return Path(f"{_EXTENDED}UNC{absolute[1:]}" if absolute.startswith("\\\\") else _EXTENDED + absolute)
