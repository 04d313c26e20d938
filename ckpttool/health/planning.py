"""Choosing the repair that loses the least training.

First choice is to mend the model at its own iteration. Next is to go back to the last whole copy. Only where there
is none are networks of different iterations put together.
"""

import logging
from collections.abc import Mapping
from dataclasses import replace
from itertools import chain
from typing import Any

from ckpttool.families.registry import known_family
from ckpttool.health.donors import Donors, is_whole
from ckpttool.health.findings import FOREIGN, Finding, fit_findings
from ckpttool.health.losses import find_collapse
from ckpttool.health.mending import Mending
from ckpttool.health.plan import NoRepairError, Plan, Step
from ckpttool.health.remedies import command_line
from ckpttool.health.scan import OnProgress
from ckpttool.health.verification import Examination, examine
from ckpttool.store.location import STATE, Location

log = logging.getLogger(__name__)


def plan_repair(location: Location, options: Mapping[str, Any], on_progress: OnProgress | None = None) -> Plan:
    """Changes nothing. `options` are for what nothing on disk reveals."""
    live = examine(location, on_progress)
    for finding in live.findings:
        if finding.code == "changed":
            raise finding.damage
    family = known_family(live.checkpoint.family)
    donors = Donors(live, on_progress)
    mending, obstacle = Mending(live, donors), None
    try:
        mending.run(family.options_type.read_changes(options) if family else options)
    except NoRepairError as error:
        obstacle = str(error)
    plan = _going_back(mending) or _staying(mending, obstacle)
    if options and not obstacle and not any(step.action in ("rebuild-state", "set-options") for step in plan.steps):
        log.warning("--set is not needed here, and is passed over. To change options, use `ckpt edit`.")
    return plan


def _going_back(mending: Mending) -> Plan | None:
    live, donors, iteration = mending.live, mending.donors, mending.iteration
    collapse = find_collapse(mending.model.loss_history, mending.model.iteration or 0)
    if not (mending.broken or mending.is_mixed or collapse):
        return None
    copies = donors.earlier(collapse.iteration - 1 if collapse else iteration)
    if _errors(mending):
        copies = chain(copies, donors.later(iteration))
    passed_over = []
    for copy in copies:
        if is_whole(copy):
            break
        passed_over.append(copy.location.site.folder.name)
    else:
        return None
    # A save that an adopted .tmp makes usable is worth more than an older one.
    is_usable = not (mending.broken or collapse) and any(step.action == "adopt-temp" for step in mending.steps)
    if is_usable and copy.checkpoint.iteration != iteration:
        return None
    seed = live.checkpoint.seed if copy.checkpoint.seed is None else copy.checkpoint.seed
    result = replace(copy.checkpoint, name=live.checkpoint.name or copy.checkpoint.name, seed=seed)
    return Plan(live.findings, iteration, [_step_back(copy, iteration, passed_over)], result)


def _step_back(copy: Examination, iteration: int | None, passed_over: list[str]) -> Step:
    folder, target = copy.location.site.folder, copy.checkpoint.iteration
    message = f"Go back to the whole copy in {folder}" + (f", of iteration {target:,}" if target else "")
    if passed_over:
        message += f" (passing over {', '.join(passed_over)}: damaged too)"
    loss = "whatever was trained or changed after that copy was made"
    if iteration and target and target < iteration:
        loss = f"{iteration - target:,} iterations of training"
    return Step("go-back", message, loss, source=folder)


def _staying(mending: Mending, obstacle: str | None) -> Plan:
    live, iteration = mending.live, mending.iteration
    if STATE not in mending.broken:
        _mix_in(mending)
    if errors := _errors(mending):
        return Plan(live.findings, iteration, obstacle=obstacle or _without_copy(mending, errors))
    if any(finding.is_error for finding in fit_findings(live.location, mending.model)):
        return Plan(live.findings, iteration, obstacle="The files that are left do not belong to one model.")
    steps = mending.steps
    if any(map(_is_about_notes, live.findings)):
        steps.append(Step("rewrite-notes", "Write ckpt's record of the digests anew", "the stored seed"))
    if steps and mending.is_mixed:
        message = f"Keep networks of two saves together: iterations {iteration:,} and {live.summary.iteration:,}"
        steps.append(Step("mix-saves", message, "their fit to one another, until training has restored it"))
    unmended = [
        finding.code
        for finding in live.findings
        if finding.is_damage
        and (finding.part in mending.broken or finding.code == "collapse" or (mending.is_mixed and not steps))
    ]
    if unmended:
        obstacle = f"No whole copy is kept from before the {unmended[0]}. The model loads, and can be trained as it is."
    return Plan(live.findings, iteration, steps, mending.model if steps else None, obstacle)


def _mix_in(mending: Mending) -> None:
    for name in _errors(mending):
        if copy := next((copy for copy in mending.donors.earlier(mending.iteration) if copy.is_sound(name)), None):
            folder, theirs, ours = copy.location.site.folder, copy.checkpoint.iteration, mending.iteration
            message = f"Take {name} alone from {folder}. This mixes iteration {theirs or 0:,} with {ours or 0:,}"
            loss = f"the later training of {name}, and its fit to the other networks until training has restored it"
            mending.take(copy.checkpoint.parts[name], Step("mix-part", message, loss, source=folder))


def _errors(mending: Mending) -> list[str]:
    """What is still broken, less what a model loads with: a run of zeros, or a part that users delete."""
    return [
        name
        for name, code in mending.broken.items()
        if code != "zero-run" and not (code == "missing-part" and _may_be_deleted(mending, name))
    ]


def _may_be_deleted(mending: Mending, part: str) -> bool:
    family = known_family(mending.model.family)
    return family is not None and family.may_be_deleted(part)


def _without_copy(mending: Mending, errors: list[str]) -> str:
    what = "the model" if STATE in errors else " and ".join(sorted(errors))
    advice = "Put back a copy of your own."
    if any(mending.broken[name] in FOREIGN for name in errors):
        advice = "Fetch the real files. If one is lost for good, move what stands in its place away, and repair again."
    elif all(_may_be_deleted(mending, name) for name in errors):
        reinit = command_line("edit", mending.location, *(word for name in errors for word in ("--reinit", name)))
        advice = f"Put back a copy of your own, or give up what it had learnt with `{reinit}`."
    return f"Neither ckpt's history nor an autobackup holds a sound copy of {what}. {advice}"


def _is_about_notes(finding: Finding) -> bool:
    return finding.code == "malformed" and finding.part is None
