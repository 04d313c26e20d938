"""Getting back a model's options, iteration and losses."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ckpttool.checkpoint import Checkpoint
from ckpttool.health.findings import FOREIGN, fit_findings
from ckpttool.health.mending import Mending
from ckpttool.health.plan import NoRepairError, Step
from ckpttool.health.rebuilding import rebuild_state
from ckpttool.store.location import STATE
from ckpttool.store.model_folder import ModelFolder


def check_options(mending: Mending, given: Mapping[str, Any]) -> None:
    """Where the weights do not fit the options, the options may be what is wrong."""
    summary = mending.live.summary
    if STATE in mending.broken or _fits(mending, {}):
        return
    if given and _fits(mending, given):
        _set_options(mending, given, "as given")
    elif summary.options and _fits(mending, summary.options):
        if summary.iteration == mending.iteration:
            stored = mending.model.options
            wrong = {key: value for key, value in summary.options.items() if str(stored.get(key)) != str(value)}
            _set_options(mending, wrong, "as the summary says")
        else:  # data.dat is another model's
            mending.broken[STATE], mending.remains = "shape-mismatch", Checkpoint({})
            mending.iteration = summary.iteration or mending.iteration


def mend_state(mending: Mending, given: Mapping[str, Any]) -> None:
    if STATE not in mending.broken or mending.take_from_twin(STATE):
        return
    if mending.broken[STATE] in FOREIGN or not isinstance(mending.location, ModelFolder) or not mending.model.parts:
        raise NoRepairError
    model = mending.model = replace(mending.model, iteration=mending.iteration or 1)
    if mending.live.checkpoint.iteration == 0:
        mending.done(Step("set-iteration", f"Set the iteration to {model.iteration:,}"))
        return
    sound = model.with_parts(part for name, part in model.parts.items() if name not in mending.broken)
    older = next((copy.checkpoint for copy in mending.donors.earlier(mending.iteration, STATE)), None)
    mending.take_state(*rebuild_state(mending.location, sound, mending.remains, mending.live.summary, older, given))


def _set_options(mending: Mending, changes: Mapping[str, Any], how: str) -> None:
    mending.model = replace(mending.model, options=mending.model.options | dict(changes))
    settings = ", ".join(f"{key}={value}" for key, value in changes.items())
    mending.done(Step("set-options", f"Set {settings}, {how}. With that the weights fit"))


def _fits(mending: Mending, changes: Mapping[str, Any]) -> bool:
    model = replace(mending.model, options=mending.model.options | dict(changes))
    codes = {finding.code for finding in fit_findings(mending.location, model)}
    return not codes & {"shape-mismatch", "missing-tensor", *(["untrainable"] if changes else [])}
