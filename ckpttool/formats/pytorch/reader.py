"""Reading a file from `torch.save` or `torch.jit.save` into a checkpoint."""

from dataclasses import replace

import numpy as np

from ckpttool.checkpoint import Checkpoint
from ckpttool.formats.bounds import within_limits
from ckpttool.formats.pytorch.files import budget_for, load_legacy, load_zip
from ckpttool.formats.pytorch.imports import beyond_tensors
from ckpttool.formats.pytorch.model_state import with_model_state
from ckpttool.formats.pytorch.parts import into_parts
from ckpttool.formats.pytorch.views import Storage, View
from ckpttool.formats.signatures import is_legacy_pytorch, unrecognised
from ckpttool.formats.source import Source
from ckpttool.formats.zips import Archive
from ckpttool.formats.zips.member import Member
from ckpttool.tensor import Tensor


def read_pytorch(source: Source, name: str) -> Checkpoint:
    """Read the structure of a file, without running any of it. `name` is for the part, if the whole object is one.

    A file that names code is read like any other, and has those names among its `globals`.

    Raises:
        DamageError: The file is of another kind, is damaged, or is past a limit.
    """
    if is_legacy_pytorch(source):
        loaded = load_legacy(source, budget_for(source.size))
    elif source.read(0, 2) == b"PK":
        loaded = load_zip(Archive(source), budget_for(source.size))
    else:
        raise unrecognised(source)
    with within_limits(source):
        checkpoint = with_model_state(into_parts(loaded.value, name, source.path, source.size), source.path)
    return replace(checkpoint, globals=beyond_tensors(loaded.names), unused=tuple(map(_as_bytes, loaded.unused)))


def _as_bytes(member: Member) -> Tensor:
    return View(Storage("uint8", member.size, member), np.dtype(np.uint8), 0, (member.size,), (1,)).tensor()
