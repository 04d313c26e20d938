"""A checkpoint as standard safetensors: one file, or Hugging Face's shards. docs/formats.md gives the layout."""

from ckpttool.formats.safetensors.header import data_bytes
from ckpttool.formats.safetensors.index import index_bytes, is_index, read_index
from ckpttool.formats.safetensors.reader import read_safetensors, read_shards
from ckpttool.formats.safetensors.writer import split, write_safetensors

__all__ = [
    "data_bytes",
    "index_bytes",
    "is_index",
    "read_index",
    "read_safetensors",
    "read_shards",
    "split",
    "write_safetensors",
]
