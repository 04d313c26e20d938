"""NumPy's .npz: a zip of array files. Arrays of pickled objects are never loaded."""

import io
import math
import tokenize
from dataclasses import dataclass
from pathlib import Path

from numpy.lib import format as npy

from ckpttool import limits
from ckpttool.checkpoint import Checkpoint, Omitted
from ckpttool.errors import DamageError
from ckpttool.formats.bounds import require_shape, require_tensor_names, within_limits
from ckpttool.formats.detect import is_zip
from ckpttool.formats.dtypes import is_portable
from ckpttool.formats.file_format import FileFormat
from ckpttool.formats.roles import by_role, roles_from_names
from ckpttool.formats.source import Source
from ckpttool.formats.zips import Archive, open_archive
from ckpttool.tensor import DType, Shape, Tensor

_PREAMBLE_BYTES = 12


@dataclass(frozen=True)
class StoredArray:
    """What an array's header says."""

    source: Source
    offset: int
    dtype: DType
    shape: Shape
    is_column_major: bool

    def tensor(self) -> Tensor:
        """For numbers only."""
        size = math.prod(self.shape) * self.dtype.itemsize
        if self.offset + size != self.source.size:
            cause = f"the array claims the shape {self.shape}, which its bytes do not match"
            raise DamageError(self.source.path, "malformed", cause)
        native = self.dtype.newbyteorder("=")
        stored = self.source.tensor(self.offset, self.dtype, self.shape).astype(native)
        if self.is_column_major:
            return Tensor.deferred(native, self.shape, lambda: stored.read().reshape(self.shape[::-1]).T)
        return stored


def is_npz(source: Source) -> bool:
    """DeepFaceLab's weight files end in .npy too, so the content of the zip's files decides."""
    if not is_zip(source):
        return False
    archive = open_archive(source)
    arrays = list(array_files(archive).values())
    if not arrays or len(arrays) < len(archive.members):
        return False
    return any(array.read(0, npy.MAGIC_LEN).startswith(npy.MAGIC_PREFIX) for array in arrays[:2])


def read_npz(source: Source) -> Checkpoint:
    archive = open_archive(source)
    archive.require_modest_expansion()
    tensors, omitted = {}, []
    files = array_files(archive)
    with within_limits(source):
        require_tensor_names(files)
    for name, file in files.items():
        array = read_header(file)
        if is_portable(array.dtype):
            tensors[name] = array.tensor()
        else:
            omitted.append(Omitted(name, "string" if array.dtype.kind in "SU" else array.dtype.name, array.shape))
    roles = roles_from_names({name: tensor.shape for name, tensor in tensors.items()})
    return by_role(tensors, roles, omitted, source.path)


NPZ = FileFormat("npz", "an .npz", ".npz", is_npz, read_npz)


def array_files(archive: Archive) -> dict[str, Source]:
    """By the array's name."""
    return {
        name.removesuffix(".npy"): member.source(Path(f"{archive.source.path}/{name}"))
        for name, member in archive.members.items()
        if name.endswith(".npy")
    }


def read_header(source: Source) -> StoredArray:
    # From a copy, because NumPy asks for as many bytes as the header claims to have before it checks that.
    stream = io.BytesIO(source.read(0, _PREAMBLE_BYTES + limits.NPY_HEADER_BYTES))
    try:
        read = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        shape, is_column_major, dtype = read(stream)
        require_shape(shape)
    except (tokenize.TokenError, SyntaxError, ValueError, TypeError, RecursionError, MemoryError) as error:
        raise DamageError(source.path, "malformed", f"the array's header is damaged ({error})") from error
    return StoredArray(source, stream.tell(), dtype, shape, is_column_major)
