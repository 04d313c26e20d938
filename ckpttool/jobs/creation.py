"""Making a fresh model."""

import logging
import re
from collections.abc import Mapping
from typing import Any

from ckpttool import seeding
from ckpttool.checkpoint import Checkpoint
from ckpttool.errors import InputError
from ckpttool.families.registry import build, require_family
from ckpttool.store.access import AnyPath, save_checkpoint

DEFAULT_NAME = "new"

log = logging.getLogger(__name__)


def init(
    family: str,
    path: AnyPath,
    *,
    name: str = DEFAULT_NAME,
    options: Mapping[str, Any] | None = None,
    seed: int | None = None,
    force: bool = False,
) -> Checkpoint:
    """Write a fresh model with its optimizer state, as a folder or a `.safetensors` file."""
    _check_name(name)
    kind = require_family(family)
    chosen = kind.options_type.read_changes(options or {})
    declared = kind.options_type.declared()
    stored = {key: value for key, value in kind.options_type(chosen).values.items() if declared[key].stored} | chosen
    model = build(kind, stored)
    for notice in model.notices(stored):
        log.warning("%s", notice)
    seed = seeding.new_seed() if seed is None else seed
    for holder in model.parts.values():
        holder.init(seed)
    checkpoint = Checkpoint(
        {part: holder.as_part(part) for part, holder in model.parts.items()},
        name=name,
        family=kind.name,
        iteration=1,  # DeepFaceLab takes a model at 0 for new, and overwrites it
        options=stored,
        seed=seed,
        extras={"choosed_gpu_indexes": None},
    )
    save_checkpoint(checkpoint, path, force=force)
    return checkpoint


def _check_name(name: str) -> None:
    if not name or re.search(r"[/\\:\x00-\x1f]", name):
        raise InputError(f"{name!r} cannot be part of a file name. Choose a name without slashes or colons.")
    if "_" in name:
        log.warning("DeepFaceLab lists a model under the text before its first underscore. Spaces are safer.")
