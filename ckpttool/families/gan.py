"""A family with a discriminator and a generator, whose optimizers are set by `d_` and `g_` keys."""

from collections.abc import Mapping
from typing import Any

from ckpttool.errors import InputError
from ckpttool.families.family import Family
from ckpttool.families.training_options import OPTIMIZER_SETTINGS, RULE, TrainingOptions
from ckpttool.nn import Module
from ckpttool.optim import Optimizer, gan_optimizers
from ckpttool.optim.settings import OPTIONS
from ckpttool.options import Option

_SIDES = ("d_", "g_")
# For each key without a prefix, its name after one.
_AFTER_PREFIX = OPTIMIZER_SETTINGS | {
    "optimizer": "trainer",
    "lr": "learn_rate",
    "clipped_gradients": "clipvalue",
    "decay_function": "decay",
}
_PARSERS = OPTIONS | {"trainer": RULE, "learn_rate": OPTIONS["lr"]}
_PREFIXED = {side + name: _PARSERS[name] for side in _SIDES for name in _AFTER_PREFIX.values()}


class GanOptions(TrainingOptions):
    """Setting an optimizer's option without a prefix sets it for both sides."""

    clipped_gradients = Option(None, OPTIONS["clipvalue"], stored=False)
    decay_function = Option(None, OPTIONS["decay"], stored=False)

    @classmethod
    def reconcile(cls, changes: dict[str, Any], stored: Mapping[str, Any]) -> dict[str, Any]:
        shared = {key: value for key, value in changes.items() if key in _AFTER_PREFIX}
        spread = {side + _AFTER_PREFIX[key]: value for key, value in shared.items() for side in _SIDES}
        return spread | {key: value for key, value in changes.items() if key not in shared}


for _key, _parse in _PREFIXED.items():
    GanOptions.declare(_key, Option(None, _parse, stored=False))


class GanFamily(Family):
    options_type = GanOptions
    loss_names = ("d", "g")

    def add_gan_optimizers(
        self, discriminator: Module, generator: Module, **config: Any
    ) -> tuple[Optimizer, Optimizer]:
        """The parts `d_opt` and `g_opt`. The model's options override `config`."""
        if not isinstance(self.options, GanOptions):
            raise InputError(f"The options of {self.name} must be a subclass of GanOptions.")
        chosen = {key: value for key in _PREFIXED if (value := self.options.values[key]) is not None}
        d_opt, g_opt = gan_optimizers(config | chosen, discriminator.weights, generator.weights)
        return self.add(d_opt), self.add(g_opt)
