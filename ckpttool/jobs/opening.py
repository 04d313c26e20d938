"""Opening a checkpoint to read it: `open_checkpoint`, `load_model`, and what the commands share for their input."""

from collections.abc import Sequence
from dataclasses import replace

from ckpttool.checkpoint import Checkpoint
from ckpttool.errors import InputError
from ckpttool.families.family import Family
from ckpttool.families.registry import AnyFamily
from ckpttool.formats.npz import NPZ, npz_format
from ckpttool.formats.source import holding_files
from ckpttool.models.loading import load_model_at
from ckpttool.store import AnyPath, Location, find_checkpoint
from ckpttool.verification.entries import is_healthy


def find_source(path: AnyPath, model: str | None = None, *, may_be_damaged: bool = False) -> Location:
    """Find a checkpoint that is only to be read, which may be an entry of a history (`PATH@REF`)."""
    location = find_checkpoint(path, model, purpose="check" if may_be_damaged else "use", is_healthy=is_healthy)
    return location if may_be_damaged else location.for_reading()


def find_sources(paths: Sequence[AnyPath], model: str | Sequence[str] | None) -> list[Location]:
    """Find several checkpoints to read. `model` is one name for all the paths, or one for each."""
    models: list[str | None] = [model] if isinstance(model, str) else list(model) if model else [None]
    if len(models) not in (1, len(paths)):
        raise InputError(f"There are {len(paths)} paths, but {len(models)} names. Give --model once, or once for each.")
    return list(map(find_source, paths, models * len(paths)))


def with_void_dtype(location: Location, void_dtype: str | Sequence[str] | None) -> Location:
    """Apply `--void-dtype`, if it was given: return a location that reads an .npz's void arrays as these types."""
    if not void_dtype:
        return location
    if location.format is not NPZ:
        raise InputError(f"{location.path}: only an .npz has void arrays. Leave out --void-dtype.")
    names = [void_dtype] if isinstance(void_dtype, str) else void_dtype
    return replace(location, format=npz_format(names))


def open_checkpoint(
    path: AnyPath, *, model: str | None = None, void_dtype: str | Sequence[str] | None = None
) -> Checkpoint:
    """Read the structure of a checkpoint in any format that ckpt reads. Tensor data stays on disk until it is used.

    Args:
        path: A file, a folder, a zip, or `PATH@REF` for an entry of a model's history.
        model: The name of one of several models in a folder.
        void_dtype: The name of the type that an .npz's void arrays have, such as "bfloat16", or a name for each width.

    Returns:
        The checkpoint, with lazy tensors. Reading one raises a `DamageError` if its file has changed since.

    Raises:
        InputError: If the path leads to no checkpoint or to several, or `void_dtype` does not apply.
        DamageError: If the structure is damaged.
    """
    return with_void_dtype(find_source(path, model), void_dtype).read().whole()


@holding_files()
def load_model(path: AnyPath, *, model: str | None = None, family: AnyFamily | None = None) -> Family:
    """Build a stored model with its weights, ready to compute with.

    Optimizer state may be missing. If it is there, any moving averages of the weights are loaded too.

    Args:
        path: As in `open_checkpoint`.
        model: The name of one of several models in a folder.
        family: The model's class, or "MODULE:CLASS", if it is not one of the built-in families.

    Returns:
        The model, whose `predict` runs it.

    Raises:
        InputError: If the path leads to no single model, or its family is unknown.
        DamageError: If a file is damaged, or the weights do not fit the options.
    """
    return load_model_at(find_source(path, model), family)
