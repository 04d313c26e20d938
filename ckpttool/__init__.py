"""Inspect, convert and resume-train model checkpoints.

The public API is what this module and its `nn`, `optim` and `options` list in `__all__`. All else is private.
"""

from ckpttool.checkpoint import Checkpoint, Part
from ckpttool.errors import CkptError, DamageError, InputError, WorkError
from ckpttool.families.family import Family, Inputs, Objective
from ckpttool.families.gan import GanFamily, GanOptions
from ckpttool.families.training_options import TrainingOptions
from ckpttool.jobs.conversion import convert
from ckpttool.jobs.creation import init
from ckpttool.jobs.inspection import inspect
from ckpttool.jobs.opening import load_model, open_checkpoint
from ckpttool.jobs.training import Session
from ckpttool.options import Option
from ckpttool.store.access import save_checkpoint
from ckpttool.tensor import Tensor
from ckpttool.train.observer import Observer

__version__ = "0.1.0"

__all__ = [
    "Checkpoint",
    "CkptError",
    "DamageError",
    "Family",
    "GanFamily",
    "GanOptions",
    "InputError",
    "Inputs",
    "Objective",
    "Observer",
    "Option",
    "Part",
    "Session",
    "Tensor",
    "TrainingOptions",
    "WorkError",
    "convert",
    "init",
    "inspect",
    "load_model",
    "open_checkpoint",
    "save_checkpoint",
]
