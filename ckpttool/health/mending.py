"""Repairing a model where it stands, without going back in its training."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ckpttool.checkpoint import Checkpoint, Part
from ckpttool.families.family import Family
from ckpttool.formats.leras import is_optimizer_name, salvage_tensors
from ckpttool.formats.source import Source
from ckpttool.health import interruptions, restarts
from ckpttool.health.donors import Donors
from ckpttool.health.findings import FOREIGN, MISFITS, fit_findings
from ckpttool.health.plan import NoRepairError, Step
from ckpttool.health.rebuilding import rebuild_state, remains_of_state
from ckpttool.health.scan import scan_parts
from ckpttool.health.verification import Examination
from ckpttool.store.discovery import DATA
from ckpttool.store.location import STATE
from ckpttool.store.model_folder import ModelFolder
from ckpttool.tensor import Tensor


class Mending:
    """Turns `model` into a sound one, step by step. What it cannot mend stays in `broken`."""

    def __init__(self, live: Examination, donors: Donors) -> None:
        self.live, self.donors, self.location = live, donors, live.location
        self.model = live.checkpoint
        self.steps: list[Step] = []
        self.broken = {
            f.part: f.code for f in reversed(live.findings) if f.part and f.spoils_part and f.code not in MISFITS
        }
        """By part or `STATE`, the code of its damage."""
        self.temporaries = self.location.temporaries() if isinstance(self.location, ModelFolder) else {}
        self.remains = self.model if STATE not in self.broken else self._remains()
        steps = [part.step or 0 for part in self.model.parts.values()]
        self.iteration = self.remains.iteration or live.summary.iteration or max(steps, default=0) or None
        self.is_mixed = False
        """Whether the networks may be of two saves."""

    def run(self, given: Mapping[str, Any]) -> None:
        self._settle_interrupted_save()
        self._mend_state(given)
        for finding in fit_findings(self.location, self.model):
            if finding.part and (finding.is_error or finding.is_missing_network or self._was_missed(finding.part)):
                self.broken.setdefault(finding.part, finding.code)
        for name in sorted(self.broken, key=is_optimizer_name):
            if name in self.broken and not self._take_from_twin(name) and self.broken[name] not in FOREIGN:
                self._do_without_copy(name)

    def take(self, part: Part, step: Step) -> None:
        self.model = replace(self.model, parts=self.model.parts | {part.name: part})
        self._done(replace(step, part=part.name))

    def _done(self, step: Step) -> None:
        self.broken.pop(step.part or "", None)
        self.steps.append(step)

    def _take_state(self, state: Checkpoint, step: Step) -> None:
        own = self.model
        self.model = replace(
            state, parts=own.parts, name=own.name, family=own.family, seed=own.seed, metadata=own.metadata
        )
        self.iteration = state.iteration
        self._done(replace(step, part=STATE))

    def _remains(self) -> Checkpoint:
        if not isinstance(self.location, ModelFolder) or self.broken[STATE] in FOREIGN:
            return Checkpoint({})
        path = self.location.site.path(DATA)
        return remains_of_state(path if path.is_file() else self.temporaries.get(STATE, path))

    def _was_missed(self, part: str) -> bool:
        return any(finding.part == part and finding.code == "missing-part" for finding in self.live.findings)

    def _settle_interrupted_save(self) -> None:
        old, new = self.iteration, self.live.summary.iteration
        is_torn = bool(old and new and new > old)
        age = interruptions.age_of_networks(self.live, self.temporaries) if is_torn else None
        for name, path in self.temporaries.items():
            if not ((name in self.broken or age == "new") and self._adopt(name, path)):
                self.steps.append(Step("clear-temp", f"Clear away {path.name}", source=path))
        if age == "new" and self.iteration != new:
            self.iteration, self.model = new, replace(self.model, iteration=new)
            message = f"Finish the save of iteration {new:,}, whose networks were all written"
            loss = f"the losses after iteration {old:,}; an optimizer that was not written stays at that iteration"
            self.steps.append(Step("finish-save", message, loss))
        self.is_mixed = age == "mixed"

    def _adopt(self, name: str, path: Path) -> bool:
        step = Step("adopt-temp", f"Adopt {path.name}, which reads in full", source=path)
        if name == STATE and (state := interruptions.whole_state(path)):
            self._take_state(state, step)
        elif name != STATE and (part := interruptions.whole_part(path, name)):
            self.take(part, step)
        else:
            return False
        return True

    def _mend_state(self, given: Mapping[str, Any]) -> None:
        if STATE not in self.broken and not self._fits({}):
            if given and self._fits(given):
                self.model = replace(self.model, options=self.model.options | dict(given))
                self.steps.append(
                    Step("set-options", f"Set {', '.join(given)}, with which the weights fit", part=STATE)
                )
            elif self.live.summary.options and self._fits(self.live.summary.options):  # data.dat is another model's
                self.broken[STATE], self.remains = "shape-mismatch", Checkpoint({})
                self.iteration = self.live.summary.iteration or self.iteration
        if STATE not in self.broken or self._take_from_twin(STATE):
            return
        if self.broken[STATE] in FOREIGN or not isinstance(self.location, ModelFolder):
            raise NoRepairError
        self.model = replace(self.model, iteration=self.iteration or 1)
        if self.live.checkpoint.iteration == 0:
            self._done(Step("set-iteration", f"Set the iteration to {self.model.iteration:,}", part=STATE))
            return
        sound = self.model.with_parts(part for name, part in self.model.parts.items() if name not in self.broken)
        older = next((copy.checkpoint for copy in self.donors.earlier(self.iteration) if copy.is_sound(STATE)), None)
        self._take_state(*rebuild_state(self.location, sound, self.remains, self.live.summary, older, given))

    def _fits(self, changes: Mapping[str, Any]) -> bool:
        model = replace(self.model, options=self.model.options | dict(changes))
        codes = {finding.code for finding in fit_findings(self.location, model)}
        return not codes & {"shape-mismatch", "missing-tensor", *(["untrainable"] if changes else [])}

    def _take_from_twin(self, name: str) -> bool:
        twin = next((twin for twin in self.donors.twins(self.iteration) if twin.is_sound(name)), None)
        if twin:
            what, folder = "the options and losses" if name == STATE else name, twin.location.site.folder
            step = Step("copy-part", f"Take {what} from {folder}, a copy of this very save", source=folder)
            if name == STATE:
                self._take_state(twin.checkpoint, step)
            else:
                self.take(twin.checkpoint.parts[name], step)
        return twin is not None

    def _do_without_copy(self, name: str) -> None:
        if self.model.family is None:
            return
        is_missing = self.broken[name] == "missing-part"
        if is_optimizer_name(name) and not is_missing:
            self._restart_optimizer(name, self._whole_tensors(name))
        elif is_optimizer_name(name):
            del self.broken[name]  # as users delete it on purpose
        elif model := restarts.blueprint(self.model):
            self._do_without_network(model, name, is_missing)

    def _do_without_network(self, model: Family, name: str, is_missing: bool) -> None:
        if name not in model.parts:
            self._drop(name, "which the model does not use with its present options")
        elif (optimizer := restarts.optimizer_of(model, name)) is None:
            if copy := next((copy for copy in self.donors.earlier(self.iteration) if copy.is_sound(name)), None):
                folder = copy.location.site.folder
                message = f"Take {name}, which training never changes, from {folder}"
                self.take(copy.checkpoint.parts[name], Step("copy-part", message, source=folder))
        elif restarts.is_discriminator(model, name) and is_missing:
            del self.broken[name]
        elif restarts.is_discriminator(model, name) and self.broken[name] != "zero-run":
            step = Step("restart-part", f"Start {name} afresh", "what this discriminator had learnt")
            self.take(restarts.restarted(model, self.model, name, {}), step)
            self._restart_optimizer(optimizer, {})

    def _whole_tensors(self, name: str) -> dict[str, Tensor]:
        if self.broken[name] == "shape-mismatch":  # another model's
            return {}
        if part := self.model.parts.get(name):
            spoilt = {f.damage.tensor for f in self.live.findings if f.part == name and f.is_error}
            return {key: tensor for key, tensor in part.tensors.items() if key not in spoilt}
        paths = [
            path for path in (self.location.part_path(name), self.temporaries.get(name)) if path and path.is_file()
        ]
        tensors = salvage_tensors(Source.at(paths[0])) if paths else {}
        scans = scan_parts({name: Part(name, tensors, "optimizer")})[name]
        return {key: tensor for key, tensor in tensors.items() if scans[key].is_sound}

    def _restart_optimizer(self, name: str, kept: dict[str, Tensor]) -> None:
        part = Part(name, kept, "optimizer")
        others = [other for other in self.model.parts.values() if other.name != name]
        # An old model's options do not name its rule, which the slots then tell.
        model = restarts.blueprint(
            self.model.with_parts([*others, part] if "adabelief" not in self.model.options else others)
        )
        if model and name in model.parts:
            part = restarts.restarted(model, self.model, name, kept)
        elif not kept:
            self._drop(name, "which the program that trains the model then starts afresh")
            return
        count = sum(tensor is kept.get(key) for key, tensor in part.tensors.items())
        message = f"Keep the {count:,} whole tensors of {name}, and start the others" if count else f"Start {name}"
        loss = "optimizer state, which training builds up again; the loss may rise for a while"
        self.take(part, Step("restart-slots", f"{message} afresh", loss))

    def _drop(self, name: str, reason: str) -> None:
        self.model = self.model.with_parts(part for part in self.model.parts.values() if part.name != name)
        self._done(Step("drop-part", f"Leave out {name}, {reason}", f"all of {name}", name))
