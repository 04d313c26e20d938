"""What to do about each finding, as a command that can be pasted."""

import os
import shlex
from dataclasses import replace
from pathlib import Path

from ckpttool.checkpoint import Checkpoint
from ckpttool.health.copies import copies_of
from ckpttool.health.findings import FOREIGN, Finding
from ckpttool.health.losses import find_collapse
from ckpttool.store import discovery
from ckpttool.store.location import STATE, Location
from ckpttool.store.model_folder import ModelFolder
from ckpttool.store.single_files import WeightFile
from ckpttool.store.site import Site

# Their own remedies fit best: fetch the real file, wait for the writer, use the program that made the model.
_NOT_FOR_REPAIR = (*FOREIGN, "changed", "untrainable")


def with_remedies(location: Location, checkpoint: Checkpoint, findings: list[Finding]) -> list[Finding]:
    if not findings:
        return []
    location = owner_of(location)
    repair = f"`{command_line('repair', location)}`"

    def remedy(finding: Finding) -> str:
        if finding.code in _NOT_FOR_REPAIR:
            return finding.damage.remedy
        if finding.code == "collapse":
            return _after_collapse(location, checkpoint)
        if finding.code == "missing-state":
            return f"Do not start DeepFaceLab, which would overwrite the weights. Run {repair}."
        if finding.code == "missing-part" and not finding.is_error:
            reinit = command_line("edit", location, "--reinit", str(finding.part))
            return f"If you deleted it on purpose, DeepFaceLab or `{reinit}` starts it afresh. If not, run {repair}."
        if finding.code == "unknown-tensor" or (finding.code, finding.part) == ("non-finite", STATE):
            return f"If the previews look right, no harm is done. `{command_line('log', location)}` lists older saves."
        return f"Run {repair}."

    return [replace(finding, damage=finding.damage.with_remedy(remedy(finding))) for finding in findings]


def command_line(command: str, location: Location, *arguments: str) -> str:
    """`ckpt COMMAND` for this location and no other model, quoted for the system's shell."""
    path, model = str(location.path), []
    if isinstance(location, ModelFolder) and len(_models_in(location.site.folder)) > 1:
        stem = location.site.stem
        model = [f"--model={stem}"] if stem.startswith("-") else ["--model", stem]
    words = ["ckpt", command, f".{os.sep}{path}" if path.startswith("-") else path, *model, *arguments]
    return " ".join(map(_quoted, words))


def owner_of(location: Location) -> Location:
    """The model that a lone weight file is a part of; any other location itself."""
    if isinstance(location, WeightFile):
        for stem, files in _models_in(location.site.folder).items():
            if stem and location.path.name in files.values():
                return ModelFolder(Site(location.site.folder, stem))
    return location


def _after_collapse(location: Location, checkpoint: Checkpoint) -> str:
    collapse = find_collapse(checkpoint.loss_history, checkpoint.iteration or 0)
    assert collapse
    for copy in copies_of(location):
        if copy.iteration < collapse.iteration:
            last = f"The last copy from before is of iteration {copy.iteration:,}, in {copy.location.site.folder}"
            return f"{last}. To go back, run `{command_line('repair', location)}`."
    clip = command_line("edit", location, "--set", "clipgrad=true")
    return f"No copy from before is kept here. Put back one of your own; `{clip}` makes another collapse less likely."


def _models_in(folder: Path) -> dict[str, dict[str, str]]:
    return discovery.group_by_model(discovery.visible_files(folder))


def _quoted(word: str) -> str:
    if os.name != "nt":
        return shlex.quote(word)
    return word if shlex.quote(word.replace("\\", "/")) == word.replace("\\", "/") else f'"{word}"'
