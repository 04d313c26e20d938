"""The base class of DeepFaceLab's families: upgrading old checkpoints, and warning where ckpt trains differently."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar

from ckpttool.checkpoint import Checkpoint, Part
from ckpttool.families.dfl.files import BUILT_IN_NAMES
from ckpttool.families.dfl.options import DflOptions, is_on
from ckpttool.families.dfl.upgrade import has_key, unsupported_layout, upgrade_tensors
from ckpttool.families.family import Family
from ckpttool.formats.leras.inherited_options import own_options
from ckpttool.optim.keys import rule_of

_DFL_RULES = ("adabelief", "rmsprop")
_UNUSED_OPTIONS = ("autobackup_hour", "write_preview_history")
# Options of forks and old versions that ckpt does not implement. Each has the value at which it has no effect.
_FORK_OPTIONS: dict[str, Any] = {
    **dict.fromkeys(("retraining_samples", "use_fp16", "true_face_training", "super_warp"), False),
    **dict.fromkeys(("random_downsample", "random_noise", "random_blur", "random_jpeg", "random_color"), False),
    **dict.fromkeys(("random_shadow_src", "random_shadow_dst"), False),
    **dict.fromkeys(("src_pak_name", "dst_pak_name"), "faceset"),
    "background_power": 0,
    "random_shadow": "none",
    "loss_function": "SSIM",
}
# These matter only while the GAN trains. Every MVE model has a gan_smoothing, which is 0.1 by default.
_FORK_GAN_OPTIONS = {"gan_smoothing": 0, "gan_noise": 0, "gan_version": 3}
_RETIRED_PARTS = {
    "dis": "the true-face discriminator of January 2020",
    **dict.fromkeys(("D_src", "D_src_x2"), "the patch GAN of early 2020"),
    "D_src_v2": "the first U-Net GAN, of late 2020",
}

log = logging.getLogger(__name__)


class DflFamily(Family):
    """A family of DeepFaceLab's, whose models must stay loadable by DeepFaceLab after ckpt has trained them."""

    options_type: ClassVar[type[DflOptions]] = DflOptions
    main_optimizer: ClassVar[str] = "src_dst_opt"
    """The part that holds the first phase's optimizer."""
    default_rule: ClassVar[str]
    """The update rule that DeepFaceLab uses, unless the model has the `adabelief` switch to choose with."""

    @classmethod
    def check_model_name(cls, name: str) -> None:
        super().check_model_name(name)
        if "_" in name:
            log.warning("DeepFaceLab lists a model under the text before its first underscore. Spaces are safer.")

    @classmethod
    def initial_extras(cls) -> dict[str, Any]:
        if cls.name not in BUILT_IN_NAMES:  # a user's subclass, whose losses only its checkpoint can name
            return super().initial_extras()
        return {"choosed_gpu_indexes": None}  # DeepFaceLab writes this key, so spelled, into every data.dat

    @classmethod
    def upgrade(cls, checkpoint: Checkpoint) -> Checkpoint:
        """Return the checkpoint with the current keys, and with the options that its tensors imply."""
        for part in checkpoint.parts.values():
            if has_key(part, r"param_\d+"):
                raise unsupported_layout(
                    f"{part.name} has keys like param_0, from a PyTorch port, which do not name their layers"
                )
            if part.role == "weights" and _is_named_by_pytorch(part):
                raise unsupported_layout(
                    f"{part.name} has the keys of a PyTorch port, whose layers are not DeepFaceLab's"
                )
            if reason := cls.retired_layout(part):
                raise unsupported_layout(f"{part.name} {reason}")
        options = cls.upgrade_options(checkpoint)
        cls._sync_optimizer_options(options, checkpoint)
        return upgrade_tensors(replace(checkpoint, options=options), cls(cls.options_type(options)))

    @classmethod
    def retired_layout(cls, part: Part) -> str | None:
        """If the part has an old layout that ckpt cannot build, return a phrase on it that follows the part's name."""
        return None

    @classmethod
    def upgrade_options(cls, checkpoint: Checkpoint) -> dict[str, Any]:
        """Return a copy of the checkpoint's options in their current form, or raise `unsupported_layout`."""
        return dict(checkpoint.options)

    @classmethod
    def _sync_optimizer_options(cls, options: dict[str, Any], checkpoint: Checkpoint) -> None:
        """Make ckpt's `clipnorm` and `optimizer` options agree with DeepFaceLab's `clipgrad` and the stored slots.

        DeepFaceLab may have trained the model since ckpt did. It keeps ckpt's options, but does not update them.
        """
        if "clipnorm" in options and "clipgrad" in options and bool(options["clipnorm"]) != is_on(options["clipgrad"]):
            del options["clipnorm"]
        main = checkpoint.parts.get(cls.main_optimizer)
        rule = rule_of(main.tensors) if main else None
        if rule not in _DFL_RULES:
            return
        if options.get("optimizer", rule) != rule:
            del options["optimizer"]
        if cls.options_type.has_switch("adabelief", options):
            options["adabelief"] = rule == "adabelief"
        elif rule != cls.default_rule:
            options["optimizer"] = rule

    def notices(self, stored: Checkpoint) -> list[str]:
        return [*_legacy_notices(stored), *self._option_notices(stored), *self._optimizer_notices()]

    def _option_notices(self, stored: Checkpoint) -> Iterator[str]:
        """Warn of each option that affects training in the program that set it, but not in ckpt."""
        own = own_options(stored)
        for name, neutral in self._unimplemented_options().items():
            if (value := _option_value(own.get(name))) and value != neutral:
                yield f"{name}={value} is an option of a fork or an old version. ckpt trains without it."

    def _unimplemented_options(self) -> dict[str, Any]:
        """Return the options that ckpt ignores in this model, each with the value at which it has no effect."""
        return _FORK_OPTIONS | (_FORK_GAN_OPTIONS if "GAN" in self.parts else {})

    def _optimizer_notices(self) -> Iterator[str]:
        """Warn of optimizer state that DeepFaceLab would lose if it trained the model again."""
        optimizer = self.phases[0].optimizer
        rule, has_switch = optimizer.rule.name, self.options.values.get("adabelief") is not None
        if rule not in (_DFL_RULES if has_switch else (self.default_rule,)):
            yield f"DeepFaceLab cannot continue from the state of {rule}: it would start its own slots at zero."
        if optimizer.stages.ema_decay:
            yield "DeepFaceLab does not support averaged weights, and would drop them at its next save."


def _legacy_notices(stored: Checkpoint) -> Iterator[str]:
    """Warn of options that ckpt only stores, and of what is left from old versions of DeepFaceLab."""
    options, parts = stored.options, stored.parts
    for name in _UNUSED_OPTIONS:
        if options.get(name):
            yield f"{name} is on. ckpt keeps it for DeepFaceLab, but does not act on it."
    for name, description in _RETIRED_PARTS.items():
        if name in parts:
            yield f"{name} is {description}. ckpt keeps its file, but cannot train with it."
    if "GAN" in parts and has_key(parts["GAN"], "res1_0/.*"):
        yield "GAN has the residual blocks of early 2021, which ckpt cannot train with. --reinit GAN replaces it."
    if "src_dst_opt" in parts and has_key(parts["src_dst_opt"], "ms_inter_src/.*"):
        yield "This AMP is from a version that trained its inters. ckpt does not, and drops their slots."
    # A model with a seed has been made or loaded by ckpt before.
    if stored.seed is None and "c" in str(options.get("archi")).partition("-")[2]:
        yield (
            "From 29 September to 11 October 2021, the letter c in archi selected ReLU, not the cosine activation. "
            "If this model was trained then, it computes wrong outputs."
        )


def _option_value(stored: Any) -> Any:
    """Reduce a list of settings to its `enabled` flag. MVE stores a shadow option so if it came from a YAML file."""
    if isinstance(stored, list):
        return any(isinstance(setting, dict) and setting.get("enabled") for setting in stored)
    return stored


def _is_named_by_pytorch(part: Part) -> bool:
    """Return whether a network's keys are like `conv1.weight`, and not like DeepFaceLab's `conv1/weight:0`."""
    is_pth = part.path is not None and part.path.suffix == ".pth"
    return (is_pth or has_key(part, r"(.*\.)?(weight|bias)")) and not any("/" in key for key in part.tensors)
