"""Inspect, convert and resume-train model checkpoints.

The public API is what this module, `ckpttool.nn` and `ckpttool.optim` list in `__all__`. All else is private.
"""

from ckpttool.checkpoint import Checkpoint, Part
from ckpttool.errors import CkptError, DamageError, InputError, WorkError
from ckpttool.jobs.conversion import convert
from ckpttool.jobs.creation import init
from ckpttool.jobs.inspection import inspect
from ckpttool.store.access import open_checkpoint, save_checkpoint
from ckpttool.tensor import Tensor
from ckpttool.train.session import Observer, Session

__version__ = "0.1.0"

__all__ = [
    "Checkpoint",
    "CkptError",
    "DamageError",
    "InputError",
    "Observer",
    "Part",
    "Session",
    "Tensor",
    "WorkError",
    "convert",
    "init",
    "inspect",
    "open_checkpoint",
    "save_checkpoint",
]
