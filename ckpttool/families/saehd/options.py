"""SAEHD's options, in DeepFaceLab's order and with its values."""

import math
from typing import Any, Self

from ckpttool.errors import InputError
from ckpttool.families.autoencoder import Architecture
from ckpttool.families.discriminators import patch_strides
from ckpttool.families.faces import TV_AXES
from ckpttool.options import Option, Options, boolean, choice, integer, number

_WIDTH = integer(1, 8192)
_WHILE_PRETRAINING = {
    **dict.fromkeys(("gan_power", "face_style_power", "bg_style_power", "random_hsv_power"), 0.0),
    **dict.fromkeys(("random_src_flip", "random_dst_flip", "uniform_yaw"), True),
    "lr_dropout": "n",
    "ct_mode": "none",
    "random_warp": False,
}


def _archi(given: Any) -> str:
    Architecture.parse(given)
    return str(given)


def _lr_dropout(given: Any) -> str:
    """Early versions stored a boolean."""
    try:
        return "y" if boolean(given) else "n"
    except ValueError:
        return choice("n", "y", "cpu")(given)


class SaehdOptions(Options):
    resolution = Option(128, integer(32, 4096), fixed=True)
    face_type = Option("f", choice("h", "mf", "f", "wf", "head"), fixed=True)
    models_opt_on_gpu = Option(True, boolean)
    archi = Option("liae-ud", _archi, fixed=True)
    ae_dims = Option(256, _WIDTH, fixed=True)
    e_dims = Option(64, _WIDTH, fixed=True)
    d_dims = Option(64, _WIDTH, fixed=True)
    d_mask_dims = Option(22, _WIDTH, fixed=True)
    masked_training = Option(True, boolean)
    eyes_mouth_prio = Option(False, boolean)
    uniform_yaw = Option(False, boolean)
    blur_out_mask = Option(False, boolean)
    adabelief = Option(True, boolean)
    lr_dropout = Option("n", _lr_dropout)
    random_warp = Option(True, boolean)
    random_hsv_power = Option(0.0, number(0, 1))
    true_face_power = Option(0.0, number(0))
    face_style_power = Option(0.0, number(0))
    bg_style_power = Option(0.0, number(0))
    ct_mode = Option("none", choice("none", "rct", "lct", "mkl", "idt", "sot"))
    clipgrad = Option(False, boolean)
    pretrain = Option(False, boolean)
    autobackup_hour = Option(0, integer(0))
    write_preview_history = Option(False, boolean)
    target_iter = Option(0, integer(0))
    random_src_flip = Option(False, boolean)
    random_dst_flip = Option(True, boolean)
    batch_size = Option(4, integer(1, 65_536))
    gan_power = Option(0.0, number(0))
    gan_patch_size = Option[int](lambda options: options.resolution // 8, integer(1, 4096), shapes="GAN")
    gan_dims = Option(16, _WIDTH, shapes="GAN")
    tv_axes = Option("channels", choice(*TV_AXES), stored=False)

    @property
    def architecture(self) -> Architecture:
        return Architecture.parse(self.archi)

    def in_effect(self) -> Self:
        """Pretraining overrides some options, which stay stored for afterwards."""
        return type(self)(self.values | _WHILE_PRETRAINING) if self.pretrain else self

    def check(self) -> None:
        if self.resolution % (step := self.architecture.resolution_step):
            raise InputError(f"resolution is {self.resolution}, but {self.archi} needs a multiple of {step}.")
        stride = math.prod(patch_strides(self.gan_patch_size))
        if self.gan_power and self.resolution % stride:
            raise InputError(
                f"gan_patch_size {self.gan_patch_size} needs a resolution that is a multiple of {stride}, "
                f"which {self.resolution} is not. Choose a smaller patch."
            )
