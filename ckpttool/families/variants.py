"""What earlier versions of DeepFaceLab, its forks and its ports have stored."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ckpttool.checkpoint import Checkpoint, Part
from ckpttool.errors import InputError
from ckpttool.optim.rules import rule_of

# Until November 2020 RMSprop stored its settings beside its state.
_STORED_SETTINGS = ("lr:0", "rho:0", "epsilon:0")

_NOT_ACTED_ON = ("autobackup_hour", "write_preview_history")
# Options of forks that change the training, each with the value at which it does not.
_FORK_OPTIONS: dict[str, Any] = {
    **dict.fromkeys(("eyes_prio", "mouth_prio", "retraining_samples", "use_fp16"), False),
    **dict.fromkeys(("random_downsample", "random_noise", "random_blur", "random_jpeg", "random_color"), False),
    **dict.fromkeys(("background_power", "gan_smoothing", "gan_noise"), 0),
    "random_shadow": "none",
    "loss_function": "SSIM",
    "lr": 5e-5,
}


def upgrade(checkpoint: Checkpoint) -> Checkpoint:
    options = checkpoint.options | {"batch_size": checkpoint.options.get("batch_size", 1)}
    if re.fullmatch(r"(df|liae)(u?hd|ch)", archi := str(options.get("archi"))):
        raise _earlier_layout(f"the architecture {archi} was dropped in June 2020")
    for part in checkpoint.parts.values():
        _refuse_other_layouts(part)
    # The slots know best: an old model lacks the option, and DeepFaceLab's default for it is then wrong.
    if "src_dst_opt" in checkpoint.parts and (rule := rule_of(checkpoint.parts["src_dst_opt"].tensors)):
        options["adabelief"] = rule == "adabelief"
    return replace(checkpoint, options=options).with_parts(map(_without_settings, checkpoint.parts.values()))


def ignored_options(stored: Mapping[str, Any]) -> list[str]:
    """A notice for each stored option that is on, but that ckpt keeps without acting on it."""
    notices = [
        f"{name} is on. ckpt keeps it for DeepFaceLab, but does not act on it."
        for name in _NOT_ACTED_ON
        if stored.get(name)
    ]
    for name, neutral in _FORK_OPTIONS.items():
        if stored.get(name) and stored[name] != neutral:
            notices.append(f"{name}={stored[name]} is an option of a fork or an old version. ckpt trains without it.")
    return notices


def _refuse_other_layouts(part: Part) -> None:
    if any(re.fullmatch(r"param_\d+", key) for key in part.tensors):
        raise InputError(
            f"{part.name} has keys like param_0, from a PyTorch port, which do not say whose weights they are. "
            "ckpt can inspect and convert this model, but only that port can train it."
        )
    if part.role == "weights" and any(key.endswith("bias:0") and len(t.shape) > 1 for key, t in part.tensors.items()):
        raise _earlier_layout(f"{part.name} is from January 2020, when dense layers were ordered differently")


def _without_settings(part: Part) -> Part:
    return replace(part, tensors={key: tensor for key, tensor in part.tensors.items() if key not in _STORED_SETTINGS})


def _earlier_layout(reason: str) -> InputError:
    return InputError(f"{reason}. ckpt can inspect and convert this model; train it with the DeepFaceLab that made it.")
