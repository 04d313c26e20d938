"""The list of all formats. Every command, and the choices of `convert --to`, come from it."""

from pathlib import Path

from ckpttool.formats.format import Format
from ckpttool.formats.keras import KERAS
from ckpttool.formats.leras import LERAS
from ckpttool.formats.npz import NPZ
from ckpttool.formats.onnx import ONNX
from ckpttool.formats.pytorch import DISTRIBUTED, PYTORCH
from ckpttool.formats.safetensors import SAFETENSORS
from ckpttool.formats.source import Source
from ckpttool.formats.tensorflow import TENSORFLOW

# The first format that claims a file gets it.
FORMATS: list[Format] = [DISTRIBUTED, PYTORCH, NPZ, TENSORFLOW, SAFETENSORS, LERAS, KERAS, ONNX]


def writable_formats() -> dict[str, Format]:
    """Return the formats that ckpt writes, by name."""
    return {each.name: each for each in FORMATS if each.write}


def format_by_content(source: Source) -> Format | None:
    """Return the format that recognises this file, if any does."""
    return next((each for each in FORMATS if each.recognises(source)), None)


def format_by_ending(path: Path, *, writable: bool = False) -> Format | None:
    """Return the format that a file name suggests. With `writable`, only one that ckpt writes."""
    formats = writable_formats().values() if writable else FORMATS
    return next((each for each in formats if path.suffix.lower() in each.endings), None)


def known_endings() -> tuple[str, ...]:
    """Return the file name endings of all formats."""
    return tuple(ending for each in FORMATS for ending in each.endings)


def format_title(name: str) -> str:
    """Return a format's name as people should read it."""
    return next((each.title for each in FORMATS if each.name == name and each.title), name)
