"""A folder that Hugging Face's `from_pretrained` loads, or a Trainer's `checkpoint-N`, as one checkpoint.

The weights are safetensors or `.bin`, in one file or in shards. Their *companions* are the files that go with them:
the config, the tokenizer, and a Trainer's optimizer and state. A save writes weights and companions in one commit.
"""

import logging
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar, Self

from ckpttool.checkpoint import Checkpoint
from ckpttool.errors import DamageError, InputError
from ckpttool.formats import hugging_face as hf
from ckpttool.formats.hugging_face import CONFIG, OPTIMIZER, TRAINER_STATE
from ckpttool.formats.pytorch import PYTORCH
from ckpttool.formats.safetensors import SAFETENSORS
from ckpttool.formats.source import Content, Source, real_path
from ckpttool.store.locations.file_set import FileSet
from ckpttool.store.locations.location import STATE, Location, ReadResult
from ckpttool.store.locations.pytorch_shards import read_pytorch, read_pytorch_shards, shard_names
from ckpttool.store.locations.shards import Shards
from ckpttool.store.locations.small_files import small_files
from ckpttool.store.transaction.commit import current_path, pending_changes, visible_files
from ckpttool.store.transaction.prefix import BESIDE, Prefix
from ckpttool.store.transaction.staging import content_of, copy_of
from ckpttool.text import some_of

OPTIMIZER_PART = "optimizer"

_WEIGHTS_NAME = re.compile(r"(\w+)(\.\w+)?\.(safetensors|bin)(\.index(\.\w+)?\.json)?")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class HuggingFaceFolder(Location):
    """The weights and their companions. The prefix is that of `Shards`, so the two share a lock and a history.

    Its files are the weights in both formats, the companions that `MODEL_FILES` names, and those in `companions`.
    Nothing else in the folder is ever replaced or removed.

    Attributes:
        companions: The paths, relative to the folder, of the files that a save copies. By default, those that it has.
        source: The folder from which they are copied, if it is another.
        shard_bytes: As in `Shards`.
        dtype: The type to which the weights have been cast, for the config.
        is_named_by_folder: Whether a user gave the folder as a destination, or else its weights' file. None for a
            folder that was found.
        skips_damage: Whether a Trainer's optimizer or state is left out if it cannot be read.
    """

    companions: tuple[str, ...] | None = None
    source: Prefix | None = None
    shard_bytes: int | None = None
    dtype: str | None = None
    is_named_by_folder: bool | None = None
    skips_damage: bool = False

    has_optimizer_aside: ClassVar[bool] = True

    @classmethod
    def at(cls, prefix: Prefix) -> Self:
        """Return the location, in the format that `from_pretrained` would take: safetensors if there are any."""
        location = cls(prefix, format=SAFETENSORS)
        is_pytorch = not location._has_safetensors() and location._pytorch_files(location._listing())
        return replace(location, format=PYTORCH) if is_pytorch else location

    @classmethod
    def of(cls, folder: Path) -> Self | None:
        """Return the folder's model, if its weights have a standard name. Safetensors that lie alone do not count."""
        if not folder.is_dir():
            return None
        files = visible_files(folder)
        for stem in hf.PYTORCH_STEMS:
            location = cls(Prefix(folder, stem), format=SAFETENSORS)
            has_pytorch = bool(location._pytorch_files(files))
            if location._has_safetensors() and (has_pytorch or location.is_marked):
                return location
            if has_pytorch:
                return replace(location, format=PYTORCH)
        return None

    @classmethod
    def find(cls, path: Path) -> list[Location]:
        """Return a folder's model if it is safetensors, and any under other names, such as a variant's."""
        if (location := cls.of(path)) is None or location.format is not SAFETENSORS:
            return []
        found = Shards.find(path)
        own = {location.weights_path.name, *map(location.prefix.name, location._shards.files())}
        merged: list[Location] = [location if each.path.name in own else each for each in found]
        if merged.count(location) > 1:  # one file and shards, either of which may be the newer
            return found
        return merged if location in merged else [location, *merged]

    @classmethod
    def find_pytorch(cls, path: Path) -> list[Location]:
        """Return a folder's model if it is stored only as `.bin`."""
        location = cls.of(path)
        return [location] if location and location.format is PYTORCH else []

    @classmethod
    def named_by(cls, file: Path, *, or_variant: bool = False) -> Self | None:
        """Return the location whose weights or index have this name, whether any file exists or not.

        With `or_variant`, a name such as `model.fp16.safetensors` counts too.
        """
        if (match := _WEIGHTS_NAME.fullmatch(file.name)) is None or ((match[2] or match[5]) and not or_variant):
            return None
        stems = (stem for stem, other in hf.PYTORCH_STEMS.items() if match[1] == (other if match[3] == "bin" else stem))
        return next((cls.at(Prefix(file.parent, stem)) for stem in stems), None)

    @classmethod
    def around(cls, location: Location) -> "HuggingFaceFolder | None":
        """Return the folder that `location` is, or whose config goes with the weights at `location`."""
        if isinstance(location, cls):
            return location
        folder = cls.named_by(location.path, or_variant=True)
        return folder if folder and folder.is_marked else None

    # Names and paths

    @property
    def path(self) -> Path:
        is_folder = self.is_of_trainer if self.is_named_by_folder is None else self.is_named_by_folder
        return self.prefix.folder if is_folder else self.weights_path

    @property
    def full_name(self) -> str:
        return self.weights_path.name

    @property
    def weights_path(self) -> Path:
        """The file with the weights, or the index of their shards."""
        if self.format is SAFETENSORS:
            return self._shards.replacement() or self._shards.path
        whole, index = self._pytorch_names
        return self.prefix.folder / (whole if whole in self._listing() else index)

    @property
    def is_marked(self) -> bool:
        """Whether the folder has a config or a Trainer's state."""
        return not self._listing().keys().isdisjoint(hf.MARKERS)

    @property
    def is_of_trainer(self) -> bool:
        """Whether a Trainer saved the folder."""
        return any(current_path(self.prefix, BESIDE + name) for name in (TRAINER_STATE, OPTIMIZER))

    @property
    def state_path(self) -> Path:
        return self.prefix.folder / TRAINER_STATE if self.is_of_trainer else self.path

    def part_path(self, name: str) -> Path:
        return self.prefix.folder / OPTIMIZER if name == OPTIMIZER_PART else self.weights_path

    def moved_to(self, prefix: Prefix) -> Self:
        return self.at(prefix)

    def for_reading(self) -> Self:
        return replace(self, skips_damage=True)

    def covering(self, suffixes: Collection[str]) -> Location:
        names = tuple(suffix.removeprefix(BESIDE) for suffix in suffixes if suffix.startswith(BESIDE))
        # A copy of the weights alone says nothing about the companions, so restoring it must leave them alone.
        return replace(self, companions=names) if names else self._shards

    def owns(self, path: Path) -> bool:
        return real_path(path).is_relative_to(real_path(self.prefix.folder))

    def files(self) -> dict[str, Path]:
        listing, pending = self._listing(), pending_changes(self.prefix)
        names = [*sorted({*self._own_companions(listing), *(self.companions or ())}), *self._pytorch_files(listing)]
        paths = {BESIDE + name: current_path(self.prefix, BESIDE + name, pending) for name in names}
        return {suffix: path for suffix, path in paths.items() if path} | self._shards.files()

    @property
    def _shards(self) -> Shards:
        return Shards(self.prefix, self.shard_bytes)

    @property
    def _pytorch_names(self) -> tuple[str, str]:
        """The names of the single `.bin` file and of the index."""
        whole = f"{hf.PYTORCH_STEMS[self.prefix.stem]}.bin"
        return whole, f"{whole}.index.json"

    def _listing(self) -> dict[str, Path]:
        return visible_files(self.prefix.folder) if self.prefix.folder.is_dir() else {}

    def _has_safetensors(self) -> bool:
        return bool(self._shards.files())

    def _pytorch_files(self, listing: Mapping[str, Path]) -> list[str]:
        whole, index = self._pytorch_names
        return [*shard_names(index, listing), *(name for name in (index, whole) if name in listing)]

    @staticmethod
    def _own_companions(listing: Mapping[str, Path]) -> list[str]:
        return sorted(filter(hf.MODEL_FILES.fullmatch, listing))

    # Reading

    def _read(self) -> ReadResult:
        listing, damage = self._listing(), {}
        checkpoint = self._read_weights(listing)
        if TRAINER_STATE in listing:
            try:
                state = self.read_state()
                checkpoint = replace(
                    checkpoint, iteration=state.iteration, options=state.options, loss_history=state.loss_history
                )
            except DamageError as error:
                damage[STATE] = error
        if OPTIMIZER in listing:
            try:
                checkpoint = _with_optimizer(checkpoint, Source.at(listing[OPTIMIZER]))
            except DamageError as error:
                damage[OPTIMIZER_PART] = error
        if not self.skips_damage:
            return ReadResult(checkpoint, damage)
        for skipped in damage.values():
            log.warning("%s: left out, as %s.", skipped.path, skipped.cause, extra={"once": True})
        return ReadResult(checkpoint)

    def read_state(self) -> Checkpoint:
        path = current_path(self.prefix, BESIDE + TRAINER_STATE)
        return hf.read_trainer_state(Source.at(path)) if path else super().read_state()

    def _read_weights(self, listing: Mapping[str, Path]) -> Checkpoint:
        whole, index = self._pytorch_names
        if self._has_safetensors():
            return self._shards._read().checkpoint
        if whole in listing:
            checkpoint = read_pytorch(Source.at(listing[whole]))
        else:
            checkpoint = read_pytorch_shards(self.prefix.folder / index, listing)
        if not checkpoint.is_lone_part or checkpoint.nesting is not None:
            return checkpoint
        # The part has the same name in both formats, so that one save of a run can be compared with another.
        return checkpoint.with_parts(replace(part, name=self.prefix.stem) for part in checkpoint.parts.values())

    # Writing

    def copy_to(self, folder: Path, checkpoint: Checkpoint) -> Self:
        """Return the location for writing `checkpoint` to `folder`, together with this folder's small files."""
        target = replace(self, prefix=self.prefix.within(folder), is_named_by_folder=True)
        if target.prefix.is_same(self.prefix):
            return target
        weights = [path for path in self.files().values() if not hf.MODEL_FILES.fullmatch(path.name)]
        # Without a config, this may be a folder of downloads, whose other files have nothing to do with the model.
        names = small_files(self.prefix, weights) if self.is_marked else self._own_companions(self._listing())
        return replace(target, companions=_needed_by(checkpoint, names), source=self.prefix)

    def for_cast(self, dtype: str) -> Self | None:
        """Return the location for casting just the weights in place, or None if the config can stay as it is."""
        listing = self._listing()
        try:
            if CONFIG not in listing or not hf.states_other_dtype(Source.at(listing[CONFIG]), dtype):
                return None
        except DamageError as error:  # any program may have a config.json of its own
            log.warning("%s: left as it is, as %s.", error.path, error.cause)
            return None
        return replace(self, companions=tuple(self._own_companions(listing)), dtype=dtype, is_named_by_folder=False)

    def contents(self, checkpoint: Checkpoint) -> dict[str, Content]:
        source, listing, names = self.source or self.prefix, self._listing(), self.companions
        if names is None:
            names = tuple(self._own_companions(listing))
            # An optimizer that could not be read is missing from the checkpoint, but not by the user's choice.
            if OPTIMIZER in listing and OPTIMIZER_PART in self._read().checkpoint.parts:
                names = _needed_by(checkpoint, names)
        paths = {name: current_path(source, BESIDE + name) or source.folder / name for name in names}
        contents = {name: copy_of(path) for name, path in paths.items()}
        if self.dtype and CONFIG in paths:
            contents[CONFIG] = content_of(hf.config_with_dtype(Source.at(paths[CONFIG]), self.dtype))
        if OPTIMIZER in paths and (optimizer := checkpoint.parts.get(OPTIMIZER_PART)):
            contents[OPTIMIZER] = self._as_pytorch(Checkpoint({optimizer.name: optimizer}), OPTIMIZER)
            checkpoint = checkpoint.with_parts(part for part in checkpoint.parts.values() if part is not optimizer)
        if TRAINER_STATE in paths:  # which has the iteration and the losses
            checkpoint = Checkpoint(checkpoint.parts, metadata=checkpoint.metadata, nesting=checkpoint.nesting)
        if not checkpoint.family and [part.role for part in checkpoint.parts.values()] != ["weights"]:
            raise InputError(
                f"{self.prefix.folder}: a Hugging Face folder takes one part of weights, and this is "
                f"{some_of(list(checkpoint.parts))}. Choose one with --part, or give a file name."
            )
        if self.format is SAFETENSORS:
            weights, replaced = self._shards.contents(checkpoint), self._pytorch_files(listing)
            if self.source is None and self._has_safetensors():  # the .bin files were not read, so they stay
                contents |= {name: copy_of(listing[name]) for name in replaced}
                replaced = []
        else:
            whole, _index = self._pytorch_names
            weights = {BESIDE + whole: self._as_pytorch(checkpoint, whole)}
            replaced = [path.name for path in self._shards.files().values()]
        if replaced:
            log.warning("The weights in the other format are replaced too: %s.", some_of(replaced))
        return {BESIDE + name: content for name, content in contents.items()} | weights

    def _as_pytorch(self, checkpoint: Checkpoint, name: str) -> Content:
        return FileSet(Prefix(self.prefix.folder, name), format=PYTORCH).contents(checkpoint)[""]


def _with_optimizer(checkpoint: Checkpoint, source: Source) -> Checkpoint:
    stored = read_pytorch(source)
    if not stored.is_lone_part or stored.nesting is not None:
        log.warning("%s: left out, as it is not one optimizer's state.", source.path, extra={"once": True})
        return checkpoint
    [part] = stored.parts.values()
    parts = [*checkpoint.parts.values(), replace(part, name=OPTIMIZER_PART, role="optimizer")]
    imported = tuple(dict.fromkeys((*checkpoint.globals, *stored.globals)))
    omitted, unused = (*checkpoint.omitted, *stored.omitted), (*checkpoint.unused, *stored.unused)
    return replace(checkpoint.with_parts(parts), globals=imported, omitted=omitted, unused=unused)


def _needed_by(checkpoint: Checkpoint, names: Collection[str]) -> tuple[str, ...]:
    """Return the companions without those that serve only to train on, if the checkpoint has no optimizer."""
    return tuple(name for name in names if OPTIMIZER_PART in checkpoint.parts or not hf.RESUME_FILES.fullmatch(name))
