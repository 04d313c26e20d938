"""Writing a checkpoint: `save_checkpoint`, and what the commands share for their output."""

import logging
from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path

from ckpttool.checkpoint import Checkpoint, Table, distinct_bytes
from ckpttool.errors import InputError
from ckpttool.formats.leras import LERAS
from ckpttool.formats.leras.weights import needs_widening
from ckpttool.formats.pytorch import PYTORCH
from ckpttool.formats.safetensors import dropped_names, with_dropped_restored
from ckpttool.formats.safetensors.document import is_only_tensors
from ckpttool.formats.source import read_errors
from ckpttool.progress import OnProgress, ProgressCounter
from ckpttool.store import AnyPath, Location, Writer, destination, open_writer, refuse_entry
from ckpttool.text import some_of

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Saved:
    """Where an edit or an average was written.

    Attributes:
        path: The file or folder.
        format: The name of its format.
        name: The model's name, if it has one.
        iteration: The model's iteration, if it has one.
        kept: The id of the history's entry with what was replaced, if anything was. Restoring it undoes the change.
    """

    path: Path
    format: str
    name: str | None
    iteration: int | None
    kept: str | None

    @classmethod
    def by(cls, writer: Writer, checkpoint: Checkpoint) -> "Saved":
        """Describe the save of `checkpoint` that `writer` has made."""
        return cls(
            writer.location.path, writer.location.format.name, checkpoint.name, checkpoint.iteration, writer.kept
        )


def open_output(
    output: AnyPath, checkpoint: Checkpoint, origin: Location, force: bool
) -> AbstractContextManager[Writer]:
    """Open a writer for a command's `--output`, which is computed from the checkpoint at `origin`.

    If the writer finds files there, the caller must read its inputs again: the output may be one of them, and taking
    the lock may have finished an interrupted save of it.
    """
    refuse_entry(Path(output))
    return open_writer(destination(output, checkpoint, origin=origin), overwrite=force, keep=True)


def check_output(output: Path, sources: Iterable[Path], force: bool, *, is_folder: bool = False) -> None:
    """Refuse a place for an output that is not a checkpoint, such as a report, before the work of making it."""
    with read_errors(output):
        if not output.parent.is_dir():
            raise InputError(f"{output}: there is no folder {output.parent}. Make it, or choose another destination.")
        if not output.exists():
            return
        if output.is_dir() != is_folder:
            raise InputError(f"{output}: a {'file' if is_folder else 'folder'} has this name. Choose another.")
        if any(source.exists() and output.samefile(source) for source in sources):
            raise InputError(f"{output}: this is an input, which ckpt never replaces. Choose another destination.")
        if not force and not (is_folder and not any(output.iterdir())):
            raise InputError(f"{output}: already exists. Choose another destination, or replace it with --force.")


def save(
    writer: Writer,
    checkpoint: Checkpoint,
    origin: Location,
    on_progress: OnProgress | None,
    preview: bytes | None = None,
) -> None:
    """Save a result that was computed from the checkpoint at `origin`. A model must be free of NaN and infinity."""
    checkpoint = carried_over(checkpoint, origin, writer.location)
    counted = counting_progress(checkpoint, writer.location, on_progress)
    writer.save(counted, preview, finite_only=checkpoint.family is not None)


def stored_bytes(checkpoint: Checkpoint, location: Location) -> int:
    """Return how many bytes of tensor data a save writes. A tied tensor may be stored once for all its names."""
    shares = location.format is PYTORCH or dropped_names(checkpoint)
    return distinct_bytes(checkpoint.parts.values()) if shares else checkpoint.nbytes


def counting_progress(checkpoint: Checkpoint, location: Location, on_progress: OnProgress | None) -> Checkpoint:
    """Wrap a checkpoint so that saving it reports progress."""
    return ProgressCounter(on_progress, stored_bytes(checkpoint, location)).checkpoint(checkpoint)


def adapt_to_format(checkpoint: Checkpoint, location: Location, keep_previews: bool) -> Checkpoint:
    """Return the checkpoint as it is to be written to `location`, and log a notice of each thing that will change."""
    if checkpoint.omitted:
        log.warning("Left out, as ckpt cannot convert them: %s.", describe_omitted(checkpoint))
    if checkpoint.is_lone_part:  # a Trainer's losses would be stored as a tensor, which `load_state_dict` refuses
        checkpoint = replace(checkpoint, loss_history=Table())
    if location.format is PYTORCH:
        checkpoint = with_dropped_restored(checkpoint)
    if location.format is not LERAS:
        if checkpoint.previews is None or keep_previews:
            return checkpoint
        log.warning("The preview batch holds training pictures and is left out. `convert --keep-previews` keeps it.")
        return replace(checkpoint, previews=None)
    tensors = (tensor for part in checkpoint.parts.values() for tensor in part.tensors.values())
    for dtype in sorted({tensor.dtype.name for tensor in tensors if needs_widening(tensor)}):
        log.warning("DeepFaceLab cannot load %s, so those values are stored as float32.", dtype)
    if checkpoint.family and checkpoint.iteration == 0:
        log.warning("The iteration is stored as 1: at 0, DeepFaceLab would overwrite the model.")
    if checkpoint.nesting is not None or not all(map(is_only_tensors, checkpoint.parts.values())):
        log.warning("A weight file holds only named tensors, so the values around them are left out.")
    if checkpoint.metadata and checkpoint.family is None:
        log.warning(
            "A weight file has no place for the metadata (%s), which is left out.", ", ".join(checkpoint.metadata)
        )
    return checkpoint


def carried_over(checkpoint: Checkpoint, origin: Location, target: Location) -> Checkpoint:
    """Adapt a result computed from `origin` to `target`. A preview batch that the user put in a file stays."""
    checkpoint = without_optimizer_aside(checkpoint, origin, target)
    return adapt_to_format(checkpoint, target, keep_previews=origin.format is not LERAS)


def without_optimizer_aside(checkpoint: Checkpoint, origin: Location, target: Location) -> Checkpoint:
    """Leave a Trainer's optimizer out of a single file, whose keys `load_state_dict` would otherwise refuse."""
    weights = [part for part in checkpoint.parts.values() if part.role == "weights"]
    is_joined = origin.has_optimizer_aside and not target.has_optimizer_aside and checkpoint.family is None
    if not is_joined or len(weights) != 1 or checkpoint.is_lone_part:
        return checkpoint
    log.warning("The optimizer is left out of a single file. Give a folder to keep it, or `convert --part` for each.")
    return checkpoint.with_parts(weights)


def describe_omitted(checkpoint: Checkpoint) -> str:
    return some_of(list(map(str, checkpoint.omitted)), 10)


def save_checkpoint(checkpoint: Checkpoint, path: AnyPath, *, to: str | None = None, force: bool = False) -> None:
    """Write a checkpoint atomically: after a crash, `path` holds either all of it or what was there before.

    Args:
        checkpoint: What to write, including its preview batch if it has one.
        path: A .safetensors or .pt file, an .npy weight file, or a folder for DeepFaceLab's files.
        to: "safetensors", "pytorch" or "leras" (DeepFaceLab's format), whatever the path's ending.
        force: Replace an existing checkpoint, which then goes into the history.

    Raises:
        InputError: If the path exists without `force`, or its format cannot hold the checkpoint. Nothing is changed.
        WorkError: If writing fails, or NaN or infinity would replace a saved model.
            The model is wholly old or wholly new, and the message says which.
    """
    refuse_entry(Path(path))
    with open_writer(destination(path, checkpoint, to), overwrite=force, keep=True) as writer:
        writer.save(checkpoint)
