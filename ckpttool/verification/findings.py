"""`Finding`, the report of one fault, and the findings that a checkpoint's structure alone reveals."""

from collections import defaultdict
from collections.abc import Container, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import groupby
from pathlib import Path
from typing import Literal

from ckpttool.checkpoint import Checkpoint
from ckpttool.errors import DamageCode, DamageError, InputError
from ckpttool.families.family import Family
from ckpttool.families.registry import build, family_of
from ckpttool.formats.keras.config import lambda_layers
from ckpttool.formats.leras import LERAS
from ckpttool.formats.leras.weights import is_optimizer, is_optimizer_name
from ckpttool.formats.pytorch.imports import foreign_classes, unsafe_pickle
from ckpttool.models.fit import is_discriminator, mismatches, missing_part
from ckpttool.store import STATE, Location, ReadResult
from ckpttool.text import quantity

MISFITS = (DamageCode.SHAPE_MISMATCH, DamageCode.MISSING_TENSOR, DamageCode.MISSING_PART)
FOREIGN = (DamageCode.NOT_A_CHECKPOINT, DamageCode.UNSAFE_PICKLE)
"""The codes which mean that some other kind of file stands in a checkpoint's place."""


@dataclass(frozen=True)
class Finding:
    """One thing that is wrong with a checkpoint.

    Attributes:
        severity: "error" for damage. "warning" for what a user may have done on purpose, or a fork does differently.
        damage: The file, the code, the cause and the remedy.
        part: The part that it concerns, `STATE` for the options, iteration and losses, or None for neither.
    """

    severity: Literal["error", "warning"]
    damage: DamageError
    part: str | None = None
    of_optimizer: bool = field(default=False, kw_only=True)
    """Whether a missing part was an optimizer. In a custom family, its name need not show that."""

    @property
    def code(self) -> DamageCode:
        """The kind of damage, such as "truncated"."""
        return self.damage.code

    @property
    def file(self) -> str:
        """The name of the file, without its folder."""
        return Path(self.damage.path).name or str(self.damage.path)

    @property
    def is_error(self) -> bool:
        return self.severity == "error"

    @property
    def spoils_part(self) -> bool:
        """Whether the part's values cannot be trusted."""
        return self.is_error or self.code == DamageCode.ZERO_RUN

    @property
    def is_missing_network(self) -> bool:
        return self.code == DamageCode.MISSING_PART and not (self.of_optimizer or is_optimizer_name(self.part or ""))

    @property
    def is_damage(self) -> bool:
        """Whether saved training was lost, or may have been. Every error means that, and so do some warnings."""
        return self.spoils_part or self.code in (DamageCode.TORN_SAVE, DamageCode.COLLAPSE)


def grouped(findings: list[Finding]) -> list[list[Finding]]:
    """Group findings that have the same severity, code and file."""
    groups: dict[tuple[str, str, str], list[Finding]] = defaultdict(list)
    for finding in findings:
        groups[finding.severity, finding.code, finding.file].append(finding)
    return list(groups.values())


def tally(findings: list[Finding]) -> str:
    """Return a count such as "2 errors and 1 warning"."""
    errors = sum(finding.is_error for finding in findings)
    counts = {"error": errors, "warning": len(findings) - errors}
    return " and ".join(quantity(count, word) for word, count in counts.items() if count)


def lost_part(path: Path, name: str, keys: Container[str]) -> Finding:
    """Return the finding for a part that was saved with these keys and is gone. For an optimizer it is a warning."""
    of_optimizer = is_optimizer(name, keys)
    damage = missing_part(path, name, is_optimizer=of_optimizer)
    return Finding("warning" if of_optimizer else "error", damage, name, of_optimizer=of_optimizer)


def structural_findings(location: Location, stored: ReadResult) -> list[Finding]:
    """Return the first fault of each part that shows without reading tensor data."""
    findings = [Finding("error", damage, part) for part, damage in stored.damage.items()]
    if STATE not in stored.damage:
        by_part = groupby(fit_findings(location, stored.checkpoint), lambda finding: finding.part)
        findings += [next(group) for part, group in by_part if part not in stored.damage]
    return findings + import_findings(location, stored.checkpoint)


def import_findings(location: Location, checkpoint: Checkpoint) -> list[Finding]:
    """Return the findings about what PyTorch or Keras would import or run to load the file."""
    code, classes = (check(location.path, checkpoint.globals) for check in (unsafe_pickle, foreign_classes))
    lambdas = lambda_layers(location.path, checkpoint.layers_with_code)
    warnings = [Finding("warning", damage, STATE) for damage in (classes, lambdas) if damage]
    return [Finding("error", code, STATE), *warnings] if code else warnings


def fit_findings(location: Location, checkpoint: Checkpoint) -> Iterator[Finding]:
    """Yield every difference between the stored parts and those of the model that the options describe."""
    family = family_of(checkpoint)
    if family is None:
        return
    try:
        checkpoint = family.upgrade(checkpoint)
        model = build(family, checkpoint.options)
    except InputError as error:
        cause, remedy = error.cause, error.remedy or "Until that is changed, ckpt cannot train it."
        yield Finding("warning", DamageError(location.path, DamageCode.UNTRAINABLE, cause, remedy), STATE)
        if location.has_file_per_part and location.format is not LERAS:
            yield from _lost_from_port(location, checkpoint, family)
        return
    for name, holder in model.parts.items():
        part = checkpoint.parts.get(name)
        found = list(mismatches(holder, name, part, location.part_path(name)))
        has_own_layers = part and len(part.tensors.keys() - holder.weights_by_key.keys()) > 1
        if has_own_layers and name in model.networks and is_discriminator(model, name):
            # Forks change the discriminator's layers. If that were an error, `repair` would discard its training.
            found = [damage for damage in found if damage.code != DamageCode.MISSING_TENSOR]
        for damage in found:
            is_deleted = damage.code == DamageCode.MISSING_PART and (
                holder.role == "optimizer" or family.may_be_deleted(name)
            )
            yield Finding(
                "warning" if is_deleted or damage.code == DamageCode.UNKNOWN_TENSOR else "error", damage, name
            )


def _lost_from_port(location: Location, checkpoint: Checkpoint, family: type[Family]) -> Iterator[Finding]:
    """Yield the networks that a PyTorch port's options call for, and that it lacks. It may have other networks."""
    with suppress(InputError):
        for name in build(family, family.upgrade(replace(checkpoint, parts={})).options).networks:
            if name not in checkpoint.parts:
                yield Finding("warning", missing_part(location.part_path(name), name, is_optimizer=False), name)
