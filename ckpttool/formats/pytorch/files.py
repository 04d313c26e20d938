"""The two layouts of a file from `torch.save`, the zip and the older run of pickles: finding its object and storages.

A TorchScript file is such a zip, with its classes' code and its constants beside the object.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from ckpttool import limits
from ckpttool.errors import DamageCode, DamageError
from ckpttool.formats.bounds import MALFORMED
from ckpttool.formats.pickles.machine import Budget
from ckpttool.formats.pickles.objects import Name, ObjectMachine
from ckpttool.formats.pickles.reader import pickle_errors
from ckpttool.formats.pytorch.dtypes import DTYPE_OF_STORAGE, element_bytes
from ckpttool.formats.pytorch.imports import unsafe_pickle
from ckpttool.formats.pytorch.objects import Resolver, ScriptClass
from ckpttool.formats.pytorch.views import Storage
from ckpttool.formats.source import Source
from ckpttool.formats.zips import Archive
from ckpttool.formats.zips.member import Member

_LEGACY_MAGIC, _LEGACY_VERSION = 0x1950A86A20F9469CFC6C, 1001
_COUNT_BYTES = 8
_SCRIPT_CLASS = re.compile(
    r"^class (\w+)\(Module\):\n  __parameters__ = \[(.*)\]\n(?:  __buffers__ = \[(.*)\]\n)?", re.MULTILINE
)


@dataclass(frozen=True)
class Loaded:
    """The content of a file.

    Attributes:
        value: Its object, as `Resolver` makes it.
        names: All that its pickles would import.
        unused: The files of a zip that no tensor of `value` reads from.
    """

    value: Any
    names: list[str]
    unused: list[Member]


def budget_for(nbytes: int) -> Budget:
    """Return the quotas for the pickles of a checkpoint of this size."""
    return Budget(1 + nbytes // limits.PYTORCH_BYTES_PER_ALLOWANCE)


class Unpickler:
    """Reads the pickles of one file, and collects the `storages` that they refer to, by key, and their `names`."""

    def __init__(self, source: Source, budget: Budget) -> None:
        self.source, self.budget = source, budget
        self.storages: dict[str, Storage] = {}
        self.names: list[str] = []
        self._slices: list[tuple[Storage, Storage, int]] = []

    def load(self, pickled: Source, start: int = 0) -> tuple[Any, int]:
        """Return the records of the pickle at `start`, and the offset just after it."""
        with self.errors(), pickled.open() as stream, pickle_errors(pickled, stream):
            stream.seek(start)
            machine = ObjectMachine(pickled, stream, self.budget, self._persistent)
            try:
                value = machine.run()
            except Exception:
                self.names += machine.names(is_complete=False)
                raise
            self.names += machine.names(is_complete=True)
            self.budget.credit(stream.tell() - start)
            return value, stream.tell()

    @contextmanager
    def errors(self) -> Iterator[None]:
        """Turn malformed content into a `DamageError`. That a file names code matters more than any other fault."""
        try:
            yield
        except DamageError as error:
            raise unsafe_pickle(self.source.path, self.names) or error from error.__cause__
        except MALFORMED as error:
            cause = str(error) if type(error) is ValueError else "its content is not as PyTorch writes it"
            damage = DamageError(self.source.path, DamageCode.MALFORMED, cause)
            raise unsafe_pickle(self.source.path, self.names) or damage from error

    def place_slices(self) -> None:
        """Place the storages that are a range of another, as before 0.4, once the others have their places."""
        for part, whole, offset in self._slices:
            if not isinstance(whole.place, Source):
                raise ValueError("a storage is a range of one that the file lacks")
            part.place = whole.place.range(offset, part.nbytes)

    def _persistent(self, identifier: Any) -> Any:
        match identifier:
            case ("module", kind, *_):  # the older layout stores a module's source code beside its class
                return kind
            case ("storage", Name(kind), str(key), _device, int(count), *rest) if count >= 0:
                if (dtype := DTYPE_OF_STORAGE.get(kind.rpartition(".")[2])) is None:
                    raise ValueError(f"{kind} is not a class of storage")
                if key not in self.storages:
                    self.storages[key] = Storage(dtype, count * element_bytes(dtype))
                storage = self.storages[key]
                if storage.dtype != dtype and not storage.nbytes:  # empty storages may share a key
                    return Storage(dtype, 0)
                return self._slice(storage, *rest[0][1:]) if rest and rest[0] else storage
        raise ValueError("it refers to something that is not a storage")

    def _slice(self, whole: Storage, offset: int, count: int) -> Storage:
        width = element_bytes(whole.dtype)
        if not (type(offset) is type(count) is int and 0 <= offset <= offset + count <= whole.nbytes // width):
            raise ValueError("a storage reaches outside the one that it is a range of")
        self._slices.append((part := Storage(whole.dtype, count * width), whole, offset * width))
        return part


def load_legacy(source: Source, budget: Budget) -> Loaded:
    """Read the layout from before PyTorch 1.6: five pickles, and then each storage after its count of elements."""
    unpickler, offset, pickles = Unpickler(source, budget), 0, []
    for _ in range(5):
        value, offset = unpickler.load(source, offset)
        pickles.append(value)
    magic, version, _system, records, keys = pickles
    with unpickler.errors(), source.open() as stream:
        if (magic, version) != (_LEGACY_MAGIC, _LEGACY_VERSION):
            raise ValueError("it does not start with PyTorch's magic number and version")
        if not all(type(key) is str for key in keys) or sorted(keys) != sorted(unpickler.storages):
            raise ValueError("its list of storages does not match its tensors")
        for key in keys:
            storage = unpickler.storages[key]
            if offset + _COUNT_BYTES + storage.nbytes > source.size:
                raise DamageError(source.path, DamageCode.TRUNCATED, "the file is cut short")
            stream.seek(offset)
            if (count := int.from_bytes(stream.read(_COUNT_BYTES), "little")) == 0 and storage.nbytes:
                cause = f"zeros stand in place of data at byte {offset:,}, as after a power cut"
                raise DamageError(source.path, DamageCode.ZERO_FILLED, cause)
            if count * element_bytes(storage.dtype) != storage.nbytes:
                raise ValueError(f"the storage at byte {offset:,} is not of the size that its tensors declare")
            storage.place = source.range(offset + _COUNT_BYTES, storage.nbytes)
            offset += _COUNT_BYTES + storage.nbytes
        unpickler.place_slices()
        return Loaded(Resolver(budget, {}).resolve(records), unpickler.names, [])


def load_zip(archive: Archive, budget: Budget) -> Loaded:
    """Read the zip layout: `data.pkl` and a file for each storage, all in one folder of any name."""
    source = archive.source
    archive.refuse_zip_bomb()
    files = {name.partition("/")[2]: member for name, member in archive.members.items()}
    if "data.pkl" not in files:
        cause = "this PyTorch archive has no data.pkl, so it is damaged, or from torch.export or torch.package"
        raise DamageError(source.path, DamageCode.NOT_A_CHECKPOINT, cause, "Give a file that torch.save wrote.")
    if files["data.pkl"].entry.CRC == 0:  # as `set_crc32_options(False)` leaves it
        for member in files.values():
            member.has_checksum = False
    names: list[str] = []
    used: set[Member | Source | None] = set()

    def checked(name: str) -> Source:
        files[name].verify()
        used.add(files[name])
        return files[name].unchecked()

    def load(stem: str) -> tuple[Any, bool]:
        """Return the object in `STEM.pkl`, and whether it has tensors."""
        unpickler = Unpickler(source, budget)
        records, _ = unpickler.load(checked(f"{stem}.pkl"))
        with unpickler.errors():
            byte_order = checked("byteorder").read(0, 16) if "byteorder" in files else b"little"
            if byte_order not in (b"little", b"big"):
                raise ValueError(f"its byte order is {byte_order!r}")
            for key, storage in unpickler.storages.items():
                if (member := files.get(f"{stem}/{key}")) is None or member.size < storage.nbytes:
                    raise ValueError(f"{stem}/{key}, which holds a tensor's values, is missing or too short")
                storage.place, storage.is_big_endian = member, byte_order == b"big"
            unpickler.place_slices()
            code = (name for name in files if name.startswith("code/") and name.endswith(".py"))
            classes = dict(each for name in code for each in _script_classes(name, checked(name), budget))
            resolver = Resolver(budget, classes)
            value = resolver.resolve(records)
        names.extend(unpickler.names)
        used.update(storage.place for storage in resolver.storages)
        return value, bool(resolver.storages)

    value, has_tensors = load("data")
    if "constants.pkl" in files:
        before = used.copy()
        constants, has_constant_tensors = load("constants")
        if has_constant_tensors and not has_tensors:  # freezing a TorchScript module makes constants of its weights
            value = constants
        else:
            used = before
    return Loaded(value, names, [member for member in archive.members.values() if member not in used])


def _script_classes(file_name: str, code: Source, budget: Budget) -> Iterator[tuple[str, ScriptClass]]:
    """Yield the module classes that a file of TorchScript declares. The code is only searched, as text."""
    budget.text.spend(code.size)
    module = file_name.removeprefix("code/").removesuffix(".py").replace("/", ".")
    for match in _SCRIPT_CLASS.finditer(code.read(0, code.size).decode(errors="replace")):
        budget.steps.spend(len(match[0]) // 8 + len(module) // 64)
        parameters, buffers = (None if text is None else set(text.split('"')[1::2]) for text in match.group(2, 3))
        yield f"{module}.{match[1]}", ScriptClass(parameters or (), buffers)
