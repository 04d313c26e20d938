"""DeepFaceLab's `data.dat`: a model's iteration, options, loss history and preview batch."""

from dataclasses import replace
from typing import Any

import numpy as np

from ckpttool.checkpoint import Checkpoint
from ckpttool.errors import DamageError
from ckpttool.formats.bounds import require_options, require_state, unreadable, within_limits
from ckpttool.formats.detect import require_pickle
from ckpttool.formats.inheritance import inheriting, own_options, owning
from ckpttool.formats.loss_filler import filled_up, without_filler
from ckpttool.formats.pickles import read_pickle, write_pickle
from ckpttool.formats.sink import Sink
from ckpttool.formats.source import Source
from ckpttool.table import Table


def read_state(source: Source) -> Checkpoint:
    """A checkpoint with everything but name, family and parts."""
    require_pickle(source)
    state, _ = read_pickle(source, tables=["loss_history"])
    match state:
        case {"iter": int() | np.integer() as iteration, "options": options, **rest} if _are_options(options):
            history = rest.pop("loss_history", Table())
            previews = rest.pop("sample_for_preview", None)
            if isinstance(history, Table) and 0 <= iteration < 2**63:
                checkpoint = Checkpoint(
                    {}, iteration=int(iteration), options=options, loss_history=history, previews=previews, extras=rest
                )
                with within_limits(source):
                    require_state(checkpoint)
                return inheriting(owning(replace(checkpoint, loss_history=without_filler(history)), options), {})
    raise DamageError(source.path, "not-a-checkpoint", "this pickle holds no model's iteration, options and losses")


def read_options(source: Source) -> dict[str, Any]:
    """The content of a `<family>_default_options.dat`."""
    require_pickle(source)
    options, _ = read_pickle(source)
    if not _are_options(options):
        raise DamageError(source.path, "not-a-checkpoint", "this pickle holds no options")
    with within_limits(source):
        require_options(options)
    return dict(options)


def stored_iteration(checkpoint: Checkpoint) -> int:
    """Never 0, at which DeepFaceLab takes a model for new and overwrites its weights."""
    return checkpoint.iteration or 1


def write_state(checkpoint: Checkpoint, sink: Sink) -> None:
    try:
        require_state(checkpoint)
    except ValueError as error:
        raise unreadable(error) from error
    own = own_options(checkpoint)
    state = {
        "iter": stored_iteration(checkpoint),
        "options": own,
        "loss_history": filled_up(checkpoint),
        "sample_for_preview": checkpoint.previews,
    }
    write_pickle(state | owning(checkpoint, own).extras, sink)


def _are_options(value: Any) -> bool:
    return isinstance(value, dict) and all(isinstance(key, str) for key in value)
