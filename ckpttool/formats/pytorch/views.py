"""Reading a PyTorch tensor, which is a view of a storage with any strides, in row-major order and bounded memory."""

import math
import threading
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import product

import numpy as np

from ckpttool.formats.source import Source
from ckpttool.formats.zips.member import Member
from ckpttool.tensor import CHUNK_BYTES, Array, DType, Shape, Tensor

# A transposed tensor takes a pass over its storage for each slab of the result, so a slab is as large as memory allows.
_SLAB_BYTES = 64 << 20
_READ_COST_BYTES = 16 << 10  # one more call to read takes as long as this many more bytes


@dataclass(eq=False)
class Storage:
    """The bytes behind one or more tensors.

    Attributes:
        dtype: PyTorch's name for the type of its elements.
        nbytes: Its size, as the pickle declares it.
        place: The file of the zip that holds it, or else its range of the file. None until that is known.
        is_big_endian: Whether the file was written on such a machine.
    """

    dtype: str
    nbytes: int
    place: Member | Source | None = None
    is_big_endian: bool = False
    _is_checked: bool = False
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def chunks(self, offset: int, length: int) -> Iterator[Array]:
        """Yield a range of the bytes, and check the CRC if that has not been done."""
        member = self.place
        if not (isinstance(member, Member) and member.has_checksum and length == member.size and not self._is_checked):
            yield from self.source().chunks(offset, length)
            return
        crc = 0
        for chunk in member.unchecked().chunks(0, length):
            crc = zlib.crc32(chunk.data, crc)
            yield chunk
        member.require_checksum(crc)
        self._is_checked = True

    def source(self) -> Source:
        """Return the bytes, to be read at any offset. A CRC covers all of them, so the first call reads them all."""
        if not isinstance(member := self.place, Member):
            assert member is not None
            return member
        with self._lock:
            if not self._is_checked:
                member.verify()
                self._is_checked = True
        return member.unchecked()


@dataclass(frozen=True)
class View:
    """A tensor as PyTorch stores it. Equal views are one tensor.

    Attributes:
        offset: The position of its first element in the storage, in elements.
        strides: The distance between neighbours along each axis, in elements. It is 0 along an expanded axis.
        is_conjugated: Whether the stored values are to be conjugated, which PyTorch puts off until they are used.
        is_negated: The same for negating them.
    """

    storage: Storage
    dtype: DType
    offset: int
    shape: Shape
    strides: Shape
    is_conjugated: bool = False
    is_negated: bool = False

    def tensor(self) -> Tensor:
        """Return the lazy tensor, which is tied to that of any equal view."""
        return Tensor(self.dtype, self.shape, self.chunks, tie=self if all(self.shape) else None)

    def chunks(self) -> Iterator[Array]:
        """Yield the values in row-major order."""
        if not all(self.shape):
            return
        if not self._is_contiguous():
            yield from in_slabs(self.dtype, self.shape, self.fill)
            return
        width = self.dtype.itemsize
        for chunk in self.storage.chunks(self.offset * width, math.prod(self.shape) * width):
            yield self._decoded(chunk)

    def fill(self, box: Array, corner: Sequence[int]) -> None:
        """Fill `box` with the values from the index `corner` on, reading about a chunk at a time."""
        width = self.dtype.itemsize
        axes = sorted((axis for axis, side in enumerate(box.shape) if side > 1), key=self.strides.__getitem__)
        outer, length = self._pieces(box.shape, axes)
        count = math.prod(box.shape[axis] for axis in outer)
        if count * length * width > CHUNK_BYTES:
            axis = axes[-1]
            step = max(1, box.shape[axis] * CHUNK_BYTES // (count * length * width))
            for start in range(0, box.shape[axis], step):
                inner_corner = [*corner[:axis], corner[axis] + start, *corner[axis + 1 :]]
                self.fill(box[(*[slice(None)] * axis, slice(start, start + step))], inner_corner)
            return
        starts = np.array([self.offset + sum(map(math.prod, zip(corner, self.strides, strict=True)))])
        strides = list(self.strides)
        for axis in outer:  # the pieces end up side by side, so these axes get new strides
            strides[axis] = len(starts) * length
            starts = np.add.outer(np.arange(box.shape[axis]) * self.strides[axis], starts).ravel()
        values = self._decoded(self.storage.source().pieces((starts * width).tolist(), length * width))
        box[...] = np.ndarray(box.shape, self.dtype, values.view(np.uint8), 0, [each * width for each in strides])

    def _pieces(self, shape: Shape, axes: list[int]) -> tuple[list[int], int]:
        """Choose the cheapest way to read a box: the axes along which it takes separate pieces, and a piece's length.

        `axes` are in order of rising stride. A piece spans the first few of them, with any gaps.
        """

        def cost(plan: tuple[list[int], int]) -> int:
            return math.prod(shape[axis] for axis in plan[0]) * (plan[1] * self.dtype.itemsize + _READ_COST_BYTES)

        plans = [(axes, 1)]
        for number, axis in enumerate(axes, 1):
            plans.append((axes[number:], plans[-1][1] + (shape[axis] - 1) * self.strides[axis]))
        return min(plans, key=cost)

    def _is_contiguous(self) -> bool:
        expected = 1
        for side, stride in zip(self.shape[::-1], self.strides[::-1], strict=True):
            if side > 1 and stride != expected:
                return False
            expected *= side
        return True

    def _decoded(self, data: Array) -> Array:
        if self.storage.is_big_endian:
            data = data.view(f"u{self.dtype.itemsize // (2 if self.dtype.kind == 'c' else 1)}").byteswap()
        values = data.view(self.dtype)
        values = values.conj() if self.is_conjugated else values
        return -values if self.is_negated else values


def in_slabs(dtype: DType, shape: Shape, fill: Callable[[Array, Sequence[int]], None]) -> Iterator[Array]:
    """Yield the chunks of a tensor that has axes and is not empty. `fill(box, corner)` supplies a box of its values."""
    most = _SLAB_BYTES // dtype.itemsize
    axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= most)
    rows = min(shape[axis], most // math.prod(shape[axis + 1 :]))
    slab, step = np.empty((rows, *shape[axis + 1 :]), dtype), CHUNK_BYTES // dtype.itemsize
    for *leading, row in product(*map(range, shape[:axis]), range(0, shape[axis], rows)):
        box = slab[: shape[axis] - row]
        fill(box[(np.newaxis,) * axis], [*leading, row, *[0] * (box.ndim - 1)])
        for start in range(0, box.size, step):
            yield box.reshape(-1)[start : start + step].copy()  # a copy, because the slab is used again
