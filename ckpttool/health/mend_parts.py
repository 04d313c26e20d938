"""Getting back networks and optimizers: from a copy of the same save, or afresh where training can afford that."""

from ckpttool.checkpoint import Part
from ckpttool.families.family import Family
from ckpttool.formats.leras import is_optimizer_name, salvage_tensors
from ckpttool.formats.source import Source
from ckpttool.health import restarts
from ckpttool.health.findings import FOREIGN, fit_findings
from ckpttool.health.mending import Mending
from ckpttool.health.plan import Step
from ckpttool.health.scan import scan_parts
from ckpttool.tensor import Tensor


def mend_parts(mending: Mending) -> None:
    broken = mending.broken
    # A model that was written without its optimizers has no finding about them, and is left so.
    missed = {finding.part: finding for finding in mending.live.findings if finding.code == "missing-part"}
    is_built = restarts.blueprint(mending.model) is not None
    for finding in fit_findings(mending.location, mending.model) if is_built else missed.values():
        if finding.part and (finding.is_error or finding.is_missing_network or finding.part in missed):
            broken.setdefault(finding.part, finding.code)
    for name in sorted(broken, key=is_optimizer_name):
        if name not in broken or mending.take_from_twin(name) or broken[name] in FOREIGN or not mending.model.family:
            continue
        if is_optimizer_name(name):
            _restart_optimizer(mending, name, _whole_tensors(mending, name))
        elif model := restarts.blueprint(mending.model):
            _do_without_network(mending, model, name)


def _do_without_network(mending: Mending, model: Family, name: str) -> None:
    if name not in model.parts:
        _drop(mending, name, "which the model does not use with its present options")
    elif (optimizer := restarts.optimizer_of(model, name)) is None:
        if copy := next(mending.donors.earlier(mending.iteration, name), None):
            message = f"Take {name}, which training never changes, from {copy}"
            mending.take(copy.checkpoint.parts[name], Step("copy-part", message, source=copy.entry.path))
    elif restarts.is_discriminator(model, name) and mending.broken[name] != "zero-run":
        step = Step("restart-part", f"Start {name} afresh", "what this discriminator had learnt")
        mending.take(restarts.restarted(model, mending.model, name, {}), step)
        _restart_optimizer(mending, optimizer, {})


def _whole_tensors(mending: Mending, name: str) -> dict[str, Tensor]:
    findings = [finding for finding in mending.live.findings if finding.part == name]
    codes = {mending.broken[name], *(finding.code for finding in findings)}
    if mending.broken[name] == "shape-mismatch" or codes >= {"missing-tensor", "unknown-tensor"}:  # another model's
        return {}
    if part := mending.model.parts.get(name):
        spoilt = {finding.damage.tensor for finding in findings}
        return {key: tensor for key, tensor in part.tensors.items() if key not in spoilt}
    paths = (mending.location.part_path(name), mending.temporaries.get(name))
    tensors = next((salvage_tensors(Source.at(path)) for path in paths if path and path.is_file()), {})
    scans = scan_parts(mending.model.with_parts([Part(name, tensors, "optimizer")]))[name]
    return {key: tensor for key, tensor in tensors.items() if scans[key].is_sound}


def _restart_optimizer(mending: Mending, name: str, kept: dict[str, Tensor]) -> None:
    part, stored = Part(name, kept, "optimizer"), mending.model
    others = [other for other in stored.parts.values() if other.name != name]
    # An old model's options do not name its rule, which the slots then tell.
    model = restarts.blueprint(stored.with_parts(others if "adabelief" in stored.options else [*others, part]))
    if model is None:
        if mending.broken[name] == "missing-part":
            del mending.broken[name]
        else:
            _drop(mending, name, f"as ckpt cannot make it for this model; resume with --reinit {name}")
        return
    if name not in model.parts:
        _drop(mending, name, "which the model does not use with its present options")
        return
    part = restarts.restarted(model, stored, name, kept)
    count = sum(tensor is kept.get(key) for key, tensor in part.tensors.items())
    what = f"Keep {count:,} of the {len(part.tensors):,} tensors of {name}, and start the others"
    loss = "optimizer state, which training builds up again; the loss may rise for a while"
    mending.take(part, Step("restart-slots", f"{what if count else f'Start {name}'} afresh", loss))


def _drop(mending: Mending, name: str, reason: str) -> None:
    mending.model = mending.model.with_parts(part for part in mending.model.parts.values() if part.name != name)
    mending.done(Step("drop-part", f"Leave out {name}, {reason}", f"all of {name}", name))
