"""`Saveable`: initialising, saving and loading weights, in the same way for layers, models and optimizers."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from ckpttool import seeding
from ckpttool.arithmetic.cast import Cast
from ckpttool.checkpoint import Checkpoint, Part, Role
from ckpttool.errors import InputError, errors_about
from ckpttool.formats.bounds import resolve_dtype
from ckpttool.nn.weight import Weight
from ckpttool.store import AnyPath, file_destination, file_exists, open_writer, read_checkpoint
from ckpttool.tensor import Tensor


@dataclass(frozen=True)
class LoadReport:
    """The result of `Saveable.load` or `Saveable.restore`.

    Attributes:
        found: False if the file does not exist. In that case nothing was changed.
        missing: The keys that the file lacked. Their weights were initialised.
        unused: The keys in the file that match no weight.
    """

    found: bool = True
    missing: tuple[str, ...] = ()
    unused: tuple[str, ...] = ()


class Saveable(ABC):
    """An object with named weights: the base class of `Module` and `Optimizer`.

    A weight's *key* is its path inside the object, such as `conv1/bias:0`. Its *full name* has the object's name in
    front: `encoder/conv1/bias:0`. Files store keys, so a file can be loaded into an object of any name.

    Attributes:
        name: The object's name, without slashes. Without one, `weights` and the methods that initialise, save or load
            raise an `InputError`.
    """

    role: ClassVar[Role] = "weights"
    name: str | None = None

    @property
    @abstractmethod
    def weights_by_key(self) -> dict[str, Weight]:
        """The weights by key, in order."""

    @property
    def weights(self) -> dict[str, Weight]:
        """The weights by full name, in order."""
        name = self._require_name()
        return {f"{name}/{key}": weight for key, weight in self.weights_by_key.items()}

    def init(self, seed: int | None = None) -> None:
        """Initialise every weight.

        Args:
            seed: A weight's values depend only on this and on its full name. By default a random seed is used.
        """
        self.restore({}, seed=seed)

    def as_part(self, name: str | None = None) -> Part:
        """Return the weights as a checkpoint's `Part`. The values are not copied, but read when they are needed."""
        tensors = {key: weight.tensor() for key, weight in self.weights_by_key.items()}
        return Part(name or self._require_name(), tensors, self.role)

    def save(self, path: AnyPath, *, force_dtype: Any = None) -> None:
        """Write the weights to one file. An existing file is replaced atomically.

        Args:
            path: The file. It is written as safetensors if it ends in `.safetensors`, for PyTorch if it ends in
                `.pt`, `.pth` or `.bin`, and otherwise as a DeepFaceLab weight file.
            force_dtype: A dtype to which floating-point values are cast in the file. Integers and the weights in
                memory are not affected.

        Raises:
            InputError: If the path cannot be written, or a value would overflow `force_dtype`.
            WorkError: If writing fails, for example on a full disk. The old file is then intact.
        """
        part = self.as_part()
        if force_dtype is not None:
            cast = Cast(resolve_dtype(force_dtype))
            part = part.map(lambda key, tensor: cast.tensor(tensor, key, Path(path)))
        with open_writer(file_destination(Path(path)), overwrite=True, keep=False) as writer:
            writer.save(Checkpoint({part.name: part}))

    def load(self, path: AnyPath, *, seed: int | None = None) -> LoadReport:
        """Load the weights from a file that `save` wrote. If this fails, no weight is changed.

        Args:
            path: A file in any of those formats. It is not an error if it does not exist.
            seed: The seed for initialising the weights that the file lacks.

        Returns:
            Whether the file exists, and which keys were missing or unused.

        Raises:
            InputError: If the file is damaged, holds a whole model, or has a tensor of the wrong shape.
        """
        self._require_name()
        if not file_exists(Path(path)):
            return LoadReport(found=False)
        checkpoint = read_checkpoint(path)
        if not checkpoint.is_lone_part:
            raise InputError(
                f"{path}: this is a whole model.", remedy="Open it, and restore the tensors of one of its parts."
            )
        [part] = checkpoint.parts.values()
        with errors_about(path):
            return self.restore(part.tensors, seed=seed)

    def restore(self, tensors: Mapping[str, Tensor], *, seed: int | None = None) -> LoadReport:
        """Set the weights from tensors, such as those of a checkpoint's part. If this fails, no weight is changed.

        Args:
            tensors: The values by key. Each is cast to its weight's dtype, and may differ from it in axes of size 1.
            seed: The seed for initialising the weights that `tensors` lacks.

        Returns:
            Which keys were missing or unused.

        Raises:
            InputError: If a tensor has the wrong shape or cannot be read.
        """
        name, weights = self._require_name(), self.weights_by_key
        seed = seeding.new_seed() if seed is None else seed
        for key, weight in weights.items():
            if key in tensors and not weight.fits(tensors[key].shape):
                raise InputError(
                    f"{key} has the shape {tensors[key].shape}, but {name} needs {weight.shape}.",
                    remedy="Check that the values belong to this model.",
                )
        # Read everything first, so that a file that fails midway changes nothing.
        values = {key: Tensor.of(tensors[key].read()) for key in weights if key in tensors}
        missing = tuple(key for key in weights if key not in values)
        for key, weight in weights.items():
            weight.assign(values.pop(key) if key in values else weight.fresh(seeding.derive(seed, name, key)))
        return LoadReport(missing=missing, unused=tuple(key for key in tensors if key not in weights))

    def set_weights(self, arrays: Sequence[Any]) -> None:
        """Set all the weights from arrays. If this fails, no weight is changed.

        Args:
            arrays: One array for each weight, in the order of `weights`.

        Raises:
            InputError: If the number of arrays or one of their shapes is wrong.
        """
        keys = list(self.weights_by_key)
        if len(arrays) != len(keys):
            raise InputError(f"{self.name} has {len(keys)} weights, but {len(arrays)} arrays were given.")
        self.restore(dict(zip(keys, map(Tensor.of, arrays), strict=True)))

    def _require_name(self) -> str:
        if not self.name or "/" in self.name:
            raise InputError(f"This {type(self).__name__} needs a name without slashes, as a prefix for its weights.")
        return self.name
