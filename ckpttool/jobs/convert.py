"""`ckpt convert`: streaming a checkpoint from one format to another."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ckpttool.arithmetic.cast import Cast
from ckpttool.arithmetic.pairing import full_key
from ckpttool.checkpoint import Checkpoint, Omitted
from ckpttool.errors import InputError, errors_about
from ckpttool.formats.bounds import resolve_dtype
from ckpttool.formats.leras import LERAS
from ckpttool.formats.safetensors import SAFETENSORS, dropped_names, require_metadata_keys, with_shared_dropped
from ckpttool.formats.source import holding_files, read_errors, real_path
from ckpttool.jobs.opening import find_source, with_void_dtype
from ckpttool.jobs.saving import (
    adapt_to_format,
    counting_progress,
    describe_omitted,
    stored_bytes,
    without_optimizer_aside,
)
from ckpttool.jobs.selection import Selection
from ckpttool.progress import OnProgress
from ckpttool.store import AnyPath, Location, destination, open_writer, refuse_entry
from ckpttool.text import some_of
from ckpttool.verification.findings import structural_findings

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Conversion:
    """What `convert` wrote.

    Attributes:
        path: The file or folder. For shards, their index.
        format: The name of its format.
        tensors: How many tensors were written.
        nbytes: The size of their data. A tied tensor that is stored once counts once.
        largest_error: The largest absolute rounding error of the cast to `dtype`, or 0.
        largest_error_in: The name of the tensor with that error, if there was one.
        kept: The id of the history's entry with the model that was replaced, if one was kept.
        files: All the files that hold the result.
        omitted: The source's tensors that were left out because ckpt cannot convert them, such as strings.
    """

    path: Path
    format: str
    tensors: int
    nbytes: int
    largest_error: float
    largest_error_in: str | None
    kept: str | None
    files: list[Path]
    omitted: tuple[Omitted, ...]


@holding_files()
def convert(
    source: AnyPath,
    target: AnyPath,
    *,
    model: str | None = None,
    to: str | None = None,
    dtype: Any = None,
    keep_optimizer: bool = True,
    keep_previews: bool = False,
    max_shard_size: int | None = None,
    force: bool = False,
    on_progress: OnProgress | None = None,
    void_dtype: str | Sequence[str] | None = None,
    part: str | Sequence[str] = (),
    include: str | Sequence[str] = (),
    exclude: str | Sequence[str] = (),
    rename_key: Mapping[str, str] | Sequence[tuple[str, str]] = (),
    metadata: Mapping[str, str] | None = None,
    drop_shared: bool = False,
) -> Conversion:
    """Write a checkpoint to `target` in another format or dtype, atomically and without loading it into memory.

    Args:
        source: The checkpoint to read, as in `open_checkpoint`.
        target: A .safetensors or .pt file, an .npy weight file, or a folder. A string that ends in a path separator
            is a folder. A Hugging Face folder converts to another, with its config, tokenizer and other small files.
        model: The name of one of several models in the source's folder.
        to: "safetensors", "pytorch" or "leras" (DeepFaceLab's format), whatever the target's ending.
        dtype: The type to which floating-point weights are cast, such as "float16", "bfloat16" or `np.float32`.
            By default nothing is cast.
        keep_optimizer: Whether the optimizers' state is written. A Trainer's goes into a single file only by `part`.
        keep_previews: Whether the preview batch, which holds training pictures, goes into a single file.
        max_shard_size: The most bytes of tensor data in one safetensors shard.
        force: Whether an existing target is replaced. A model in a folder, or one that is converted in place, goes
            into the history. Any other file is overwritten for good.
        on_progress: Called with the bytes done and the total.
        void_dtype: As in `open_checkpoint`.
        part: The name of the only part to write, or several names. A lone part is written with its bare keys.
        include: A glob, or several. Only the tensors that match one are written. The part's name before a key and
            the `:0` after it are optional.
        exclude: A glob, or several. The tensors that match one are left out.
        rename_key: Regular expressions and their replacements, as a dict or as pairs. They are applied to each key
            in order, as by `re.sub`, after the tensors have been chosen.
        metadata: Entries to set in the metadata of safetensors. An empty value removes its key.
        drop_shared: Whether safetensors stores a tied tensor only once, as `safetensors.torch.load_model` expects.
            By default each name has a copy, as `load_state_dict` expects. PyTorch's format always stores it once.

    Returns:
        What was written and what was left out.

    Raises:
        InputError: If the source is damaged, a part or a glob matches nothing, two keys end up alike, or the target
            exists or cannot hold the result. Nothing is changed.
        WorkError: If writing fails. The target is wholly old or wholly new, and the message says which.
    """
    refuse_entry(Path(target))
    origin = with_void_dtype(find_source(source, model), void_dtype)
    renames = list(rename_key.items() if isinstance(rename_key, Mapping) else rename_key)
    selection = Selection(_listed(part), keep_optimizer, _listed(include), _listed(exclude), renames)
    checkpoint = _read(origin, selection)
    cast = Cast(resolve_dtype(dtype or "float32"))
    location = destination(target, checkpoint, to, max_shard_size, origin=origin, dtype=dtype and cast.dtype.name)
    if metadata and location.format is not SAFETENSORS:
        raise InputError(f"{location.path}: only safetensors has metadata. Leave out --metadata.")
    if drop_shared and location.format is LERAS:
        raise InputError(f"{location.path}: DeepFaceLab's files cannot share a tensor. Leave out --drop-shared.")
    in_place = not _real_files(origin).isdisjoint(_real_files(location))

    # A single file is simply overwritten, as by `cp`. A folder may hold weeks of training, so its model is kept.
    with open_writer(location, overwrite=force, keep=in_place or Path(target).is_dir()) as writer:
        if in_place:
            checkpoint = _read(origin, selection)  # taking the lock may have finished an interrupted save
        if not selection.parts:
            checkpoint = without_optimizer_aside(checkpoint, origin, location)
        if metadata:
            checkpoint = _with_metadata(checkpoint, metadata)
        if dtype:
            checkpoint = cast.weights_of(checkpoint)
        if location.format is SAFETENSORS:  # after the cast, which unties a weight from a tensor that is not cast
            checkpoint = _with_shared(checkpoint, drop=drop_shared)
        checkpoint = adapt_to_format(checkpoint, location, keep_previews)
        writer.save(counting_progress(checkpoint, location, on_progress))
    return Conversion(
        location.path,
        location.format.name,
        sum(len(each.tensors) for each in checkpoint.parts.values()) - len(dropped_names(checkpoint)),
        stored_bytes(checkpoint, location),
        cast.largest_error,
        cast.largest_error_in,
        writer.kept,
        list(location.files().values()),
        checkpoint.omitted,
    )


def _listed(names: str | Sequence[str]) -> Sequence[str]:
    return [names] if isinstance(names, str) else names


def _read(origin: Location, selection: Selection) -> Checkpoint:
    """Read the source and return what is chosen of it. Refuse a source that is damaged or has nothing to convert."""
    found = origin.read()
    for finding in structural_findings(origin, found):
        if finding.is_error:
            raise finding.damage
        log.warning("%s: %s.", finding.damage.path, finding.damage.cause, extra={"once": True})
    checkpoint = found.checkpoint
    if not checkpoint.parts and checkpoint.omitted:
        is_unnamed = any(each.dtype in ("void8", "void16") for each in checkpoint.omitted)
        remedy = " Name the type with --void-dtype." if is_unnamed else ""
        raise InputError(
            f"{origin.path}: it holds only {describe_omitted(checkpoint)}, which ckpt cannot convert.{remedy}"
        )
    with errors_about(origin.path):
        return selection.apply(checkpoint)


def _real_files(location: Location) -> set[Path]:
    """Return a location's files with links resolved, to tell whether two locations overlap."""
    with read_errors(location.path):
        return {real_path(path) for path in location.files().values()} if location.prefix.folder.is_dir() else set()


def _with_shared(checkpoint: Checkpoint, *, drop: bool) -> Checkpoint:
    """Arrange for safetensors to store each tied tensor once, or else log that it stores copies."""
    if drop:
        return with_shared_dropped(checkpoint)
    copies = [full_key(checkpoint, checkpoint.parts[part], key) for tie in checkpoint.ties for part, key in tie[1:]]
    if copies:
        log.warning("Tied tensors are stored as copies (%s). --drop-shared stores each once.", some_of(copies))
    return checkpoint


def _with_metadata(checkpoint: Checkpoint, changes: Mapping[str, str]) -> Checkpoint:
    require_metadata_keys(changes)
    merged = checkpoint.metadata | {key: str(value) for key, value in changes.items()}
    return replace(checkpoint, metadata={key: text for key, text in merged.items() if text or key not in changes})
