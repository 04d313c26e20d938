"""DeepFaceLab's switches, and ckpt's options that say the same more finely."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

from ckpttool.errors import InputError
from ckpttool.families.training_options import BATCH_SIZE, TrainingOptions
from ckpttool.options import Option, boolean, choice, integer

WIDTH = integer(1, 8192)
FACE_TYPE = choice("h", "mf", "f", "wf", "head")
COLOR_MODE = choice("none", "rct", "lct", "mkl", "idt", "sot")
# ckpt's option, DeepFaceLab's switch, and whether a value of the first means that the second is on.
_PAIRS: tuple[tuple[str, str, Callable[[Any], bool]], ...] = (
    ("optimizer", "adabelief", lambda rule: rule == "adabelief"),
    ("clipnorm", "clipgrad", bool),
)

log = logging.getLogger(__name__)


def lr_dropout_mode(given: Any) -> str:
    """Early versions stored a boolean."""
    try:
        return "y" if boolean(given) else "n"
    except ValueError:
        return choice("n", "y", "cpu")(given)


class DflOptions(TrainingOptions):
    batch_size = Option(4, BATCH_SIZE)

    @classmethod
    def reconcile(cls, changes: dict[str, Any], stored: Mapping[str, Any]) -> dict[str, Any]:
        """Each pair is kept alike, so that DeepFaceLab trains on as nearly as it can."""
        for option, switch, is_on in _PAIRS:
            if switch not in cls.declared():
                continue
            if (value := changes.get(option)) is not None:
                if changes.setdefault(switch, is_on(value)) != is_on(value):
                    raise InputError(f"{option}={value} and {switch}={changes[switch]} conflict. Set one of them.")
            elif switch in changes and option in stored and is_on(stored[option]) != changes[switch]:
                changes[option] = None
            elif option in changes and option in stored and switch in stored and switch not in changes:
                log.warning("Without %s, %s=%s applies. --set changes that too.", option, switch, stored[switch])
        return changes
