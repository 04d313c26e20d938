"""Batches from the arrays of an .npz file, without augmentation."""

from collections.abc import Mapping
from concurrent.futures import Executor
from pathlib import Path

import numpy as np

from ckpttool.data.batches import Batch, BatchSource, PendingBatch, Sampling, sample_count
from ckpttool.errors import DamageError, InputError
from ckpttool.formats import npz
from ckpttool.formats.signatures import is_zip
from ckpttool.formats.source import Source
from ckpttool.formats.zips import open_archive
from ckpttool.tensor import Array, DType, Shape, Tensor


class ArrayBatches(BatchSource):
    """Checks an .npz file's arrays and holds them in memory as float32.

    `inputs` maps the name of each array that the model needs to the shape of one sample. Other arrays are not read.
    """

    def __init__(self, path: Path, inputs: Mapping[str, Shape], sampling: Sampling) -> None:
        self._arrays = read_arrays(path, inputs)
        self._count = sample_count(self._arrays)
        self._sampling = sampling

    def submit(self, iteration: int, pool: Executor) -> PendingBatch:
        indices = self._sampling.indices(self._count, iteration, "arrays")
        return lambda: {name: array[indices] for name, array in self._arrays.items()}


def read_arrays(path: Path, inputs: Mapping[str, Shape], *, may_lack: bool = False) -> Batch:
    """Check and read the arrays that `inputs` names, as float32. With `may_lack`, any one of them is enough."""
    try:
        return _read_arrays(path, inputs, may_lack)
    except DamageError as error:  # its usual advice is for a model
        raise error.with_remedy("Copy the file again, or save the arrays again.") from error


def _read_arrays(path: Path, inputs: Mapping[str, Shape], may_lack: bool) -> Batch:
    files = _array_files(path)
    present = {name: shape for name, shape in inputs.items() if name in files}
    if (missing := [name for name in inputs if name not in files]) and not (may_lack and present):
        raise InputError(
            f"{path}: the model needs {', '.join(missing)}, but the file holds {', '.join(files) or 'no arrays'}. "
            f"Name each array when saving, as in numpy.savez(file, {missing[0]}=...)."
        )
    tensors = {
        name: _checked_tensor(path, name, npz.read_header(files[name]), shape) for name, shape in present.items()
    }
    _require_common_count(path, {name: tensor.shape[0] for name, tensor in tensors.items()})
    return {name: _load(path, tensor) for name, tensor in tensors.items()}


def _array_files(path: Path) -> dict[str, Source]:
    source = Source.at(path)
    if not is_zip(source):
        raise InputError(f"{path}: this is not an .npz file. Save the arrays again with numpy.savez.")
    return npz.array_files(open_archive(source))


def _checked_tensor(path: Path, name: str, array: npz.StoredArray, wanted: Shape) -> Tensor:
    if problem := _type_problem(array.dtype, wanted) or _shape_problem(array.shape, wanted):
        raise InputError(f"{path}: {name} {problem}")
    return array.tensor()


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


def _require_common_count(path: Path, counts: Mapping[str, int]) -> None:
    if len(set(counts.values())) > 1:
        listing = ", ".join(f"{name} has {count}" for name, count in counts.items())
        raise InputError(f"{path}: the arrays differ in their number of samples ({listing}). Make them equally long.")
    if not any(counts.values()):
        raise InputError(f"{path}: the arrays hold no samples. Save at least one.")


def _load(path: Path, tensor: Tensor) -> Array:
    try:
        with np.errstate(over="ignore"):
            return tensor.astype(np.dtype(np.float32)).read()
    except MemoryError as error:
        raise InputError(f"{path}: the arrays do not fit in memory. Save fewer samples.") from error
