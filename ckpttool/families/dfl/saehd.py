"""SAEHD's parts, and what each of its optimizers minimises."""

from collections.abc import Collection, Mapping
from typing import Any

from ckpttool.backend import Value, tf
from ckpttool.checkpoint import Checkpoint
from ckpttool.data.recipe import Augmentation, FaceRecipe
from ckpttool.families.dfl import faces
from ckpttool.families.dfl.base import DflFamily
from ckpttool.families.dfl.discriminators import CodeDiscriminator, PatchDiscriminator
from ckpttool.families.dfl.generators import Df, Liae
from ckpttool.families.dfl.saehd_options import SaehdOptions
from ckpttool.families.family import Inputs, Objective
from ckpttool.nn import Module, Randomness, losses
from ckpttool.optim import Optimizer

_INTERS = ("inter", "inter_AB", "inter_B")


class Saehd(DflFamily):
    name = "SAEHD"
    options_type = SaehdOptions
    loss_names = ("src", "dst")
    native_rules = ("adabelief", "rmsprop")
    options: SaehdOptions

    def build(self) -> None:
        self.options = o = self.options.in_effect()
        self.inputs = faces.face_inputs(o.resolution)
        self.generator = generator = Liae(o) if o.architecture.is_liae else Df(o)
        networks = list(map(self.add, generator.networks))
        self.code_discriminator = self.discriminator = None
        if o.true_face_power and isinstance(generator, Df):
            critic = CodeDiscriminator(o.ae_dims, generator.inter.out_side, name="dis")
            self.code_discriminator = self.add(critic, "code_discriminator")
        if o.gan_power:
            discriminator = PatchDiscriminator(o.gan_patch_size, o.gan_dims, name=o.gan_scope or "D_src")
            self.discriminator = self.add(discriminator, "GAN")

        frozen = generator.inter_ab.weights if isinstance(generator, Liae) and not o.random_warp else ()
        self.add_phase(self._optimizer("src_dst_opt", *networks), self._generator_objective, frozen)
        if self.code_discriminator:
            optimizer = self._optimizer("D_code_opt", self.code_discriminator)
            if not o.pretrain:
                self.add_phase(optimizer, self._code_discriminator_objective)
        if self.discriminator:
            self.add_phase(self._optimizer("GAN_opt", self.discriminator), self._discriminator_objective)

    def predict(self, inputs: Inputs) -> dict[str, Value]:
        return self.generator.predict(inputs)

    def preview(self, inputs: Inputs) -> Value:
        return faces.swap_sheet(inputs, self.predict(faces.unwarped(inputs)))

    def face_recipe(self) -> FaceRecipe:
        o = self.options
        src = Augmentation(
            o.random_warp,
            o.random_src_flip,
            uniform_yaw=o.uniform_yaw,
            color_transfer=o.ct_mode,
            hsv_power=o.random_hsv_power,
        )
        dst = Augmentation(o.random_warp, o.random_dst_flip, uniform_yaw=o.uniform_yaw)
        return FaceRecipe(o.resolution, o.face_type, src, dst, one_faceset=o.pretrain, priorities=o.mve_priorities)

    def restarted_parts(self, previous: Mapping[str, Any]) -> Collection[str] | None:
        leaves_pretraining = previous["pretrain"] and not self.options.pretrain
        return [part for part in _INTERS if part in self.parts] if leaves_pretraining else None

    def notices(self, stored: Checkpoint) -> list[str]:
        o, notices = self.options, super().notices(stored)
        if o.true_face_power and not self.code_discriminator:
            notices.append("true_face_power has no effect on a liae model.")
        if o.random_hsv_power and o.mve_priorities:
            notices.append("random_hsv_power recolours only the src input here. DeepFaceLab-MVE recolours targets too.")
        return notices

    @classmethod
    def may_be_deleted(cls, part: str) -> bool:
        return part in (*_INTERS, "GAN", "code_discriminator")

    def _optimizer(self, name: str, *networks: Module) -> Optimizer:
        o = self.options
        settings = faces.optimizer_settings(o.lr_dropout, o.clipgrad)
        return self.add_optimizer(name, *networks, rule="adabelief" if o.adabelief else "rmsprop", **settings)

    def _target(self, inputs: Inputs, side: str) -> faces.Target:
        o = self.options
        return faces.Target.of(inputs, side, masked=o.masked_training, blur_background=o.blur_out_mask)

    def _generator_objective(self, inputs: Inputs, random: Randomness) -> Objective:
        o, decoder = self.options, self.generator.decoder_src
        src, dst = self._target(inputs, "src"), self._target(inputs, "dst")
        codes = self.generator.codes(inputs["warped_src"], inputs["warped_dst"])
        (src_image, src_mask), (dst_image, dst_mask) = self.generator.reconstruct(codes)

        coarse, fine = faces.dssim_windows(o.resolution)
        windows = [coarse] if o.resolution < 256 else [coarse, fine]
        has_priority = any(o.mve_priorities or [o.eyes_mouth_prio])
        src_loss = src.loss(src_image, src_mask, dssim_windows=windows, eyes_mouth_prio=has_priority)
        dst_loss = dst.loss(dst_image, dst_mask, dssim_windows=windows, eyes_mouth_prio=has_priority)
        if o.face_style_power:
            # Only the decoder's picture branch learns from this term.
            swapped_face = decoder.image(tf.stop_gradient(codes.swap)) * tf.stop_gradient(decoder.mask(codes.swap))
            dst_face = tf.stop_gradient(dst_image * dst_mask)
            src_loss += 100 * o.face_style_power * losses.style(swapped_face, dst_face, o.resolution // 8)
        if o.bg_style_power:
            # The src sample's mask on two dst pictures looks like a slip, but it is what models were trained with.
            got, wanted = decoder.image(codes.swap) * src.background, dst.image * src.background
            src_loss += o.bg_style_power / 10 * (losses.dssim(got, wanted, coarse) + losses.mse(got, wanted))

        total = src_loss + dst_loss
        if self.code_discriminator:
            total += o.true_face_power * losses.as_real(self.code_discriminator(codes.src))
        if self.discriminator:
            total += o.gan_power * losses.as_real(*self.discriminator(src_image * src.focus))
            if o.masked_training:
                total += src.gan_restraint(src_image, o.tv_axes)
        return Objective(total, {"src": src_loss, "dst": dst_loss})

    def _code_discriminator_objective(self, inputs: Inputs, random: Randomness) -> Objective:
        assert self.code_discriminator
        codes = self.generator.codes(inputs["warped_src"], inputs["warped_dst"])
        real, fake = self.code_discriminator(codes.dst), self.code_discriminator(codes.src)
        return Objective((losses.as_real(real) + losses.as_fake(fake)) / 2)

    def _discriminator_objective(self, inputs: Inputs, random: Randomness) -> Objective:
        assert self.discriminator
        src = self._target(inputs, "src")
        image = self.generator.decoder_src.image(self.generator.src_codes(inputs["warped_src"]))
        return Objective(src.discriminator_loss(self.discriminator, image) / 2)
