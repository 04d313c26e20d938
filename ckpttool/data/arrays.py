"""Batches of ready arrays from an .npz file, used as they are."""

import math
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from ckpttool.data.batches import Batch
from ckpttool.data.order import Sampling
from ckpttool.errors import DamageError, InputError
from ckpttool.formats.source import reading
from ckpttool.tensor import Array, DType, Shape

_BEST_DEFLATE_RATIO = 1032
_SAVE_AGAIN = "Save the arrays again with numpy.savez."
_DECODING_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    tokenize.TokenError,
    SyntaxError,
    EOFError,
    ValueError,
    RuntimeError,
)


class ArrayBatches:
    """`inputs` maps the name of each needed array to the shape of one sample. Other arrays are not read."""

    def __init__(self, path: Path, inputs: Mapping[str, Shape], sampling: Sampling) -> None:
        with _open_npz(path) as archive:
            _require_names(path, archive, inputs)
            counts = {name: _sample_count(path, archive, name, shape) for name, shape in inputs.items()}
            self._count = _common_count(path, counts)
            self._arrays = {name: _load(archive, name) for name in inputs}
        self._sampling = sampling

    def batch(self, iteration: int) -> Batch:
        indices = self._sampling.indices(self._count, iteration, "arrays")
        return {name: array[indices] for name, array in self._arrays.items()}


@contextmanager
def _open_npz(path: Path) -> Iterator[zipfile.ZipFile]:
    with reading(path), path.open("rb") as stream:
        if stream.read(2) != b"PK":
            raise InputError(f"{path}: this is not an .npz file. {_SAVE_AGAIN}")
        if not zipfile.is_zipfile(stream):
            raise DamageError(path, "truncated", "the file is cut short")
        try:
            with zipfile.ZipFile(stream) as archive:
                yield archive
        except _DECODING_ERRORS as error:
            raise DamageError(path, "malformed", f"the file is damaged ({error})") from error
        except MemoryError as error:
            raise InputError(f"{path}: the arrays do not fit in memory. Save fewer samples.") from error


def _require_names(path: Path, archive: zipfile.ZipFile, inputs: Mapping[str, Shape]) -> None:
    present = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
    if missing := [name for name in inputs if name not in present]:
        raise InputError(
            f"{path}: the model needs {', '.join(missing)}, but the file holds {', '.join(present) or 'no arrays'}. "
            f"Name each array when saving, as in numpy.savez(file, {missing[0]}=...)."
        )


def _sample_count(path: Path, archive: zipfile.ZipFile, name: str, wanted: Shape) -> int:
    """Check an array by its header alone, so that nothing is allocated for a false one."""
    entry = archive.getinfo(f"{name}.npy")
    with archive.open(entry) as stream:
        read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        shape, _, dtype = read_header(stream)
        data_bytes = entry.file_size - stream.tell()
    if problem := _type_problem(dtype, wanted) or _shape_problem(shape, wanted):
        raise InputError(f"{path}: {name} {problem}")
    ratio = 1 if entry.compress_type == zipfile.ZIP_STORED else _BEST_DEFLATE_RATIO
    if math.prod(shape) * dtype.itemsize != data_bytes or data_bytes > ratio * path.stat().st_size:
        raise DamageError(path, "malformed", f"{name} claims the shape {shape}, which its bytes do not match")
    return shape[0]


def _type_problem(dtype: DType, wanted: Shape) -> str | None:
    if dtype.hasobject:
        return "holds pickled objects, which ckpt never loads. Save it as one float32 array."
    if dtype.kind not in "fiub":
        return f"holds {dtype.name}, not real numbers. Save it as float32."
    if dtype.kind in "iu" and len(wanted) == 3:
        return f"holds {dtype.name}, but pictures are floats from 0 to 1. Divide 8-bit values by 255, as float32."
    return None


def _shape_problem(shape: Shape, wanted: Shape) -> str | None:
    if shape and shape[1:] == wanted:
        return None
    if len(wanted) == 3 and shape[1:] == (wanted[2], *wanted[:2]):
        remedy = "It looks channel-first: save array.transpose(0, 2, 3, 1)."
    elif shape and (*shape[1:], 1) == wanted:
        remedy = "Add the channel axis: save array[..., None]."
    else:
        remedy = "Save it in that shape."
    return f"has the shape {shape}, but the model needs ({', '.join(['samples', *map(str, wanted)])}). {remedy}"


def _common_count(path: Path, counts: Mapping[str, int]) -> int:
    if len(set(counts.values())) > 1:
        listing = ", ".join(f"{name} has {count}" for name, count in counts.items())
        raise InputError(f"{path}: the arrays differ in their number of samples ({listing}). Make them equally long.")
    if not any(counts.values()):
        raise InputError(f"{path}: the arrays hold no samples. Save at least one.")
    return max(counts.values())


def _load(archive: zipfile.ZipFile, name: str) -> Array:
    with archive.open(f"{name}.npy") as stream, np.errstate(over="ignore"):
        return npy.read_array(stream, allow_pickle=False).astype(np.float32, copy=False)
