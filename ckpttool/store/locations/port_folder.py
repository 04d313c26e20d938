"""A model of one of DeepFaceLab's PyTorch ports: an ordinary `data.dat`, and a `.pth` file for each part."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path

from ckpttool.checkpoint import Checkpoint
from ckpttool.errors import DamageError
from ckpttool.families.dfl.files import STOCK_STEM
from ckpttool.formats.format import Files, Format
from ckpttool.formats.leras import LERAS
from ckpttool.formats.leras.file_names import DATA, group_by_model
from ckpttool.formats.leras.weights import is_optimizer
from ckpttool.formats.pytorch import PYTORCH
from ckpttool.formats.signatures import is_pickle
from ckpttool.formats.source import Source
from ckpttool.store.locations.location import Location, ReadResult
from ckpttool.store.locations.model_folder import ModelFolder, models_in
from ckpttool.store.transaction.commit import visible_files
from ckpttool.store.transaction.prefix import Prefix

_ENDING = ".pth"
_PORT = replace(PYTORCH, description="a model of a PyTorch port", write=None)


@dataclass(frozen=True)
class PortFolder(ModelFolder):
    """One such model in a folder. ckpt only reads it."""

    format: Format = field(default=_PORT, kw_only=True)

    @classmethod
    def find(cls, path: Path) -> list[Location]:
        """Return what `ModelFolder.find` does, with each model that has only .pth files as a `PortFolder`."""
        found = ModelFolder.find(path)
        if not found:
            return []
        folder = path if path.is_dir() else path.parent
        ports = {stem for stem in _ports_in(folder) if not models_in(folder).get(stem)}
        return [cls(each.prefix) if each.prefix.stem in ports else each for each in found]

    @classmethod
    def find_without_state(cls, path: Path) -> list[Location]:
        """Return the ports in a folder that have lost their `data.dat`, and are known only by their .pth files."""
        stems = _ports_in(path) if path.is_dir() else {}
        return [cls(Prefix(path, stem)) for stem in sorted(stems) if stem not in models_in(path)]

    @property
    def needs_model_flag(self) -> bool:
        return len(self.find(self.path) + self.find_without_state(self.path)) > 1

    def part_path(self, name: str) -> Path:
        return self.prefix.path(f"_{name}{_ENDING}")

    def files(self) -> dict[str, Path]:
        return {f"_{name}{_ENDING}": self.part_path(name) for name in self._part_names()} | super().files()

    def _part_names(self) -> list[str]:
        return _ports_in(self.path).get(self.prefix.stem, [])

    def _read(self) -> ReadResult:
        state = super()._read()
        model, damage = state.checkpoint, dict(state.damage)
        for name in self._part_names():
            try:
                model = _with_file(model, self.part_path(name), name)
            except DamageError as error:
                damage[name] = error
        return ReadResult(model, damage)


def _with_file(model: Checkpoint, path: Path, name: str) -> Checkpoint:
    """Add a part's file to a model. Whatever parts the file would have by itself, they become one."""
    # A port may also keep DeepFaceLab's pickle of arrays under the new ending.
    stored = (LERAS if is_pickle(Source.at(path)) else PYTORCH).read(Files(path, {}))
    parts = dict(model.parts)
    if first := next(iter(stored.parts.values()), None):
        if not stored.is_lone_part:
            tensors = {f"{each.name}.{key}": t for each in stored.parts.values() for key, t in each.tensors.items()}
            first = replace(first, tensors=tensors, roles={}, nesting=None)
        parts[name] = replace(first, name=name, role="optimizer" if is_optimizer(name, first.tensors) else "weights")
    omitted = (replace(each, key=f"{name}/{each.key}") for each in stored.omitted)
    return replace(
        model,
        parts=parts,
        omitted=(*model.omitted, *omitted),
        globals=tuple(sorted({*model.globals, *stored.globals})),
        unused=model.unused + stored.unused,
    )


def _ports_in(folder: Path) -> dict[str, list[str]]:
    """Return the parts that have .pth files, by stem. Other programs, too, write files like `vae_encoder.pth`."""
    names = visible_files(folder)
    as_leras = [name.removesuffix(_ENDING) + ".npy" for name in names if name.endswith(_ENDING)]
    models = group_by_model([*as_leras, *(name for name in names if name.endswith(DATA))]) if as_leras else {}
    is_known = {stem: stem + DATA in names or re.fullmatch(STOCK_STEM, stem) for stem in models}
    return {stem: list(parts) for stem, parts in models.items() if stem and parts and is_known[stem]}
