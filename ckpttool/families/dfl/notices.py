"""What ckpt and DeepFaceLab would each do differently with a model."""

from collections.abc import Iterator, Sequence
from typing import Any

from ckpttool.checkpoint import Checkpoint
from ckpttool.families.family import Family

_NOT_ACTED_ON = ("autobackup_hour", "write_preview_history")
# Options of forks and old versions that change the training, each with the value at which it does not.
_FORK_OPTIONS: dict[str, Any] = {
    **dict.fromkeys(("eyes_prio", "mouth_prio", "retraining_samples", "use_fp16", "true_face_training"), False),
    **dict.fromkeys(("random_downsample", "random_noise", "random_blur", "random_jpeg", "random_color"), False),
    **dict.fromkeys(("background_power", "gan_smoothing", "gan_noise"), 0),
    "random_shadow": "none",
    "loss_function": "SSIM",
}
_RETIRED_PARTS = {
    "dis": "the true-face discriminator of January 2020",
    **dict.fromkeys(("D_src", "D_src_x2"), "the patch GAN of early 2020"),
    "D_src_v2": "the first U-Net GAN, of late 2020",
}


def of_stored(stored: Checkpoint) -> Iterator[str]:
    options = stored.options
    for name in _NOT_ACTED_ON:
        if options.get(name):
            yield f"{name} is on. ckpt keeps it for DeepFaceLab, but does not act on it."
    for name, neutral in _FORK_OPTIONS.items():
        if options.get(name) and options[name] != neutral:
            yield f"{name}={options[name]} is an option of a fork or an old version. ckpt trains without it."
    for name, kind in _RETIRED_PARTS.items():
        if name in stored.parts:
            yield f"{name} is {kind}. ckpt keeps its file, but cannot train with it."
    if _has_keys(stored, "GAN", "res1_0/"):
        yield "GAN has the residual blocks of early 2021, which ckpt cannot train with. --reinit GAN replaces it."
    if _has_keys(stored, "src_dst_opt", "ms_inter_src/"):
        yield "This AMP is from when its inters were trained. They no longer are, so their slots are dropped."
    if stored.seed is None and "c" in str(options.get("archi")).partition("-")[2]:
        yield "From 29 September to 11 October 2021, archi's c meant ReLU. A model of those days loads wrongly."


def of_optimizers(model: Family, native_rules: Sequence[str]) -> Iterator[str]:
    optimizer = model.phases[0].optimizer
    if optimizer.rule.name not in native_rules:
        yield f"DeepFaceLab cannot carry on the state of {optimizer.rule.name}: it would start its own slots at zero."
    if optimizer.stages.ema_decay:
        yield "DeepFaceLab knows no averaged weights, and would drop them at its next save."


def _has_keys(checkpoint: Checkpoint, part: str, prefix: str) -> bool:
    return part in checkpoint.parts and any(key.startswith(prefix) for key in checkpoint.parts[part].tensors)
