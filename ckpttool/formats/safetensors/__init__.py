"""A checkpoint as standard safetensors. docs/formats.md gives the layout.

`SAFETENSORS` reads and writes one file. The store's `Shards` uses the other names for Hugging Face's sharded form.
`header` is the layout of a file and `index` that of shards. `document`, with `values` and `ties`, is ckpt's metadata.
"""

from functools import partial

from ckpttool import limits
from ckpttool.formats.format import Files, Format, Outline
from ckpttool.formats.safetensors.header import data_bytes
from ckpttool.formats.safetensors.index import index_bytes, is_index, read_index
from ckpttool.formats.safetensors.reader import read_safetensors, read_shards
from ckpttool.formats.safetensors.ties import dropped_names, with_dropped_restored, with_shared_dropped
from ckpttool.formats.safetensors.writer import require_metadata_keys, split, write_safetensors
from ckpttool.formats.signatures import is_safetensors

__all__ = [
    "SAFETENSORS",
    "data_bytes",
    "dropped_names",
    "index_bytes",
    "is_index",
    "read_index",
    "read_safetensors",
    "read_shards",
    "require_metadata_keys",
    "split",
    "with_dropped_restored",
    "with_shared_dropped",
    "write_safetensors",
]


def _outline(files: Files) -> Outline | None:
    source = files.source()
    length = source.size - data_bytes(source)
    return (
        Outline((source.size, hash(source.read(0, length))))
        if length <= min(source.size, limits.HEADER_BYTES)
        else None
    )


SAFETENSORS = Format(
    "safetensors",
    description="a safetensors file",
    endings=(".safetensors",),
    recognises=is_safetensors,
    read=lambda files: read_safetensors(files.source(), files.path.stem),
    outline=_outline,
    write=lambda checkpoint, _path: {"": partial(write_safetensors, checkpoint)},
)
