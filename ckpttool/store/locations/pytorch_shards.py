"""A PyTorch checkpoint in Hugging Face's sharded form: `NAME-00001-of-00003.bin` and a JSON index."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ckpttool import limits
from ckpttool.checkpoint import Checkpoint, Omitted, Part
from ckpttool.errors import DamageCode, DamageError
from ckpttool.formats.bounds import require_at_most, within_limits
from ckpttool.formats.format import Files, Format
from ckpttool.formats.pytorch import PYTORCH
from ckpttool.formats.safetensors import read_index
from ckpttool.formats.source import Content, Source, read_only, require_shards
from ckpttool.store.locations.location import Location, ReadResult
from ckpttool.store.transaction.commit import visible_files
from ckpttool.store.transaction.prefix import BESIDE, Prefix
from ckpttool.tensor import Tensor
from ckpttool.text import some_of

# A name may carry a variant, as in NAME.bin.index.fp16.json and NAME.fp16-00001-of-00002.bin.
_INDEX_NAME = re.compile(r"(.+)\.bin\.index(\.\w+)?\.json", re.DOTALL)


@dataclass(frozen=True)
class PyTorchShards(Location):
    """The shards and their index, which ckpt only reads. The prefix's stem is the name of the index."""

    format: Format = field(default=PYTORCH, kw_only=True)

    @classmethod
    def find(cls, path: Path) -> list[Location]:
        """Return the sharded checkpoint whose index `path` is."""
        is_index = _INDEX_NAME.fullmatch(path.name) and not path.is_dir()
        return [cls(Prefix.of_file(path))] if is_index else []

    @property
    def path(self) -> Path:
        return self.prefix.path("")

    def files(self) -> dict[str, Path]:
        files, index = visible_files(self.prefix.folder), self.prefix.stem
        shards = {BESIDE + name: files[name] for name in shard_names(index, files)}
        return shards | ({"": files[index]} if index in files else {})

    def _read(self) -> ReadResult:
        return ReadResult(read_pytorch_shards(self.path, visible_files(self.prefix.folder)))

    def contents(self, checkpoint: Checkpoint) -> dict[str, Content]:
        raise read_only(self.path, "shards of .bin files")


def shard_names(index: str, files: Mapping[str, Path]) -> list[str]:
    """Return the files that are named as shards of this index. A save deletes them, and an index may list any file."""
    match = _INDEX_NAME.fullmatch(index)
    assert match
    stem, variant = map(re.escape, match.groups(""))
    pattern = re.compile(rf"{stem}({variant}-\d+-of-\d+|-\d+-of-\d+{variant})\.bin")
    return sorted(filter(pattern.fullmatch, files))


def read_pytorch(source: Source) -> Checkpoint:
    """Read a file that must be PyTorch's, and say what it is if it is not."""
    return PYTORCH.read(Files(source.path, {}))


def read_pytorch_shards(path: Path, files: Mapping[str, Path]) -> Checkpoint:
    """Read the shards of the index at `path` as one part. `files` says where each file of its folder can be read."""
    index = read_index(Source.at(files.get(path.name, path)))
    sources = require_shards([files.get(name, path.with_name(name)) for name in index.shards], path)
    tensors: dict[str, Tensor] = {}
    omitted: list[Omitted] = []
    imported: list[str] = []
    unused: list[Tensor] = []
    for name, source in zip(index.shards, sources, strict=True):
        shard = read_pytorch(source)
        own = {key: tensor for part in shard.parts.values() for key, tensor in part.tensors.items()}
        tensors |= {key: tensor for key, tensor in own.items() if index.shard_of.get(key, name) == name}
        omitted += shard.omitted
        imported += shard.globals
        unused += shard.unused
        with within_limits(source):
            require_at_most(len(tensors) + len(omitted), limits.TENSORS, "tensors")
    if missing := sorted(index.shard_of.keys() - tensors.keys() - {each.key for each in omitted}):
        cause = f"it lacks {some_of(missing)}, which the index lists"
        raise DamageError(path.with_name(index.shard_of[missing[0]]), DamageCode.MISSING_TENSOR, cause)
    part = Part(path.name.partition(".bin.index")[0], tensors, path=path)
    return Checkpoint(
        {part.name: part}, omitted=tuple(omitted), globals=tuple(dict.fromkeys(imported)), unused=tuple(unused)
    )
