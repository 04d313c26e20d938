"""A checkpoint as one standard safetensors file. docs/formats.md gives the layout."""

from ckpttool.formats.safetensors.reader import read_safetensors
from ckpttool.formats.safetensors.writer import write_safetensors

__all__ = ["read_safetensors", "write_safetensors"]
