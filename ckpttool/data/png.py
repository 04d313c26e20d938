"""A PNG's size, without decoding it."""

START = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"


def size(data: bytes) -> tuple[int, int]:
    """Width and height, which follow `START`."""
    width, height = (int.from_bytes(data[at : at + 4], "big") for at in (len(START), len(START) + 4))
    return width, height
