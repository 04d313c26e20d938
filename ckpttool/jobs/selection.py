"""Choosing and renaming tensors: `convert`'s `--part`, `--include`, `--exclude` and `--rename-key`."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from ckpttool.checkpoint import Checkpoint, Omitted, Part
from ckpttool.errors import InputError
from ckpttool.formats.safetensors import with_dropped_restored
from ckpttool.nesting import ORDERED_DICT, Instance, bare
from ckpttool.tensor import Tensor
from ckpttool.text import some_of

log = logging.getLogger(__name__)


def matching_tensors(part: Part, pattern: str | None) -> dict[str, Tensor]:
    """Return the tensors whose key matches a glob, with or without the part in front and the `:0` at the end."""
    if pattern is None:
        return part.tensors

    def matches(key: str) -> bool:
        names = (prefix + name for prefix in ("", f"{part.name}/") for name in (key, key.removesuffix(":0")))
        return any(fnmatchcase(name, pattern) for name in names)

    return {key: tensor for key, tensor in part.tensors.items() if matches(key)}


@dataclass(frozen=True)
class Selection:
    """Which tensors of a checkpoint are to be written, and under which keys. The fields apply in this order.

    Attributes:
        parts: The names of the parts to keep. If empty, all are kept.
        keep_optimizer: Whether the parts that are not networks are kept.
        include: Globs, of which a tensor must match one. If empty, all tensors are kept.
        exclude: Globs, of which a tensor must match none.
        renames: Regular expressions with their replacements, as for `re.sub`. Each sees the result of the one before.
    """

    parts: Sequence[str]
    keep_optimizer: bool
    include: Sequence[str]
    exclude: Sequence[str]
    renames: Sequence[tuple[str, str]]

    def apply(self, checkpoint: Checkpoint) -> Checkpoint:
        """Return the chosen tensors under their new keys.

        Raises:
            InputError: A part or a glob matches nothing, nothing is left, or the renaming is invalid.
        """
        if goes_by_key := self.include or self.exclude or self.renames:
            checkpoint = with_dropped_restored(checkpoint)
        parts = self._chosen_parts(checkpoint)
        chosen = replace(checkpoint.with_parts(parts), omitted=self._chosen_omitted(checkpoint))
        if goes_by_key:
            keys = self._renamed(self._chosen_keys(parts))
            chosen = chosen.with_keys(lambda part, key: keys[part.name].get(key))
        if self.renames:
            chosen = chosen.with_parts(map(self._with_module_names, chosen.parts.values()))
        if len(set(self.parts)) == 1:
            chosen = replace(chosen, nesting=None)
        if checkpoint.family is None or _is_still_a_model(checkpoint, chosen):
            return chosen
        message = "These tensors are no longer a whole %s model, so its options and losses are left out."
        log.warning(message, checkpoint.family, extra={"once": True})
        return Checkpoint(chosen.parts, metadata=chosen.metadata, omitted=chosen.omitted)

    def _chosen_parts(self, checkpoint: Checkpoint) -> list[Part]:
        for name in self.parts:
            if name not in checkpoint.parts:
                raise InputError(f"it has no part {name}. Its parts are {some_of(list(checkpoint.parts), 20)}.")
        parts = [part for part in checkpoint.parts.values() if part.name in self.parts or not self.parts]
        if self.keep_optimizer:
            return parts
        if not (networks := [part for part in parts if part.role == "weights"]):
            holder = "the chosen parts hold" if self.parts else "it holds"
            raise InputError(f"{holder} no weights, so nothing would be left. Leave out --no-optimizer.")
        if others := [key for part in parts if part.role == "other" for key in part.tensors]:
            log.warning(
                "--no-optimizer keeps only weights, and so leaves out %s.", some_of(others), extra={"once": True}
            )
        return networks

    def _chosen_omitted(self, checkpoint: Checkpoint) -> tuple[Omitted, ...]:
        """Return the tensors that ckpt cannot convert, but for those of the parts that were not chosen anyway."""
        unchosen = tuple(f"{name}/" for name in checkpoint.parts if self.parts and name not in self.parts)
        return tuple(each for each in checkpoint.omitted if not each.key.startswith(unchosen))

    def _chosen_keys(self, parts: list[Part]) -> dict[str, list[str]]:
        """Return the keys to keep, by part."""
        if not (self.include or self.exclude):
            return {part.name: list(part.tensors) for part in parts}
        included, excluded = _matches(parts, "--include", self.include), _matches(parts, "--exclude", self.exclude)
        kept = (included or _matches(parts, "", ["*"])) - excluded
        if not kept:
            raise InputError("--exclude leaves no tensor. Give a narrower pattern.")
        return {part.name: [key for key in part.tensors if (part.name, key) in kept] for part in parts}

    def _renamed(self, keys: dict[str, list[str]]) -> dict[str, dict[str, str]]:
        """Return each tensor's new key, by part and old key."""
        renamed = {name: {key: key for key in own} for name, own in keys.items()}
        for pattern, replacement in self.renames:
            before = renamed
            try:
                renamed = {
                    name: {old: re.sub(pattern, replacement, key) for old, key in own.items()}
                    for name, own in before.items()
                }
            except (re.error, IndexError) as error:  # IndexError is for an unknown group name
                raise InputError(
                    f"--rename-key {pattern}={replacement} is not valid ({error}). Write it as for Python's re.sub."
                ) from error
            if renamed == before:
                log.warning("--rename-key %s=%s changes no key.", pattern, replacement, extra={"once": True})
        for own in renamed.values():
            _require_distinct(own)
        return renamed

    def _with_module_names(self, part: Part) -> Part:
        """Rename the modules in a `state_dict`'s `_metadata`, from which each learns the version of its own keys."""
        nesting = part.nesting
        if not (isinstance(nesting, Instance) and isinstance(old := bare(nesting.attributes.get("_metadata")), dict)):
            return part
        new = {}
        for module, entry in old.items():  # a module follows its parent, so it replaces the wrapper that it was in
            prefix = f"{module}." if module else ""
            for pattern, replacement in self.renames:
                prefix = re.sub(pattern, replacement, prefix)
            new[prefix.removesuffix(".")] = entry
        attributes = nesting.attributes | {"_metadata": Instance(ORDERED_DICT, new)}
        return replace(part, nesting=replace(nesting, attributes=attributes))


def _matches(parts: list[Part], flag: str, patterns: Sequence[str]) -> set[tuple[str, str]]:
    """Return the part and key of each tensor that matches any pattern, and refuse a pattern that matches none."""
    matches: set[tuple[str, str]] = set()
    for pattern in patterns:
        if not (found := {(part.name, key) for part in parts for key in matching_tensors(part, pattern)}):
            example = next((key for part in parts for key in part.tensors), "conv1/weight")
            raise InputError(
                f"{flag} {pattern} matches no tensor. Use * as a wildcard, or give a full name such as {example}."
            )
        matches |= found
    return matches


def _require_distinct(new_keys: Mapping[str, str]) -> None:
    old_keys: dict[str, str] = {}
    for old, new in new_keys.items():
        if old and not new:
            raise InputError(f"--rename-key leaves nothing of the key {old}. To drop a tensor, use --exclude.")
        if old_keys.setdefault(new, old) != old:
            raise InputError(
                f"--rename-key gives both {old_keys[new]} and {old} the key {new}. "
                "Change the pattern, or leave one of them out with --exclude."
            )


def _is_still_a_model(whole: Checkpoint, chosen: Checkpoint) -> bool:
    """Return whether nothing has changed but for the loss of whole optimizers, without which a model still trains."""
    return all(
        chosen.parts[name].tensors == part.tensors if name in chosen.parts else part.role == "optimizer"
        for name, part in whole.parts.items()
    )
