"""SAEHD, DeepFaceLab's main face-swapping family, and the forks' renamed copies of it."""

import copy
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

from ckpttool.checkpoint import Checkpoint, Part
from ckpttool.data.batches import Augmentation, FaceRecipe
from ckpttool.engines import Value
from ckpttool.errors import InputError
from ckpttool.families.dfl.autoencoder import Architecture, Decoder, Encoder, Inter
from ckpttool.families.dfl.discriminators import CodeDiscriminator, PatchDiscriminator, check_patch_size
from ckpttool.families.dfl.face_swap import (
    TV_AXES,
    ConfigurableSwapFamily,
    Target,
    dssim_windows,
    face_inputs,
    named_outputs,
)
from ckpttool.families.dfl.options import (
    COLOR_MODE,
    SWAP_FACE_TYPE,
    WIDTH,
    SwapOptions,
    lr_dropout_mode,
    optimizer_settings,
)
from ckpttool.families.dfl.upgrade import has_key, unsupported_layout
from ckpttool.families.family import Inputs, Objective, OnnxInterface
from ckpttool.families.training_options import BATCH_SIZE
from ckpttool.nn import Module, Randomness, Saveable, losses, ops
from ckpttool.nn.axes import Channels
from ckpttool.nn.ops import apply_jointly
from ckpttool.optim import Optimizer
from ckpttool.options import Option, boolean, choice, integer, number

# The values that replace the stored ones while `pretrain` is on.
_WHILE_PRETRAINING = {
    **dict.fromkeys(("gan_power", "face_style_power", "bg_style_power", "random_hsv_power"), 0.0),
    **dict.fromkeys(("random_src_flip", "random_dst_flip", "uniform_yaw"), True),
    "lr_dropout": "n",
    "ct_mode": "none",
    "random_warp": False,
}

_INTERS = ("inter", "inter_AB", "inter_B")


def _archi(given: Any) -> str:
    Architecture.parse(given)
    return str(given)


class SaehdOptions(SwapOptions):
    """SAEHD's options, in the order in which they are stored. docs/families.md describes them."""

    growable = ("resolution", "ae_dims", "e_dims", "d_dims", "d_mask_dims")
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
        """Return a copy with the overrides of pretraining applied, if it is on. The stored values do not change."""
        options = copy.copy(self)
        options.values = self.values | (_WHILE_PRETRAINING if self.pretrain else {})
        return options

    def check(self) -> None:
        if self.resolution % (step := self.architecture.resolution_step):
            raise InputError(f"resolution is {self.resolution}, but {self.archi} needs a multiple of {step}.")
        if self.gan_power:
            check_patch_size(self.gan_patch_size, self.resolution)


class Codes(NamedTuple):
    """The latent codes for one batch: those to reconstruct src and dst from, and that of the swap."""

    src: Value
    dst: Value
    swap: Value
    """The code that `decoder_src` turns into src's face with the pose and expression of the dst picture."""


class Generator(ABC):
    """SAEHD's autoencoder: one encoder, then inters and decoders that a subclass wires together."""

    networks: tuple[Module, ...]
    decoder_src: Decoder
    decoder_dst: Decoder

    def __init__(self, options: SaehdOptions) -> None:
        self.options = options
        self.encoder = Encoder(options.architecture, options.resolution, options.e_dims, name="encoder")

    @abstractmethod
    def codes(self, src: Value, dst: Value) -> Codes:
        """Encode a batch of src pictures and a batch of dst pictures."""

    @abstractmethod
    def src_codes(self, src: Value) -> Value:
        """Return `codes(src, dst).src` without computing anything for dst."""

    @abstractmethod
    def reconstruct(self, codes: Codes) -> Sequence[tuple[Value, Value]]:
        """Return the picture and the mask of src, then those of dst."""

    def predict(self, inputs: Inputs) -> dict[str, Value]:
        codes = self.codes(inputs["warped_src"], inputs["warped_dst"])
        return named_outputs(*self.reconstruct(codes), self.decoder_src(codes.swap))

    def _inter(self, name: str, out_ch: int) -> Inter:
        o = self.options
        return Inter(o.architecture, o.resolution, self.encoder.outputs, o.ae_dims, out_ch, name=name)

    def _decoder(self, name: str, code: Channels) -> Decoder:
        return Decoder(self.options.architecture, code, self.options.d_dims, self.options.d_mask_dims, name=name)


class Df(Generator):
    """The `df` wiring: a shared encoder and inter, and one decoder for each person.

    The swap feeds dst's code to src's decoder.
    """

    def __init__(self, options: SaehdOptions) -> None:
        super().__init__(options)
        self.inter = self._inter("inter", options.ae_dims)
        self.decoder_src = self._decoder("decoder_src", Channels(options.ae_dims))
        self.decoder_dst = self._decoder("decoder_dst", Channels(options.ae_dims))
        self.networks = (self.encoder, self.inter, self.decoder_src, self.decoder_dst)

    def codes(self, src: Value, dst: Value) -> Codes:
        src, dst = apply_jointly(self.src_codes, src, dst)
        return Codes(src, dst, swap=dst)

    def src_codes(self, src: Value) -> Value:
        return self.inter(self.encoder(src))

    def reconstruct(self, codes: Codes) -> Sequence[tuple[Value, Value]]:
        return self.decoder_src(codes.src), self.decoder_dst(codes.dst)

    def new_code_discriminator(self) -> CodeDiscriminator:
        return CodeDiscriminator(self.options.ae_dims, self.inter.out_side, name="dis")


class Liae(Generator):
    """The `liae` wiring: a shared encoder and decoder, and two inters whose outputs are concatenated into the code.

    The second half of the code always comes from `inter_AB`. The first half tells the decoder whom to draw: it is
    `inter_AB` again for src, and `inter_B` for dst. The swap encodes a dst picture the way that src is encoded.
    """

    def __init__(self, options: SaehdOptions) -> None:
        super().__init__(options)
        self.inter_ab = self._inter("inter_AB", 2 * options.ae_dims)
        self.inter_b = self._inter("inter_B", 2 * options.ae_dims)
        self.decoder = self._decoder("decoder", Channels(2 * options.ae_dims, blocks=2))
        self.decoder_src = self.decoder_dst = self.decoder
        self.networks = (self.encoder, self.inter_ab, self.inter_b, self.decoder)

    def codes(self, src: Value, dst: Value) -> Codes:
        src, dst = apply_jointly(self.encoder, src, dst)
        shared_src, shared_dst = apply_jointly(self.inter_ab, src, dst)
        return Codes(_twice(shared_src), ops.concat([self.inter_b(dst), shared_dst], -1), swap=_twice(shared_dst))

    def src_codes(self, src: Value) -> Value:
        return _twice(self.inter_ab(self.encoder(src)))

    def reconstruct(self, codes: Codes) -> Sequence[tuple[Value, Value]]:
        return self.decoder.decode_jointly(codes.src, codes.dst)


def _twice(codes: Value) -> Value:
    return ops.concat([codes, codes], -1)


class Saehd(ConfigurableSwapFamily):
    """A face-swapping autoencoder with up to two optional discriminators.

    An iteration has up to three phases, each with its own optimizer:

    1. `src_dst_opt` trains the autoencoder on `_generator_objective`.
    2. `D_code_opt` trains the code discriminator, in a `df` model with `true_face_power` that is not pretraining.
    3. `GAN_opt` trains the patch discriminator on src faces, if `gan_power` is set.
    """

    name = "SAEHD"
    options_type = SaehdOptions
    options: SaehdOptions
    retired_keys: ClassVar[Mapping[str, str]] = {
        r"down2/downs_0/.*|res0/up/.*": "belongs to the hd architectures, dropped in June 2020",
        r".*scale_add.*": "has the residual block that the uhd architectures had until May 2020",
    }
    """Patterns for keys that only an old layout has, each with a description of that layout."""

    def build(self) -> None:
        self.options = o = self.options.in_effect()
        self.inputs = face_inputs(o.resolution)
        self.generator = generator = Liae(o) if o.architecture.is_liae else Df(o)
        networks = list(map(self.add, generator.networks))
        self.code_discriminator = self.discriminator = None
        if o.true_face_power and isinstance(generator, Df):
            self.code_discriminator = self.add(generator.new_code_discriminator(), "code_discriminator")
        if o.gan_power:
            discriminator = PatchDiscriminator(o.gan_patch_size, o.gan_dims, name=o.gan_scope or "D_src")
            self.discriminator = self.add(discriminator, "GAN")

        # As in DeepFaceLab, a liae model trains inter_AB only while random_warp is on.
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

    def reconstruct(self, inputs: Inputs, random: Randomness) -> Sequence[tuple[Value, Value]]:
        return self.generator.reconstruct(self.generator.codes(inputs["warped_src"], inputs["warped_dst"]))

    def onnx_interface(self) -> OnnxInterface:
        return self._dfm_interface(self.options.archi)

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
        return FaceRecipe(
            o.resolution,
            o.face_type,
            src,
            dst,
            one_faceset=o.pretrain,
            priorities=o.mve_priorities,
            uses_eyes_mouth=self._has_priority,
        )

    @property
    def _has_priority(self) -> bool:
        """Whether the loss gives extra weight to the eyes or the mouth."""
        return any(self.options.mve_priorities or [self.options.eyes_mouth_prio])

    def possible_networks(self) -> dict[str, Saveable]:
        if isinstance(self.generator, Df) and not self.code_discriminator:
            return self.networks | {"code_discriminator": self.generator.new_code_discriminator()}
        return self.networks

    def restarted_parts(self, previous: Mapping[str, Any]) -> Collection[str] | None:
        """Restart when pretraining ends, with new inters. The encoder and the decoders are kept."""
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

    @classmethod
    def retired_layout(cls, part: Part) -> str | None:
        return next((reason for pattern, reason in cls.retired_keys.items() if has_key(part, pattern)), None)

    @classmethod
    def upgrade_options(cls, checkpoint: Checkpoint) -> dict[str, Any]:
        options = super().upgrade_options(checkpoint)
        archi = str(options.get("archi"))
        if re.fullmatch(r"(df|liae)(hd|ch)", archi):
            raise unsupported_layout(f"the architecture {archi} was dropped in June 2020")
        if archi in ("dfuhd", "liaeuhd"):
            options["archi"] = archi.replace("uhd", "-u")
        return options

    def _optimizer(self, name: str, *networks: Module) -> Optimizer:
        o = self.options
        settings = optimizer_settings(o.lr_dropout, o.clipgrad)
        return self.add_optimizer(name, *networks, rule="adabelief" if o.adabelief else "rmsprop", **settings)

    def _target(self, inputs: Inputs, side: str) -> Target:
        o = self.options
        return Target.of(inputs, side, masked=o.masked_training, blur_background=o.blur_out_mask)

    def _generator_objective(self, inputs: Inputs, random: Randomness) -> Objective:
        """Return the reconstruction losses of src and dst, plus a term for each of these options that is not zero.

        - `face_style_power`: the swapped face should have the colour statistics of the reconstructed dst face.
        - `bg_style_power`: outside the face, the swap should match the dst picture.
        - `true_face_power`: the code discriminator should take src's codes for dst's.
        - `gan_power`: the patch discriminator should take the reconstructed src face for real.

        The two style terms are part of the reported src loss. The two adversarial terms are not reported.
        """
        o, decoder = self.options, self.generator.decoder_src
        src, dst = self._target(inputs, "src"), self._target(inputs, "dst")
        codes = self.generator.codes(inputs["warped_src"], inputs["warped_dst"])
        (src_image, src_mask), (dst_image, dst_mask) = self.generator.reconstruct(codes)

        coarse, fine = dssim_windows(o.resolution)
        windows = [coarse] if o.resolution < 256 else [coarse, fine]
        src_loss = src.loss(src_image, src_mask, dssim_windows=windows, eyes_mouth_prio=self._has_priority)
        dst_loss = dst.loss(dst_image, dst_mask, dssim_windows=windows, eyes_mouth_prio=self._has_priority)
        if o.face_style_power:
            # Only the decoder's picture branch learns from this term.
            swapped_face = decoder.image(ops.stop_gradient(codes.swap)) * ops.stop_gradient(decoder.mask(codes.swap))
            dst_face = ops.stop_gradient(dst_image * dst_mask)
            src_loss += 100 * o.face_style_power * losses.style(swapped_face, dst_face, o.resolution // 8)
        if o.bg_style_power:
            # Applying the src mask to two dst pictures looks like a mistake, but existing models were trained so.
            actual, expected = decoder.image(codes.swap) * src.background, dst.image * src.background
            src_loss += o.bg_style_power / 10 * (losses.dssim(actual, expected, coarse) + losses.mse(actual, expected))

        total = src_loss + dst_loss
        if self.code_discriminator:
            total += o.true_face_power * losses.as_real(self.code_discriminator(codes.src))
        if self.discriminator:
            total += o.gan_power * losses.as_real(*self.discriminator(src_image * src.pixel_weights))
            if o.masked_training:
                total += src.gan_regularizer(src_image, o.tv_axes)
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


class Me(Saehd):
    """SAEHD as saved by the "ME" builds, which descend from MVE."""

    name = "ME"
    retired_keys: ClassVar[Mapping[str, str]] = {}  # the fork is younger than those layouts

    def notices(self, stored: Checkpoint) -> list[str]:
        notice = (
            "ckpt trains ME as SAEHD. The ME builds rotate faces less, flip dst as they flip src, "
            "and keep warp and flips as set while pretraining."
        )
        return [notice, *super().notices(stored)]


class SaehdX(Saehd):
    """SAEHD as saved by DeepFaceLab-Revamped's faster trainer. Its networks, losses and files are SAEHD's."""

    name = "SAEHDX"
    retired_keys: ClassVar[Mapping[str, str]] = {}  # the fork is younger than those layouts
