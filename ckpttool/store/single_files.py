"""Checkpoints that are one file."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

from ckpttool.checkpoint import Checkpoint
from ckpttool.errors import InputError
from ckpttool.formats import leras
from ckpttool.formats.safetensors import read_safetensors, write_safetensors
from ckpttool.formats.source import Source
from ckpttool.store.commit import current_path
from ckpttool.store.discovery import part_name
from ckpttool.store.location import Location, Reading
from ckpttool.store.site import Site
from ckpttool.store.staging import Content


@dataclass(frozen=True)
class SingleFile(Location):
    link: Path | None = None
    """The link by which the file was named. In Hugging Face's cache, the file's own name is a hash."""

    @classmethod
    def at(cls, path: Path) -> Self:
        # Saving must replace the file that a link leads to, not the link.
        return cls(Site.of_file(path.resolve()), path) if path.is_symlink() else cls(Site.of_file(path))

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

    def read(self) -> Reading:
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

    def read(self) -> Reading:
        return Reading(read_safetensors(self.source(), self.path.stem))

    def contents(self, checkpoint: Checkpoint) -> dict[str, Content]:
        return {"": partial(write_safetensors, checkpoint)}
