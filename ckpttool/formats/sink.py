"""Where a format writes its bytes."""

from typing import Protocol


class Sink(Protocol):
    def write(self, data: bytes | memoryview, /) -> None: ...

    def reserve_head(self, size: int, /) -> None:
        """Before any write: leave room for a header that is known only at the end."""

    def write_head(self, data: bytes, /) -> None:
        """After the last write: fill that room."""
