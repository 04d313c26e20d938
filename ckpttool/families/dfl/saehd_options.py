"""SAEHD's options, in DeepFaceLab's order and with its values."""

import copy
from typing import Any, Self

from ckpttool.errors import InputError
from ckpttool.families.dfl.autoencoder import Architecture
from ckpttool.families.dfl.discriminators import check_patch_size
from ckpttool.families.dfl.faces import TV_AXES
from ckpttool.families.dfl.options import COLOR_MODE, SWAP_FACE_TYPE, WIDTH, SwapOptions, lr_dropout_mode
from ckpttool.families.training_options import BATCH_SIZE
from ckpttool.options import Option, boolean, choice, integer, number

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


class SaehdOptions(SwapOptions):
    resolution = Option(128, integer(32, 4096), fixed=True)
    face_type = Option("f", SWAP_FACE_TYPE, fixed=True)
    models_opt_on_gpu = Option(True, boolean)
    archi = Option("liae-ud", _archi, fixed=True)
    ae_dims = Option(256, WIDTH, fixed=True)
    e_dims = Option(64, WIDTH, fixed=True)
    d_dims = Option(64, WIDTH, fixed=True)
    d_mask_dims = Option(22, WIDTH, fixed=True)
    masked_training = Option(True, boolean)
    eyes_mouth_prio = Option(False, boolean)
    uniform_yaw = Option(False, boolean)
    blur_out_mask = Option(False, boolean)
    adabelief = Option(True, boolean)
    lr_dropout = Option("n", lr_dropout_mode)
    random_warp = Option(True, boolean)
    random_hsv_power = Option(0.0, number(0, 1))
    true_face_power = Option(0.0, number(0))
    face_style_power = Option(0.0, number(0))
    bg_style_power = Option(0.0, number(0))
    ct_mode = Option("none", COLOR_MODE)
    clipgrad = Option(False, boolean)
    pretrain = Option(False, boolean)
    autobackup_hour = Option(0, integer(0))
    write_preview_history = Option(False, boolean)
    target_iter = Option(0, integer(0))
    random_src_flip = Option(False, boolean)
    random_dst_flip = Option(True, boolean)
    batch_size = Option(4, BATCH_SIZE)
    gan_power = Option(0.0, number(0))
    gan_patch_size = Option[int](lambda options: options.resolution // 8, integer(1, 4096), shapes="GAN")
    gan_dims = Option(16, WIDTH, shapes="GAN")
    tv_axes = Option("channels", choice(*TV_AXES), stored=False)

    @property
    def architecture(self) -> Architecture:
        return Architecture.parse(self.archi)

    def in_effect(self) -> Self:
        """Pretraining overrides some options, which stay stored for afterwards."""
        options = copy.copy(self)
        options.values = self.values | (_WHILE_PRETRAINING if self.pretrain else {})
        return options

    def check(self) -> None:
        if self.resolution % (step := self.architecture.resolution_step):
            raise InputError(f"resolution is {self.resolution}, but {self.archi} needs a multiple of {step}.")
        if self.gan_power:
            check_patch_size(self.gan_patch_size, self.resolution)
