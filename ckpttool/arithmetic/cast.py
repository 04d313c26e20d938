"""Casting floating-point weights to another type as they are read."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ckpttool.arithmetic.pairing import full_key
from ckpttool.checkpoint import Checkpoint, Part
from ckpttool.errors import InputError
from ckpttool.tensor import Array, DType, Tensor


@dataclass
class Cast:
    """A lazy cast that records its largest rounding error. Reading a value that overflows raises `InputError`.

    Attributes:
        dtype: The type to cast to.
        wider: The types that the error for an overflow suggests.
        largest_error: The largest absolute rounding error among the values read so far.
        largest_error_in: The name of the tensor with that error.
    """

    dtype: DType
    wider: str = "bfloat16 or float32"
    largest_error: float = 0.0
    largest_error_in: str | None = None

    def weights_of(self, checkpoint: Checkpoint) -> Checkpoint:
        """Cast the networks' tensors. Optimizer state is kept as it is: second moments would underflow float16."""

        def cast(part: Part, key: str, tensor: Tensor) -> Tensor:
            return self.tensor(tensor, full_key(checkpoint, part, key), part.path) if part.role == "weights" else tensor

        return checkpoint.map(cast)

    def tensor(self, tensor: Tensor, name: str, path: Path | None = None) -> Tensor:
        """Cast one tensor if it is floating-point. `name` and `path` are for messages."""
        if not tensor.is_float or tensor.dtype == self.dtype:
            return tensor
        return tensor.map(lambda chunk: self._chunk(chunk, name, path), self.dtype).tied_like(self.dtype, tensor)

    def _chunk(self, chunk: Array, name: str, path: Path | None) -> Array:
        wide = np.float64 if chunk.dtype == np.float64 else np.float32
        with np.errstate(over="ignore", invalid="ignore"):
            cast = chunk.astype(self.dtype)
            # Values that were not finite to begin with give NaN here, which fmax ignores.
            error = float(np.fmax.reduce(np.abs(cast.astype(wide) - chunk.astype(wide, copy=False)), initial=0))
        # Most float8 types have no infinity, and overflow to NaN.
        if error == np.inf or (self.dtype.itemsize == 1 and (np.isnan(cast) != np.isnan(chunk)).any()):
            peak = float(np.abs(chunk[~np.isfinite(cast) & (cast != chunk) & ~np.isnan(chunk)]).max())
            raise InputError(
                f"{f'{path}: ' if path else ''}{name} holds {peak:g}, which overflows {self.dtype}. "
                f"Choose a wider type, such as {self.wider}."
            )
        if error > self.largest_error:
            self.largest_error, self.largest_error_in = error, name
        return cast
