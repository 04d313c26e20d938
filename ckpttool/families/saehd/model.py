"""SAEHD's parts, and what each of its optimizers minimises."""

from collections.abc import Collection, Mapping
from typing import Any

from ckpttool.backend import Value, tf
from ckpttool.checkpoint import Checkpoint
from ckpttool.data.recipe import Augmentation, FaceRecipe
from ckpttool.families import faces, variants
from ckpttool.families.discriminators import CodeDiscriminator, PatchDiscriminator
from ckpttool.families.family import Family, Inputs, Objective, Phase
from ckpttool.families.saehd.generators import Df, Liae
from ckpttool.families.saehd.options import SaehdOptions
from ckpttool.nn import Module, losses
from ckpttool.optim import AdaBelief, Optimizer, RMSprop

_INTERS = ("inter", "inter_AB", "inter_B")


class Saehd(Family):
    name = "SAEHD"
    options_type = SaehdOptions
    loss_names = ("src", "dst")
    options: SaehdOptions

    def __init__(self, options: SaehdOptions) -> None:
        super().__init__(options := options.in_effect())
        self.inputs = faces.face_inputs(options.resolution)
        self.generator = generator = Liae(options) if options.architecture.is_liae else Df(options)
        self.code_discriminator: CodeDiscriminator | None = None
        self.discriminator: PatchDiscriminator | None = None

        networks: dict[str, Module] = {str(network.name): network for network in generator.networks}
        frozen = generator.inter_ab.weights if isinstance(generator, Liae) and not options.random_warp else ()
        phases = [Phase(self._optimizer("src_dst_opt", *generator.networks), self._generator_objective, frozen)]
        if options.true_face_power and isinstance(generator, Df):
            critic = CodeDiscriminator(options.ae_dims, generator.inter.out_side, name="dis")
            networks["code_discriminator"] = self.code_discriminator = critic
            phases.append(Phase(self._optimizer("D_code_opt", critic), self._code_discriminator_objective))
        if options.gan_power:
            judge = PatchDiscriminator(options.gan_patch_size, options.gan_dims, name="D_src")
            networks["GAN"] = self.discriminator = judge
            phases.append(Phase(self._optimizer("GAN_opt", judge), self._discriminator_objective))
        self.parts = {**networks, **{str(phase.optimizer.name): phase.optimizer for phase in phases}}
        self.phases = phases[:1] if options.pretrain else phases

    def predict(self, inputs: Inputs) -> dict[str, Value]:
        codes = self.generator.codes(inputs["warped_src"], inputs["warped_dst"])
        outputs = (*self.generator.reconstruct(codes), self.generator.decoder_src(codes.swap))
        return {
            name + ending: value
            for name, image_and_mask in zip(("src_src", "dst_dst", "src_dst"), outputs, strict=True)
            for ending, value in zip(("", "_mask"), image_and_mask, strict=True)
        }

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
        return FaceRecipe(o.resolution, o.face_type, src, dst, one_faceset=o.pretrain)

    def restarted_parts(self, previous: Mapping[str, Any]) -> Collection[str] | None:
        leaves_pretraining = previous["pretrain"] and not self.options.pretrain
        return [part for part in _INTERS if part in self.parts] if leaves_pretraining else None

    def notices(self, stored: Mapping[str, Any]) -> list[str]:
        notices = variants.ignored_options(stored)
        if self.options.true_face_power and not self.code_discriminator:
            notices.append("true_face_power has no effect on a liae model.")
        return notices

    @classmethod
    def upgrade(cls, checkpoint: Checkpoint) -> Checkpoint:
        return variants.upgrade(checkpoint)

    @classmethod
    def may_be_deleted(cls, part: str) -> bool:
        return part in (*_INTERS, "GAN", "code_discriminator")

    def _optimizer(self, name: str, *networks: Module) -> Optimizer:
        drops = self.options.lr_dropout != "n"
        return Optimizer(
            AdaBelief() if self.options.adabelief else RMSprop(),
            {name: weight for network in networks for name, weight in network.weights.items()},
            name=name,
            lr=5e-5,
            clipnorm=1 if self.options.clipgrad else 0,
            lr_cos=500 if drops else 0,
            lr_dropout=0.3 if drops else 1,
        )

    def _target(self, inputs: Inputs, side: str) -> faces.Target:
        o = self.options
        return faces.Target.of(inputs, side, masked=o.masked_training, blur_background=o.blur_out_mask)

    def _generator_objective(self, inputs: Inputs) -> Objective:
        o, decoder = self.options, self.generator.decoder_src
        src, dst = self._target(inputs, "src"), self._target(inputs, "dst")
        codes = self.generator.codes(inputs["warped_src"], inputs["warped_dst"])
        (src_image, src_mask), (dst_image, dst_mask) = self.generator.reconstruct(codes)

        coarse, fine = faces.dssim_windows(o.resolution)
        windows = [coarse] if o.resolution < 256 else [coarse, fine]
        src_loss = src.loss(src_image, src_mask, dssim_windows=windows, eyes_mouth_prio=o.eyes_mouth_prio)
        dst_loss = dst.loss(dst_image, dst_mask, dssim_windows=windows, eyes_mouth_prio=o.eyes_mouth_prio)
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

    def _code_discriminator_objective(self, inputs: Inputs) -> Objective:
        assert self.code_discriminator
        codes = self.generator.codes(inputs["warped_src"], inputs["warped_dst"])
        real, fake = self.code_discriminator(codes.dst), self.code_discriminator(codes.src)
        return Objective((losses.as_real(real) + losses.as_fake(fake)) / 2)

    def _discriminator_objective(self, inputs: Inputs) -> Objective:
        assert self.discriminator
        src = self._target(inputs, "src")
        image = self.generator.decoder_src.image(self.generator.src_codes(inputs["warped_src"]))
        real, fake = self.discriminator(src.image * src.focus), self.discriminator(image * src.focus)
        return Objective((losses.as_real(*real) + losses.as_fake(*fake)) / 2)
