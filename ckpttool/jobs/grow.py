"""`ckpt grow`: a larger model that starts from what a trained one has learned. `models/growth.py` grows the tensors."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ckpttool.arithmetic.difference import Pair, differing_options
from ckpttool.checkpoint import Checkpoint
from ckpttool.errors import InputError, errors_about
from ckpttool.families.dfl.face_swap import ConfigurableSwapFamily
from ckpttool.families.registry import build, family_of
from ckpttool.formats.leras.inherited_options import own_options, with_own_options
from ckpttool.formats.source import holding_files
from ckpttool.jobs.opening import find_source
from ckpttool.jobs.saving import Saved, open_output, save
from ckpttool.models.growth import grown, is_exact
from ckpttool.models.loading import load_weights
from ckpttool.options import Options
from ckpttool.progress import OnProgress
from ckpttool.segments import TrainingRecord
from ckpttool.store import AnyPath, destination
from ckpttool.verification.checks import read_undamaged


@dataclass(frozen=True)
class Growth:
    """What `grow` did.

    Attributes:
        saved: Where the larger model was written.
        options: The options that grew, each as (old, new).
        parameters: The number of values in the networks, as (old, new).
        exact: Whether the larger model gives the outputs of the source, within rounding.
    """

    saved: Saved
    options: dict[str, Pair]
    parameters: Pair
    exact: bool


@holding_files()
def grow(
    path: AnyPath,
    output: AnyPath,
    *,
    options: Mapping[str, Any],
    model: str | None = None,
    seed: int | None = None,
    force: bool = False,
    on_progress: OnProgress | None = None,
) -> Growth:
    """Write a wider or higher-resolution copy of a SAEHD or AMP model, which keeps what that has learned.

    A wider model gives the source's outputs. For AMP, that holds at every morph value only if the new `inter_dims` is a
    multiple of the old. At a higher resolution the model needs training before it is of use. The optimizers' state,
    the iteration and the losses are carried over. No engine is imported.

    Args:
        path: The source, as in `open_checkpoint`. It is not changed, and may lack its optimizers.
        output: A .safetensors file, or a folder for DeepFaceLab's files.
        options: Larger values for any of `resolution`, `ae_dims`, `e_dims`, `d_dims`, `d_mask_dims` and AMP's
            `inter_dims`. Text is parsed as on the command line.
        model: The name of one of several models in a folder.
        seed: The seed for the new weights and for later training. By default, the source's.
        force: Replace an existing `output`, which then goes into its history.
        on_progress: Called with the bytes done and the total.

    Returns:
        Where the result is, how much larger it is, and whether its outputs are the source's.

    Raises:
        InputError: If the source is damaged or of a family that cannot grow, an option cannot take its value, or
            `output` exists. Nothing is changed.
        WorkError: If writing fails, for example on a full disk.
    """
    origin = find_source(path, model)
    structure = origin.read().whole()
    with errors_about(origin.path):
        family = _growable_family(structure)
    stored = read_undamaged(origin, on_progress)  # the result's new digests would hide any damage
    source = load_weights(stored, origin, options={}, seed=seed, may_lack=["optimizer"]).checkpoint()
    with errors_about(origin.path):
        before = family.upgrade(source).options
        small = family(family.options_type(before))
        sizes = _implicit_sizes(small.options, source) | _larger_values(small.options, options)
        large = build(family, before | sizes)
        assert isinstance(large, ConfigurableSwapFamily)
        result = with_own_options(replace(grown(source, small, large), options=source.options | sizes), sizes)
    if large.inputs != small.inputs:  # the preview batch no longer fits, and the loss will jump without a collapse
        record = TrainingRecord.of(source).continuing(source.iteration or 1, "", restarts=True)
        result = record.stored_in(replace(result, previews=None))

    if origin.prefix.is_same(destination(output, result).prefix):
        raise InputError(f"{output}: this is the model that is to grow.", remedy="Give another --output.")
    with open_output(output, result, origin, force) as writer:
        save(writer, result, origin, on_progress)
    changed = differing_options(small.options.values, large.options.values)
    return Growth(Saved.by(writer, result), changed, Pair(stored.parameters, result.parameters), is_exact(small, large))


def _growable_family(stored: Checkpoint) -> type[ConfigurableSwapFamily]:
    family = family_of(stored)
    if family and issubclass(family, ConfigurableSwapFamily):
        return family
    if stored.family is None:
        cause = "these are tensors without a model's options, so they cannot grow."
    else:
        reason = "its sizes are not options" if family else "ckpt does not know how its layers are connected"
        cause = f"a model of the family {stored.family} cannot grow, because {reason}."
    raise InputError(cause, remedy="Give a whole SAEHD or AMP model.")


def _implicit_sizes(current: Options, stored: Checkpoint) -> dict[str, Any]:
    """Return the sizes that a model derives from other options, or inherits. A larger copy must store them itself."""
    own = own_options(stored)
    return {
        name: current.values[name]
        for name, option in current.declared().items()
        if name not in own and (name in current.growable or option.shapes in stored.parts)
    }


def _larger_values(current: Options, given: Mapping[str, Any]) -> dict[str, Any]:
    """Validate the options that the user has set. None may shrink, and at least one must grow."""
    choices = ", ".join(f"{name} (now {current.values[name]})" for name in current.growable)
    values = {}
    for name, value in given.items():
        if name not in current.growable:
            option = current.declared().get(name)
            advice = "Change it afterwards with `ckpt edit`." if option and not option.fixed else f"Set {choices}."
            raise InputError(f"{name!r} is not one of this model's sizes.", remedy=advice)
        values[name] = current.declared()[name].read(value)
        if values[name] < current.values[name]:
            raise InputError(
                f"{name} is {current.values[name]}, and a model cannot shrink to {values[name]}.",
                remedy="Give a larger value, or start a smaller model with `ckpt init`.",
            )
    if all(value == current.values[name] for name, value in values.items()):
        raise InputError("nothing would grow.", remedy=f"With --set, give a larger value for any of {choices}.")
    return values
