"""`ckpt edit`: changing a model's options, parts, iteration or name. `models/surgery.py` does the work on tensors."""

from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ckpttool.arithmetic.difference import Pair, differing_options
from ckpttool.checkpoint import Checkpoint, Part, Table
from ckpttool.errors import InputError, errors_about
from ckpttool.families.family import Family
from ckpttool.families.registry import AnyFamily, known_family
from ckpttool.formats.leras.file_names import join_stem
from ckpttool.formats.source import holding_files
from ckpttool.jobs.opening import find_source
from ckpttool.jobs.saving import Saved, open_output, save
from ckpttool.models import surgery
from ckpttool.models.loading import load_weights, read_for_loading
from ckpttool.progress import OnProgress
from ckpttool.segments import RECORD_KEY, TrainingRecord
from ckpttool.store import (
    STATE,
    AnyPath,
    Location,
    Writer,
    find_candidates,
    find_checkpoint,
    open_renaming_writer,
    open_writer,
    refuse_entry,
)
from ckpttool.tensor import Tensor
from ckpttool.verification.findings import fit_findings

_ITERATION_LIMIT = 2**63


@dataclass(frozen=True)
class Edits:
    """The changes that a user asked for. `edit` explains the fields, and the order in which they apply."""

    use_ema: bool = False
    swap_decoders: bool = False
    options: Mapping[str, Any] = field(default_factory=dict)
    reinit: Collection[str] = ()
    seed: int | None = None
    take: Mapping[str, AnyPath] = field(default_factory=dict)
    iteration: int | None = None
    strip_previews: bool = False
    rename: str | None = None

    def __post_init__(self) -> None:
        if self.iteration is not None and not 1 <= self.iteration < _ITERATION_LIMIT:
            reason = "At 0, DeepFaceLab takes a model for new and overwrites it. " * (self.iteration < 1)
            raise InputError(f"The iteration cannot be {self.iteration}. {reason}Give a count from 1.")
        if both := [part for part in self.take if part in self.reinit]:
            raise InputError(f"{both[0]} cannot both start afresh and be taken from another model. Choose one.")

    def replaces_weights(self, result: Checkpoint) -> bool:
        """Return whether any network gets other weights, which makes its old losses and preview obsolete."""
        has_fresh_network = any(result.parts[name].role == "weights" for name in self.reinit)
        return bool(self.use_ema or self.swap_decoders or self.take or has_fresh_network)

    def read(self, location: Location) -> Checkpoint:
        """Read the model to edit, tolerating damage in the parts that are to be replaced."""
        return read_for_loading(location, self.options, [*self.reinit, *self.take])

    def apply(self, checkpoint: Checkpoint, location: Location, family: AnyFamily | None) -> Checkpoint:
        """Return the edited checkpoint, with lazy tensors and without the new name.

        Only `options`, `reinit` and taking a part that the model lacks build the model, and so need its `family`.
        """
        sources = {part: _read_source_of(path, part) for part, path in self.take.items()}
        with errors_about(location.path):
            self._require_model(checkpoint)
            if self.use_ema:
                checkpoint = surgery.with_averaged_weights(checkpoint)
            if self.swap_decoders:
                checkpoint = surgery.with_decoders_swapped(_upgraded(checkpoint))
        if self.seed is not None:
            checkpoint = replace(checkpoint, seed=self.seed)
        afresh = [*self.reinit, *(part for part in self.take if part not in checkpoint.parts)]
        if self.options or afresh:
            checkpoint = _rebuilt(checkpoint, location, self.options, afresh, family)
        with errors_about(location.path):
            for part, source in sources.items():
                checkpoint = surgery.with_part_of(_upgraded(checkpoint), part, source, str(self.take[part]))
        for finding in fit_findings(location, checkpoint):
            if finding.is_error:
                raise finding.damage
        checkpoint = self._with_losses_and_iteration(checkpoint)
        return replace(checkpoint, previews=None) if self.strip_previews else checkpoint

    def named(self, checkpoint: Checkpoint) -> Checkpoint:
        """Return the checkpoint with the new name, if one was given."""
        return checkpoint if self.rename is None else replace(checkpoint, name=self.rename)

    def _with_losses_and_iteration(self, checkpoint: Checkpoint) -> Checkpoint:
        """Set the iteration. If weights were replaced, record that earlier and later losses are not comparable."""
        if checkpoint.iteration is None:
            return replace(checkpoint, iteration=self.iteration)
        record, old, new = TrainingRecord.of(checkpoint), checkpoint.iteration, self.iteration or checkpoint.iteration
        result, restarts = replace(checkpoint, iteration=new), self.replaces_weights(checkpoint)
        if self.iteration == 1 or (new < old and restarts):  # the count starts again
            result, record = replace(result, loss_history=Table()), replace(record, segments=())
        record = record.shifted(new - old)
        if restarts:
            record = record.continuing(new, "", restarts=True)
        return record.stored_in(result) if record != TrainingRecord() or RECORD_KEY in result.extras else result

    def _require_model(self, checkpoint: Checkpoint) -> None:
        if checkpoint.family is None and replace(self, use_ema=False) != Edits():
            raise InputError("these are tensors without a model's options, so only --use-ema applies. Give the model.")
        if self.rename is not None:
            (known_family(checkpoint.family) or Family).check_model_name(self.rename)


def _read_source_of(path: AnyPath, part: str) -> Checkpoint:
    """Read the checkpoint from which `part` is to be taken. Its other parts may be damaged."""
    if candidates := find_candidates(path):
        *_, example = candidates[0].files().values()
        raise InputError(f"{path}: the folder holds several models. Name one by its file, as in {example}.")
    source = find_source(path).read()
    if damage := source.damage.get(part) or source.damage.get(STATE):
        raise damage
    return _upgraded(source.checkpoint)


def _upgraded(checkpoint: Checkpoint) -> Checkpoint:
    """Convert an early DeepFaceLab layout, in which slot keys name no weight and dense layers have another order."""
    with suppress(InputError):  # a retired layout is left as it is
        if family := known_family(checkpoint.family):
            return checkpoint.with_parts(family.upgrade(checkpoint).parts.values())
    return checkpoint


def _rebuilt(
    stored: Checkpoint, location: Location, options: Mapping[str, Any], afresh: list[str], family: AnyFamily | None
) -> Checkpoint:
    """Build the model with new options and the parts in `afresh` initialised anew, and return its checkpoint."""

    def as_stored(part: Part, key: str, tensor: Tensor) -> Tensor:
        """Cast a tensor back to its stored dtype, since a built model is always float32."""
        old = stored.parts[part.name].tensors.get(key) if part.name in stored.parts else None
        return tensor.astype(old.dtype) if old else tensor

    loaded = load_weights(stored, location, options=options, reinit=afresh, family=family, may_lack=["optimizer"])
    return loaded.checkpoint().map(as_stored)


@dataclass(frozen=True)
class Edit:
    """What `edit` did.

    Attributes:
        saved: Where the result was written.
        options: The options that changed, each as (old, new). Setting one option may have changed another.
    """

    saved: Saved
    edits: Edits
    options: dict[str, Pair]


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
    """Change a stored model. All the changes are written in one atomic save.

    The changes apply in this order: `use_ema`, `swap_decoders`, `seed`, `options`, `reinit`, `take`, `iteration`,
    `strip_previews`, `rename`. Optimizer slots and moving averages follow the weights to which they belong.

    Args:
        path: The model. It may be `PATH@REF` or a read-only format only if `output` is given.
        output: Where to write the result. By default the model is changed in place, and the old state is kept.
        model: The name of one of several models in a folder.
        family: The model's class, or "MODULE:CLASS", if it is not one of the built-in families.
        options: New values for options, by name. Text is parsed as on the command line.
        optimizer: The name of another update rule. Short for `options={"optimizer": ...}`.
        reinit: The parts to initialise anew: networks, optimizers or both.
        take: The parts to copy from elsewhere, each with the model or weight file that has it, as in
            `{"encoder": "other/model"}`.
        swap_decoders: Exchange the src and dst decoders, which reverses the direction of the face swap.
        use_ema: Replace the weights with their exponential moving averages.
        iteration: The new iteration count. 1 also clears the loss history, and so does any lower count if the same
            edit replaces weights.
        seed: The new random seed, from which `reinit` and later training draw.
        strip_previews: Remove the preview batch, which holds training pictures.
        rename: The model's new name.
        force: Replace an existing `output`, which then goes into its history.
        on_progress: Called with the bytes done and the total.

    Returns:
        Where the result is, and which options changed.

    Raises:
        InputError: If no change is asked for, a change does not fit the model, or a part that stays is damaged.
            Nothing is changed.
        WorkError: If writing fails, or the result holds NaN or infinity.
            The model is wholly old or wholly new, and the message says which.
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
        origin, stored = find_checkpoint(path, model), None
        writing_result = open_writer(origin, overwrite=True, keep=True)
    else:
        origin = find_source(path, model)
        stored = edits.read(origin)
        writing_result = open_output(output, edits.named(stored), origin, force)
    with writing_result as writer:
        stored = edits.read(origin) if stored is None or writer.stamps else stored
        result = edits.named(edits.apply(stored, origin, family))
        is_same_picture = output is None and not edits.replaces_weights(result) and result.iteration == stored.iteration
        preview = origin.read_preview() if is_same_picture else None
        with _under_its_name(writer, result) as final:
            save(final, result, origin, on_progress, preview)
    return Edit(Saved.by(final, result), edits, differing_options(stored.options, result.options))


def _under_its_name(writer: Writer, checkpoint: Checkpoint) -> AbstractContextManager[Writer]:
    """Return the writer to save with: a renaming one if the model's name is in its file names and has changed."""
    stem = join_stem(checkpoint.name, checkpoint.family)
    is_renamed = writer.location.has_file_per_part and stem != writer.prefix.stem
    return open_renaming_writer(writer, stem) if is_renamed else nullcontext(writer)
