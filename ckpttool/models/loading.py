"""Loading a stored model to compute with: building its family's networks and giving them the stored values."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ckpttool import seeding
from ckpttool.checkpoint import Checkpoint, Role, Table
from ckpttool.errors import DamageCode, DamageError, InputError, errors_about, suggest
from ckpttool.families.dfl.files import MVE_CONFIGURATION
from ckpttool.families.dfl.inference import infer_options
from ckpttool.families.dfl.options import NOT_IN_MVE
from ckpttool.families.family import Family
from ckpttool.families.registry import AnyFamily, build, family_for, known_family
from ckpttool.formats.leras.inherited_options import own_options, with_inherited_options, with_own_options
from ckpttool.models.fit import first_mismatch
from ckpttool.models.slots import carry_over
from ckpttool.options import Options, apply_changes
from ckpttool.store import STATE, Location
from ckpttool.tensor import in_memory

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadedModel:
    """A model with its stored values, and the rest of its checkpoint.

    Attributes:
        model: The model. Its weights stay on disk until something computes with them.
        state: Everything that `model` does not hold: the options, the iteration, the loss history, and the parts of
            features that are switched off.
        seed: The seed for all random draws.
        absent: The parts of `model` that were not stored, and that `checkpoint` leaves out again.
    """

    model: Family
    state: Checkpoint
    seed: int
    absent: Collection[str] = ()

    def checkpoint(self) -> Checkpoint:
        """Return a lazy checkpoint of the model's current values together with `state`."""
        live = [holder.as_part(name) for name, holder in self.model.parts.items() if name not in self.absent]
        return self.state.with_parts([*live, *self.state.parts.values()])


def load_model_at(location: Location, family: AnyFamily | None) -> Family:
    """Load a model with all its values in memory. Its optimizers need not be stored."""
    loaded = load_weights(read_for_loading(location), location, options={}, family=family, may_lack=["optimizer"])
    for holder in loaded.model.parts.values():
        for weight in holder.weights_by_key.values():
            weight.assign(in_memory(weight.tensor()))  # read it now, as a training run may replace the files
    return loaded.model


def read_for_loading(
    location: Location, options: Mapping[str, Any] | None = None, reinit: Collection[str] = ()
) -> Checkpoint:
    """Read a checkpoint for `load_weights`, and raise a DamageError for any damage outside the parts in `reinit`.

    If `data.dat` is missing, the model's options come from the shapes of its tensors and from `options`.
    """
    reading = location.read()
    for part, damage in reading.damage.items():
        if part not in reinit and not (part == STATE and damage.code == DamageCode.MISSING_STATE):
            raise damage
    if STATE not in reading.damage:
        return reading.checkpoint
    with errors_about(location.path):
        return _with_inferred_state(reading.checkpoint, options or {}, reading.damage[STATE])


def _with_inferred_state(checkpoint: Checkpoint, given: Mapping[str, Any], missing: DamageError) -> Checkpoint:
    """Replace a missing `data.dat` by inferred and `given` options, or raise an error that names those needed."""
    family = known_family(checkpoint.family)
    if family is None:
        raise missing
    inference = infer_options(family.name, checkpoint.parts)
    if unknown := [name for name in inference.unknown if name not in given]:
        flags = " ".join(f"--set {name}=..." for name in unknown)
        remedy = f"Run `ckpt repair`, or give what the weights' shapes cannot tell: {flags}"
        raise DamageError(missing.path, missing.code, missing.cause, remedy)
    log.warning("%s is missing. Options come from the shapes; those for training take their defaults.", missing.path)
    chosen = family.options_type.read_changes({name: given[name] for name in inference.unknown}, {})
    steps = [part.step or 0 for part in checkpoint.parts.values()]
    return with_defaults(replace(checkpoint, options=inference.options | chosen, iteration=max([1, *steps])))


def with_defaults(checkpoint: Checkpoint) -> Checkpoint:
    """Fill in the default of each option that is still unknown in a model that has lost its options.

    The defaults are stored, because DeepFaceLab would otherwise take the missing options, even `pretrain`, from the
    model that was last created in the folder.
    """
    family = known_family(checkpoint.family)
    try:
        defaults = family.options_type(checkpoint.options).to_store() if family else {}
    except InputError:  # a fork's values, which ckpt cannot parse; keep them as they are
        return checkpoint
    lacking = {name: value for name, value in defaults.items() if name not in (*checkpoint.options, *NOT_IN_MVE)}
    return with_inherited_options(replace(checkpoint, options=checkpoint.options | lacking), defaults)


def load_weights(
    stored: Checkpoint,
    location: Location,
    *,
    options: Mapping[str, Any],
    reinit: Collection[str] = (),
    seed: int | None = None,
    family: AnyFamily | None = None,
    may_lack: Collection[Role] = (),
) -> LoadedModel:
    """Build a stored model with changed options, and assign it the stored values without reading them yet.

    A weight gets a fresh value only if the user asked for that, with `reinit` or by a change of options.

    Args:
        stored: The checkpoint, from `read_for_loading`.
        location: Where it is stored.
        options: The options that the user wants to change.
        reinit: The parts to reinitialize.
        seed: A seed to use instead of the stored one.
        family: The model's family, if it is not built in.
        may_lack: The roles of the parts that may be missing from `stored`.

    Raises:
        InputError: If the model cannot be built, or an option cannot be changed.
        DamageError: If a stored part is missing or does not fit the model.
    """
    stored = stored.with_parts(part for name, part in stored.parts.items() if name not in reinit)
    with errors_about(location.path):
        kind = family_for(stored, family)
        changes = kind.options_type.read_changes(options, stored.options)
        state = kind.upgrade(
            replace(stored, options=_without_replaced_values(kind.options_type, stored.options, changes))
        )
        before = build(kind, state.options)
        _refuse_reshaping(before.options, changes, state.parts)
        model = build(kind, apply_changes(state.options, changes), changes)
        state = with_own_options(replace(state, options=_options_to_save(stored, state.options, changes)), changes)
    for name in reinit:
        if name not in model.parts:
            raise InputError(f"{location.path}: the model has no part {name!r}. {suggest(name, model.parts)}")
    for notice in model.notices(replace(stored, options=state.options)):
        log.warning("%s", notice, extra={"once": True})
    if (configuration := location.prefix.path(MVE_CONFIGURATION)).is_file():
        log.warning(
            "ckpt reads and writes the options in data.dat alone. DeepFaceLab-MVE may take its own from %s, "
            "so make any change in both.",
            configuration.name,
            extra={"once": True},
        )

    seed = next(each for each in (seed, state.seed, _default_seed(state)) if each is not None)
    created = [name for name in model.parts if name not in before.parts and name not in state.parts]
    restarted = model.restarted_parts(before.options.values)
    new = {*reinit, *created, *(restarted or ())}
    absent = [name for name, part in model.parts.items() if part.role in may_lack and name not in {*state.parts, *new}]
    for name, holder in (model.networks | model.optimizers).items():  # averages start from the networks' values
        holder.init(seeding.derive(seed, "fresh", state.iteration or 0))
        if name in new or name in absent:
            continue
        part, fresh = carry_over(name, state.parts.get(name), before, model, [*reinit, *created])
        if damage := first_mismatch(holder, name, part, location.part_path(name), fresh):
            raise damage
        weights = holder.weights_by_key
        for key, tensor in part.tensors.items() if part else ():
            weights[key].assign(tensor)

    if created:
        log.warning("Created with fresh values: %s.", ", ".join(created))
    if restarted is not None:
        log.warning("Pretraining ends. These start afresh: %s.", ", ".join(["the iteration", "the losses", *restarted]))
        state = replace(state, iteration=1, loss_history=Table(), previews=None)
    unused = [part for name, part in state.parts.items() if name not in model.parts]
    state = replace(state, seed=seed, iteration=state.iteration or 1).with_parts(unused)
    return LoadedModel(model, state, seed, absent)


def _without_replaced_values(
    kind: type[Options], stored: Mapping[str, Any], changes: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the stored options without the values that ckpt cannot parse and that `changes` replace."""
    kept = dict(stored)
    for name in changes.keys() & stored.keys() & kind.declared().keys():
        try:
            kind.declared()[name].read(stored[name])
        except InputError:
            if not kind.declared()[name].fixed:
                del kept[name]
    return kept


def _refuse_reshaping(before: Options, changes: Mapping[str, Any], parts: Collection[str]) -> None:
    """Raise an InputError if a change would alter a fixed option or the shapes of a stored part."""
    for name, option in before.declared().items():
        old = before.values[name]
        value = changes.get(name, old)
        if value != old and option.fixed:
            advice = "For another, use `ckpt init`."
            if name in before.growable and value > old:
                advice = f"`ckpt grow PATH --set {name}={value} --output NEW` makes a larger model from this one."
            raise InputError(f"{name} was fixed at {old} when the model was made. {advice}")
        if value != old and option.shapes in parts:
            raise InputError(f"{name} fixes the shapes of {option.shapes}. To change it, add --reinit {option.shapes}.")


def _options_to_save(stored: Checkpoint, upgraded: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Return the stored options in their order, with the upgrade's corrections and the user's changes.

    Options that the upgrade only added are left out, because the next upgrade derives them again.
    """
    corrected = {key: upgraded[key] for key in own_options(stored) if key in upgraded}
    kept = {key: value for key, value in stored.options.items() if key in upgraded or key in changes}
    return apply_changes(kept | corrected, changes)


def _default_seed(state: Checkpoint) -> int:
    """Derive a seed from the iteration and the last losses, so that two copies of a model train alike."""
    return seeding.derive(state.iteration or 0, state.loss_history.values[-1:].tobytes().hex()) % 2**31
