"""Changing a model without training it."""

from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ckpttool.arithmetic.difference import Pair, differing_options
from ckpttool.checkpoint import Checkpoint
from ckpttool.errors import InputError
from ckpttool.families.registry import AnyFamily
from ckpttool.formats.source import holding_files
from ckpttool.jobs.edits import Edits
from ckpttool.jobs.opening import find_source
from ckpttool.jobs.progress import OnProgress
from ckpttool.jobs.saving import Saved, save, writing_output
from ckpttool.store.access import AnyPath
from ckpttool.store.discovery import join_stem
from ckpttool.store.keeping import preview_of
from ckpttool.store.locate import find
from ckpttool.store.model_folder import ModelFolder
from ckpttool.store.references import refuse_entry
from ckpttool.store.renaming import renaming
from ckpttool.store.writer import Writer, writing


@dataclass(frozen=True)
class Edit:
    saved: Saved
    edits: Edits
    options: dict[str, Pair]
    """Those that changed, from and to. One that was set may have changed another."""


@holding_files()
def edit(
    path: AnyPath,
    *,
    output: AnyPath | None = None,
    model: str | None = None,
    family: AnyFamily | None = None,
    options: Mapping[str, Any] | None = None,
    optimizer: str | None = None,
    reinit: Collection[str] = (),
    take: Mapping[str, AnyPath] | None = None,
    swap_decoders: bool = False,
    use_ema: bool = False,
    iteration: int | None = None,
    seed: int | None = None,
    strip_previews: bool = False,
    rename: str | None = None,
    force: bool = False,
    on_progress: OnProgress | None = None,
) -> Edit:
    """Make all the edits in one commit: in place, having kept the state from before, or to `output`.

    `take` gives, by part, the model or the weight file to take it from. Slots and averages follow their weights.
    """
    options = dict(options or {})
    if optimizer is not None and options.setdefault("optimizer", optimizer) != optimizer:
        raise InputError(f"The optimizer is given as both {optimizer} and {options['optimizer']}. Choose one.")
    edits = Edits(use_ema, swap_decoders, options, tuple(reinit), seed, take or {}, iteration, strip_previews, rename)
    if edits == Edits():
        raise InputError(f"{path}: no edit was asked for. `ckpt edit --help` lists them.")

    writing_result: AbstractContextManager[Writer]
    if output is None:
        refuse_entry(Path(path))
        origin, stored = find(Path(path), model), None
        writing_result = writing(origin, overwrite=True, keep=True)
    else:
        origin = find_source(path, model)
        stored = edits.read(origin)
        writing_result = writing_output(output, edits.named(stored), force)
    with writing_result as writer:
        stored = edits.read(origin) if stored is None or writer.stamps else stored
        result = edits.named(edits.apply(stored, origin, family))
        is_same_picture = output is None and not edits.replaces_weights(result) and result.iteration == stored.iteration
        preview = preview_of(origin) if is_same_picture else None
        with _under_its_name(writer, result) as final:
            save(final, result, origin, on_progress, preview)
    return Edit(Saved.by(final, result), edits, differing_options(stored.options, result.options))


def _under_its_name(writer: Writer, checkpoint: Checkpoint) -> AbstractContextManager[Writer]:
    """In a folder, the name is that of the files. A safetensors file holds it inside."""
    stem = join_stem(checkpoint.name, checkpoint.family)
    is_renamed = isinstance(writer.location, ModelFolder) and stem != writer.site.stem
    return renaming(writer, stem) if is_renamed else nullcontext(writer)
