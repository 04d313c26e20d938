"""What a checkpoint's structure alone shows to be wrong."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from ckpttool.checkpoint import Checkpoint
from ckpttool.errors import DamageError, InputError
from ckpttool.families.registry import build, known_family
from ckpttool.health.fit import misfit
from ckpttool.store.location import STATE, Location, Reading


@dataclass(frozen=True)
class Finding:
    """An error is damage. A warning is something that a user may have done on purpose, or a fork's own way."""

    severity: Literal["error", "warning"]
    damage: DamageError


def structural_findings(location: Location, reading: Reading) -> list[Finding]:
    findings = [Finding("error", damage) for damage in reading.damage.values()]
    if STATE not in reading.damage:
        findings += [finding for part, finding in _misfits(location, reading.checkpoint) if part not in reading.damage]
    return findings


def _misfits(location: Location, checkpoint: Checkpoint) -> Iterator[tuple[str, Finding]]:
    family = known_family(checkpoint.family)
    if family is None:
        return
    try:
        checkpoint = family.upgrade(checkpoint)
        model = build(family, checkpoint.options)
    except InputError as error:
        cause, _, remedy = str(error).removesuffix(".").partition(". ")
        remedy = f"{remedy or 'Until that is changed, ckpt cannot train it'}."
        yield STATE, Finding("warning", DamageError(location.path, "untrainable", cause, remedy))
        return
    for name, holder in model.parts.items():
        if damage := misfit(holder, name, checkpoint.parts.get(name), location.part_path(name)):
            is_deleted = damage.code == "missing-part" and (holder.role == "optimizer" or family.may_be_deleted(name))
            yield name, Finding("warning" if is_deleted or damage.code == "unknown-tensor" else "error", damage)
