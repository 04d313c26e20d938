"""Looking inside a checkpoint."""

from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from ckpttool.checkpoint import Checkpoint, Part
from ckpttool.errors import DamageError
from ckpttool.formats.detect import Format
from ckpttool.health.findings import Finding, structural_findings
from ckpttool.optim.rules import rule_of
from ckpttool.store import history
from ckpttool.store.access import AnyPath
from ckpttool.store.discovery import split_stem
from ckpttool.store.locate import find, find_all
from ckpttool.store.model_folder import ModelFolder
from ckpttool.tensor import Tensor


@dataclass(frozen=True)
class Inspection:
    """`checkpoint` has what could be read, and `findings` says what could not, or does not fit."""

    path: Path
    format: Format
    checkpoint: Checkpoint
    findings: list[Finding]
    kept: list[Path]
    """Earlier states that ckpt has kept."""
    backups: list[Path]
    """DeepFaceLab's autobackups."""

    @property
    def is_damaged(self) -> bool:
        return any(finding.severity == "error" for finding in self.findings)


@dataclass(frozen=True)
class ListedModel:
    name: str | None
    family: str | None
    iteration: int | None


def inspect(path: AnyPath, *, model: str | None = None) -> Inspection:
    """All that can be told without reading tensor data, of a damaged model too."""
    location = find(Path(path), model)
    reading = location.read()
    findings = structural_findings(location, reading)
    kept = history.entries(location.site)
    return Inspection(location.path, location.format, reading.checkpoint, findings, kept, location.backups())


def several_models(path: AnyPath, *, model: str | None = None) -> list[ListedModel]:
    """The models that `path` and `model` may mean, if there is more than one."""
    locations = find_all(Path(path), model)
    folders = [location for location in locations if isinstance(location, ModelFolder)] if len(locations) > 1 else []
    return [ListedModel(*split_stem(folder.site.stem), _iteration(folder)) for folder in folders]


def optimizer_rule(part: Part) -> str | None:
    return rule_of(part.tensors) if part.role == "optimizer" else None


def matching_tensors(part: Part, pattern: str | None) -> dict[str, Tensor]:
    """The tensors whose key matches the glob, with or without the part in front and the `:0` behind."""
    if pattern is None:
        return part.tensors

    def matches(key: str) -> bool:
        names = (prefix + name for prefix in ("", f"{part.name}/") for name in (key, key.removesuffix(":0")))
        return any(fnmatchcase(name, pattern) for name in names)

    return {key: tensor for key, tensor in part.tensors.items() if matches(key)}


def _iteration(folder: ModelFolder) -> int | None:
    try:
        return folder.read_state().iteration
    except DamageError:
        return None
