"""Checkpoints that are one file."""

from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Self

from ckpttool.checkpoint import Checkpoint
from ckpttool.errors import InputError
from ckpttool.formats import leras
from ckpttool.formats.detect import Format, detect
from ckpttool.formats.file_format import FileFormat
from ckpttool.formats.registry import format_of
from ckpttool.formats.safetensors import read_safetensors, write_safetensors
from ckpttool.formats.source import Source
from ckpttool.store.commit import current_path
from ckpttool.store.discovery import part_name
from ckpttool.store.location import Location, Reading
from ckpttool.store.read_only import ReadOnly
from ckpttool.store.site import Site
from ckpttool.store.staging import Content


@dataclass(frozen=True)
class SingleFile(Location):
    link: Path | None = None
    """The link by which the file was named. In Hugging Face's cache, the file's own name is a hash."""

    @classmethod
    def at(cls, path: Path, **fields: Any) -> Self:
        # Saving must replace the file that a link leads to, not the link.
        file, link = (path.resolve(), path) if path.is_symlink() else (path, None)
        return cls(Site.of_file(file), link, **fields)

    @property
    def path(self) -> Path:
        return self.link or self.site.path("")

    def files(self) -> dict[str, Path]:
        path = current_path(self.site, "")
        return {"": path} if path else {}

    def source(self) -> Source:
        return Source.at(self.files().get("", self.path))


class WeightFile(SingleFile):
    format = "leras"

    def _read(self) -> Reading:
        part = leras.read_part(self.source(), part_name(self.path.name))
        return Reading(Checkpoint({part.name: part}))

    def contents(self, checkpoint: Checkpoint) -> dict[str, Content]:
        if not checkpoint.is_lone_part:
            remedy = (
                "Add --no-optimizer, or write safetensors" if checkpoint.has_one_namespace else "Give a folder instead"
            )
            raise InputError(f"{self.path}: a .npy file holds one part, not a whole model. {remedy}.")
        [part] = checkpoint.parts.values()
        return {"": partial(leras.write_part, part.tensors)}


class SafetensorsFile(SingleFile):
    format = "safetensors"

    def _read(self) -> Reading:
        return Reading(read_safetensors(self.source(), self.path.stem))

    def contents(self, checkpoint: Checkpoint) -> dict[str, Content]:
        return {"": partial(write_safetensors, checkpoint)}


@dataclass(frozen=True)
class RegisteredFile(ReadOnly, SingleFile):
    """In one of the formats of `formats.registry`."""

    file_format: FileFormat = field(kw_only=True)

    @property
    def format(self) -> Format:
        return self.file_format.name

    @property
    def kind(self) -> str:
        return self.file_format.kind

    def _read(self) -> Reading:
        return Reading(self.file_format.read(self.source()))


def registered_file(path: Path) -> list[Location]:
    file_format = format_of(Source.at(path)) if path.is_file() else None
    return [RegisteredFile.at(path, file_format=file_format)] if file_format else []


def writable_file(path: Path) -> list[Location]:
    """A weight file or safetensors. For any other file, an error says what it is."""
    if path.is_dir():
        return []
    file = WeightFile.at(path)
    return [file if detect(file.source()) == "leras" else SafetensorsFile.at(path)]
