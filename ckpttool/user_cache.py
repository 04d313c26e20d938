"""Small JSON files in the user's cache folder: what ckpt knows on one machine only, and can do without."""

import json
import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

_DIGEST_BYTES = 16

log = logging.getLogger(__name__)


def name_for(path: Path) -> str:
    """Return a name for the file that holds what is known about an absolute path."""
    return xxhash.xxh3_64_hexdigest(os.fsencode(path))


@dataclass(frozen=True)
class UserCache:
    """One folder of the cache, which only its user can read.

    Attributes:
        name: The folder's name.
        version: Files that were written with another version count as missing.
        max_files: Beyond this many files, the oldest are deleted.
    """

    name: str
    version: bytes
    max_files: int

    def load(self, name: str) -> dict[str, Any]:
        """Return a file's content, or an empty dict if it is missing, unreadable or damaged."""
        try:
            content = (self._folder() / name).read_bytes()
        except (OSError, RuntimeError):  # RuntimeError: the user has no home folder
            return {}
        checksum, text = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
        return dict(json.loads(text)) if checksum == xxhash.xxh3_128_digest(self.version + text) else {}

    def store(self, name: str, content: dict[str, Any]) -> None:
        """Write a file, if that is possible.

        No lock is needed: an interrupted or overlapping write fails the checksum when it is loaded.
        """
        text = json.dumps(content).encode()
        try:
            folder = self._folder()
            folder.mkdir(0o700, parents=True, exist_ok=True)
            (folder / name).write_bytes(xxhash.xxh3_128_digest(self.version + text) + text)
            for path in sorted(folder.iterdir(), key=lambda path: path.stat().st_mtime_ns)[: -self.max_files]:
                path.unlink()
        except (OSError, RuntimeError) as error:
            log.debug("The cache of %s cannot be written: %s", self.name, error)

    def _folder(self) -> Path:
        # PyTorch and Hugging Face also keep their caches under ~/.cache on every system.
        return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "ckpt", self.name).expanduser()
