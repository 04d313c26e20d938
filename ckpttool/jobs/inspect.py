"""`ckpt inspect`: describing a checkpoint from its structure, without reading tensor data."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ckpttool.checkpoint import Checkpoint, Part
from ckpttool.engines import engine_for_cpu, use_engine
from ckpttool.errors import DamageCode, DamageError
from ckpttool.families.dfl.inference import Inference, infer_options
from ckpttool.families.registry import AnyFamily
from ckpttool.formats.leras.file_names import split_stem
from ckpttool.formats.pytorch import optimizers
from ckpttool.jobs.opening import find_source, with_void_dtype
from ckpttool.models.graph import LayerSummary, layer_graph
from ckpttool.optim.keys import EMA, parse_slot_key, rules_for
from ckpttool.store import AnyPath, Entry, Location, find_candidates, list_entries
from ckpttool.verification.findings import Finding, structural_findings
from ckpttool.verification.remedies import with_verify_as_remedy

# The option that names the rule of a GAN's optimizers. For all others it is "optimizer".
_RULE_OPTIONS = {"d_opt": "d_trainer", "g_opt": "g_trainer"}


@dataclass(frozen=True)
class Inspection:
    """What `inspect` found.

    Attributes:
        path: The file or folder that was read.
        format: The name of its format.
        checkpoint: As much as could be read.
        findings: The first fault of each part that could not be read, or that does not fit the model's options.
        history: Snapshots, kept saves and DeepFaceLab's autobackups, newest first.
    """

    path: Path
    format: str
    checkpoint: Checkpoint
    findings: list[Finding]
    history: list[Entry]

    @property
    def is_damaged(self) -> bool:
        """Whether any finding is an error. `verify` may find more, since it also reads the values."""
        return any(finding.is_error for finding in self.findings)


@dataclass(frozen=True)
class ListedModel:
    """One of several models in a folder."""

    name: str | None
    family: str | None
    iteration: int | None


@dataclass(frozen=True)
class OptimizerSummary:
    """An optimizer's update rule, its step count, and whether it holds moving averages of the weights."""

    rules: list[str]
    """More than one if the slots fit several rules, or if a TensorFlow checkpoint holds several optimizers."""
    step: int | None
    has_averages: bool
    settings: Sequence[dict[Any, Any]] = ()
    """For a PyTorch optimizer, the settings of each group of weights."""

    @property
    def rule(self) -> str | None:
        """The rule, if there is exactly one."""
        return self.rules[0] if len(self.rules) == 1 else None


def inspect(path: AnyPath, *, model: str | None = None, void_dtype: str | Sequence[str] | None = None) -> Inspection:
    """Describe a checkpoint, even a damaged one, without reading its tensor data.

    Args:
        path: As in `open_checkpoint`.
        model: The name of one of several models in a folder.
        void_dtype: As in `open_checkpoint`.

    Returns:
        The structure and the history. Damage to a part of a model is among the `findings`, and is not raised.

    Raises:
        InputError: If the path leads to no checkpoint or to several, or nothing of it can be read.
    """
    location = with_void_dtype(find_source(path, model), void_dtype)
    stored = location.read()
    findings = with_verify_as_remedy(location, structural_findings(location, stored))
    return Inspection(location.path, location.format.name, stored.checkpoint, findings, list_entries(location))


def several_models(path: AnyPath, *, model: str | None = None) -> list[ListedModel]:
    """Return the models that `path` and `model` may mean if there are several, and otherwise none."""
    return list(map(_listed, find_candidates(path, model)))


def rebuilt_layers(inspection: Inspection, family: AnyFamily | None, engine: str | None) -> list[LayerSummary] | None:
    """Rebuild the model's layers, or return None if it is too damaged. Only a missing state is no obstacle."""
    errors = {finding.code for finding in inspection.findings if finding.is_error}
    with use_engine(engine_for_cpu(engine)):
        return layer_graph(inspection.checkpoint, family) if errors <= {DamageCode.MISSING_STATE} else None


def optimizer_summary(checkpoint: Checkpoint, part: Part) -> OptimizerSummary:
    """Describe an optimizer part. The rule is told from the names of its slots, and from the options."""
    if settings := optimizers.settings_of(part):
        return OptimizerSummary(optimizers.rules_of(part), optimizers.step_of(part), False, settings)
    if part.roles:
        roles = part.roles.values()
        # Glow's Adam and Adamax name their slots alike.
        named = (("adam", "adamax") if role.slot == "adam_m2" else (role.rule,) for role in roles)
        rules = sorted({rule for each in named for rule in each if rule})
        return OptimizerSummary(rules, checkpoint.iteration, any(role.kind == "ema" for role in roles))
    rules = rules_for(part.tensors)
    stored = checkpoint.options.get(_RULE_OPTIONS.get(part.name, "optimizer"))
    has_averages = any(slot and slot[0] == EMA for slot in map(parse_slot_key, part.tensors))
    return OptimizerSummary([stored] if isinstance(stored, str) and stored in rules else rules, part.step, has_averages)


def _listed(location: Location) -> ListedModel:
    state = Checkpoint({})
    with suppress(DamageError):
        state = location.read_state()
    name, family = split_stem(location.full_name) if location.has_file_per_part else (location.full_name, state.family)
    return ListedModel(name, family, state.iteration)


def inferred_options(checkpoint: Checkpoint) -> Inference | None:
    """Return the options that the shapes reveal, for a model that has lost its own. Otherwise return None."""
    if checkpoint.iteration is not None or checkpoint.has_one_namespace:
        return None
    found = infer_options(checkpoint.family, checkpoint.parts)
    return found if found.options else None
