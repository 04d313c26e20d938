"""Making `data.dat` anew from what else is on disk."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ckpttool.checkpoint import Checkpoint
from ckpttool.errors import InputError
from ckpttool.families.inference import infer_options
from ckpttool.families.registry import known_family
from ckpttool.formats.inheritance import inheriting, own_options, owning
from ckpttool.formats.loss_filler import without_filler
from ckpttool.formats.pickles.reader import salvage_dict
from ckpttool.formats.source import Source
from ckpttool.formats.summary import Summary
from ckpttool.health.plan import NoRepairError, Step
from ckpttool.health.remedies import command_line
from ckpttool.store.discovery import SUMMARY
from ckpttool.store.model_folder import ModelFolder
from ckpttool.table import Table
from ckpttool.text import some_of


def remains_of_state(path: Path) -> Checkpoint:
    """What stands before the damage. The iteration and the options come first in the file, so they often do."""
    entries = salvage_dict(Source.at(path), tables=["loss_history"]) if path.is_file() else {}
    iteration, options, history = (entries.get(key) for key in ("iter", "options", "loss_history"))
    return Checkpoint(
        {},
        iteration=int(iteration) if isinstance(iteration, int | np.integer) and iteration > 0 else None,
        options=options if isinstance(options, dict) and all(isinstance(key, str) for key in options) else {},
        loss_history=without_filler(history) if isinstance(history, Table) else Table(),
    )


def rebuild_state(
    location: ModelFolder,
    model: Checkpoint,
    remains: Checkpoint,
    summary: Summary,
    older: Checkpoint | None,
    given: Mapping[str, Any],
) -> tuple[Checkpoint, Step]:
    """`model` with options and losses again. `older` is an earlier state of it, and `given` a user's options."""
    inference = infer_options(model.family, model.parts)
    if wrong := _contradicted(given, inference.options):
        shown = ", ".join(f"{name}={inference.options[name]}" for name in wrong)
        raise InputError(f"{location.path}: --set disagrees with the weights, whose shapes show {shown}.")
    witnesses = {
        "what is left of it": remains.options,
        "the summary": summary.options,
        "an earlier copy": own_options(older) if older else {},
    }
    witnesses = {name: told for name, told in witnesses.items() if not _contradicted(told, inference.options)}
    if unknown := [
        name for name in inference.unknown if not any(name in told for told in (*witnesses.values(), given))
    ]:
        raise _unrevealed(location, summary, unknown, inference.options, given)
    options: dict[str, Any] = {}
    sources, is_complete = ["--set"] if given else [], False
    for name, told in (witnesses | {"the shapes": inference.options}).items():
        if new := {key: value for key, value in told.items() if key not in options}:
            options |= new
            sources.append(name)
        # A complete list also tells which options the model did not have.
        if is_complete := bool(told) and name != "the shapes" and (name != "the summary" or summary.is_complete):
            break
    options |= given
    if not options and known_family(model.family) is None:
        raise NoRepairError(f"Nothing on disk tells the options of this {model.family} model. Give them with --set.")
    state = owning(replace(model, options=options, extras=older.extras if older else {}), options)
    if is_complete:
        state = inheriting(state, location.default_options() | inference.options)
    if state.options.get("gan_power") and "GAN" in model.parts and "gan_patch_size" not in state.options:
        raise _unrevealed(location, summary, ["gan_patch_size"], inference.options, given)
    state = state if is_complete else with_defaults(state)
    defaults = [] if is_complete else [name for name in state.options if name not in options]

    history = max(remains.loss_history, older.loss_history if older else Table(), key=len)
    losses = ["the preview batch"]
    if len(history) < (model.iteration or 0):
        losses.append(f"the loss history after row {len(history):,}" if len(history) else "the loss history")
    if defaults:
        losses.append(f"the values of {some_of(defaults)}, which take their defaults")
    if "the summary" in sources and summary.options.get("pretrain"):
        losses.append("the options that pretraining overrides, such as random_warp, which keep the overriding values")
    message = f"Rebuild data.dat at iteration {model.iteration:,}, with options from {', '.join(sources) or 'nowhere'}"
    return replace(state, loss_history=history, previews=None), Step("rebuild-state", message, "; ".join(losses))


def with_defaults(checkpoint: Checkpoint) -> Checkpoint:
    """Give a model whose list of options is lost the built-in default of each option that is still unknown.

    They are stored, as DeepFaceLab would otherwise fill the gaps from whichever model was made last in the folder,
    `pretrain` included. The exception is `eyes_mouth_prio`, the only one that a fork's model does not have.
    """
    family = known_family(checkpoint.family)
    try:
        defaults = family.options_type(checkpoint.options).to_store() if family else {}
    except InputError:  # a fork's own values, which stay as the summary has them
        return checkpoint
    lacking = {name: value for name, value in defaults.items() if name not in (*checkpoint.options, "eyes_mouth_prio")}
    return inheriting(replace(checkpoint, options=checkpoint.options | lacking), defaults)


def _contradicted(told: Mapping[str, Any], proven: Mapping[str, Any]) -> list[str]:
    """The optimizer and the GAN may have been replaced since, so what they show contradicts nothing."""
    names = [name for name in proven if name in told and name not in ("adabelief", "gan_dims")]
    return [name for name in names if _visible(name, told[name]) != _visible(name, proven[name])]


def _visible(name: str, value: Any) -> object:
    base, _, letters = str(value).partition("-")
    return (base, set(letters) - set("uc")) if name == "archi" else str(value)


def _unrevealed(
    folder: ModelFolder, summary: Summary, names: list[str], proven: Mapping[str, Any], given: Mapping[str, Any]
) -> NoRepairError:
    why = f"there is no {folder.site.path(SUMMARY).name}"
    if SUMMARY in folder.files():
        why = f"the summary {'is of another model' if _contradicted(summary.options, proven) else 'has no such line'}"
    sentences = [f"Nothing reveals {' and '.join(names)} ({why}), and a wrong guess would load but ruin the model."]
    if "archi" in names and "archi" in proven:
        sentences.append(f"The shapes show {proven['archi']}, but not the letters u and c.")
    last = folder.default_options()
    if last.keys() >= {*names} and not _contradicted(last, proven):
        values = " and ".join(f"{name}={last[name]}" for name in names)
        sentences.append(f"The model last created in this folder, which may be another one, had {values}.")
    settings = {**given, **{name: name.upper() for name in names}}
    flags = [word for name, value in settings.items() for word in ("--set", f"{name}={value}")]
    return NoRepairError(f"{' '.join(sentences)} Fill in what you chose: `{command_line('repair', folder, *flags)}`.")
