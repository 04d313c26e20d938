"""AMP, a face-swapping family that can morph a face gradually from dst to src."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ckpttool.checkpoint import Checkpoint
from ckpttool.data.batches import Augmentation, FaceRecipe
from ckpttool.engines import Value
from ckpttool.errors import InputError
from ckpttool.families.dfl.autoencoder import Architecture, Decoder, Encoder
from ckpttool.families.dfl.discriminators import PatchDiscriminator, check_patch_size
from ckpttool.families.dfl.face_swap import (
    TV_AXES,
    ConfigurableSwapFamily,
    Target,
    dssim_windows,
    face_inputs,
    named_outputs,
)
from ckpttool.families.dfl.inference import infer_options
from ckpttool.families.dfl.options import (
    COLOR_MODE,
    SWAP_FACE_TYPE,
    WIDTH,
    SwapOptions,
    lr_dropout_mode,
    optimizer_settings,
)
from ckpttool.families.dfl.previews import sheet_of
from ckpttool.families.family import Inputs, Objective, OnnxInterface, PreviewView
from ckpttool.families.training_options import BATCH_SIZE
from ckpttool.formats.leras.inherited_options import inherited_options
from ckpttool.nn import Dense, Module, Randomness, losses, ops
from ckpttool.nn.axes import Channels
from ckpttool.options import Option, boolean, integer, number

_MORPH_STEPS = (0, 0.25, 0.5, 0.65, 0.75, 1)
_ARCHITECTURE = Architecture.parse("df-udt")


class AmpOptions(SwapOptions):
    """AMP's options, in the order in which they are stored. docs/families.md describes them."""

    mve_only = (*SwapOptions.mve_only, "adabelief", "masked_training")
    growable = ("resolution", "ae_dims", "inter_dims", "e_dims", "d_dims", "d_mask_dims")
    resolution = Option(224, integer(32, 4096), fixed=True)
    face_type = Option("wf", SWAP_FACE_TYPE, fixed=True)
    models_opt_on_gpu = Option(True, boolean)
    ae_dims = Option(256, WIDTH, fixed=True)
    inter_dims = Option(1024, WIDTH, fixed=True)
    e_dims = Option(64, WIDTH, fixed=True)
    d_dims = Option(64, WIDTH, fixed=True)
    d_mask_dims = Option(22, WIDTH, fixed=True)
    morph_factor = Option(0.5, number(0, 1), fixed=True)
    uniform_yaw = Option(False, boolean)
    blur_out_mask = Option(False, boolean)
    lr_dropout = Option("n", lr_dropout_mode)
    random_warp = Option(True, boolean)
    ct_mode = Option("none", COLOR_MODE)
    clipgrad = Option(False, boolean)
    autobackup_hour = Option(0, integer(0))
    write_preview_history = Option(False, boolean)
    target_iter = Option(0, integer(0))
    random_src_flip = Option(False, boolean)
    random_dst_flip = Option(True, boolean)
    batch_size = Option(8, BATCH_SIZE)
    gan_power = Option(0.0, number(0))
    gan_patch_size = Option[int](lambda options: options.resolution // 8, integer(1, 4096), shapes="GAN")
    gan_dims = Option(16, WIDTH, shapes="GAN")
    morph_value = Option(1.0, number(0, 1), stored=False)
    adabelief = Option[bool | None](None, boolean, stored=False)
    masked_training = Option[bool | None](None, boolean, stored=False)

    @property
    def is_mve(self) -> bool:
        """Whether MVE made the model, as shown by `adabelief`, which DeepFaceLab's own AMP never had.

        `masked_training` would not show it: DeepFaceLab's AMP had that option for some weeks, and ignores it.
        """
        return self.adabelief is not None

    @property
    def bottleneck(self) -> Channels:
        """The encoder's outputs. The inters never train, so new ones could not learn if their weights there were 0."""
        return Channels(self.ae_dims, starts_at_zero=True)

    @property
    def code(self) -> Channels:
        """The decoder's inputs, which the morph splits between the two inters."""
        return Channels(self.inter_dims, is_split=True)

    def check(self) -> None:
        if self.resolution % (step := _ARCHITECTURE.resolution_step):
            raise InputError(f"resolution is {self.resolution}, but AMP needs a multiple of {step}.")
        if self.gan_power:
            check_patch_size(self.gan_patch_size, self.resolution)


class _Encoder(Encoder):
    """SAEHD's deep encoder, followed by a dense bottleneck of `ae_dims` values."""

    def __init__(self, options: AmpOptions) -> None:
        super().__init__(_ARCHITECTURE, options.resolution, options.e_dims, name="encoder")
        self.dense1 = Dense(self.outputs, options.bottleneck)

    def forward(self, images: Value) -> Value:
        return self.dense1(super().forward(images))


class _Projection(Module):
    """One of AMP's inters: a dense layer that expands the bottleneck into a code of `inter_dims` channels."""

    def __init__(self, options: AmpOptions, name: str) -> None:
        super().__init__(name=name)
        self.side = options.resolution // 32
        self.dense2 = Dense(options.bottleneck, replace(options.code, side=self.side))

    def forward(self, vectors: Value) -> Value:
        return ops.unflatten(self.dense2(vectors), self.side)


class Amp(ConfigurableSwapFamily):
    """An autoencoder with one encoder, one decoder, and two fixed random projections between them.

    dst is decoded from `inter_dst`, and src from a random mix of the channels of `inter_src` and `inter_dst`. This
    teaches the decoder that the more channels come from `inter_src`, the more the face should look like src. The swap
    encodes a dst picture and takes the share `morph_value` of the channels from `inter_src`.

    `src_dst_opt` trains the encoder and the decoder. If `gan_power` is set, `GAN_opt` then trains the patch
    discriminator on the faces of both sides.
    """

    name = "AMP"
    options_type = AmpOptions
    options: AmpOptions

    def build(self) -> None:
        o = self.options
        self.inputs = face_inputs(o.resolution)
        self.encoder = self.add(_Encoder(o))
        # These two are never trained. They keep their random initial values, so a lost file cannot be recreated.
        self.inter_src = self.add(_Projection(o, "inter_src"))
        self.inter_dst = self.add(_Projection(o, "inter_dst"))
        self.decoder = self.add(
            Decoder(_ARCHITECTURE, o.code, o.d_dims, o.d_mask_dims, name="decoder", mask_first=True)
        )
        settings = optimizer_settings(o.lr_dropout, o.clipgrad)
        rule = "rmsprop" if o.adabelief is False else "adabelief"
        # In MVE, lr_dropout turns on the cosine schedule only for the discriminator.
        main_settings = settings | {"lr_cos": 0} if o.is_mve else settings
        optimizer = self.add_optimizer("src_dst_opt", self.encoder, self.decoder, rule=rule, **main_settings)
        self.add_phase(optimizer, self._generator_objective)
        if o.gan_power:
            scope = o.gan_scope or ("D_src" if o.is_mve else "GAN")
            self.discriminator = self.add(PatchDiscriminator(o.gan_patch_size, o.gan_dims, name=scope), "GAN")
            optimizer = self.add_optimizer("GAN_opt", self.discriminator, rule=rule, **settings)
            self.add_phase(optimizer, self._discriminator_objective)

    def predict(self, inputs: Inputs, random: Randomness | None = None, morph_value: Value = None) -> dict[str, Value]:
        o = self.options
        src, dst = self._codes(inputs, random or Randomness(0, 0))
        share = ops.constant([o.morph_value], "float32") if morph_value is None else morph_value
        morph = ops.where(self._is_swapped(share), self.inter_src(self.encoder(inputs["warped_dst"])), dst)
        return named_outputs(*map(self.decoder, (src, dst, morph)))

    def preview_views(self) -> dict[str, PreviewView]:
        headings = ("dst", *(f"morph {share:g}" for share in _MORPH_STEPS))
        return super().preview_views() | {"morph": PreviewView(self._morph_preview, headings)}

    def reconstruct(self, inputs: Inputs, random: Randomness) -> Sequence[tuple[Value, Value]]:
        return self.decoder.decode_jointly(*self._codes(inputs, random))

    def onnx_interface(self) -> OnnxInterface:
        return self._dfm_interface(None, morph_value=(1,))

    def face_recipe(self) -> FaceRecipe:
        o = self.options
        src = Augmentation(o.random_warp, o.random_src_flip, uniform_yaw=o.uniform_yaw, color_transfer=o.ct_mode)
        dst = Augmentation(o.random_warp, o.random_dst_flip, uniform_yaw=o.uniform_yaw)
        return FaceRecipe(o.resolution, o.face_type, src, dst, priorities=o.mve_priorities)

    def notices(self, stored: Checkpoint) -> list[str]:
        notice = (
            "This AMP is DeepFaceLab-MVE's. ckpt trains it with DeepFaceLab's own loss, "
            "which weighs the background less and shows the discriminator dst as well as src."
        )
        return [*([notice] if self.options.is_mve else []), *super().notices(stored)]

    @classmethod
    def may_be_deleted(cls, part: str) -> bool:
        return part == "GAN"

    @classmethod
    def upgrade_options(cls, checkpoint: Checkpoint) -> dict[str, Any]:
        options = super().upgrade_options(checkpoint)
        options.setdefault("morph_factor", 0.33)  # its value before it became an option
        if "adabelief" in inherited_options(checkpoint):  # it would make the model look like one of MVE's
            del options["adabelief"]
        # The first AMP had no inter_dims and used ae_dims. Such a model may have inherited another model's value.
        measured = infer_options(cls.name, checkpoint.parts).options.get("inter_dims")
        if measured and measured != options.get("inter_dims") and measured == options.get("ae_dims"):
            options["inter_dims"] = measured
        return options

    def _is_swapped(self, share: Value) -> Value:
        """Return which channels of the code come from `inter_src` at this morph value."""
        channels = self.options.inter_dims
        return ops.constant(np.arange(1, channels + 1), "float32") <= channels * share

    def _morph_preview(self, inputs: Inputs) -> Value:
        encoded = self.encoder(inputs["target_dst"])
        src, dst = self.inter_src(encoded), self.inter_dst(encoded)
        codes = (ops.where(self._is_swapped(ops.constant([share], "float32")), src, dst) for share in _MORPH_STEPS)
        return sheet_of(inputs["target_dst"], *(self.decoder(code)[0] for code in codes))

    def _codes(self, inputs: Inputs, random: Randomness) -> tuple[Value, Value]:
        """Return the codes of src and dst. The share `morph_factor` of src's channels comes from `inter_src`."""
        src, dst = ops.apply_jointly(self.encoder, inputs["warped_src"], inputs["warped_dst"])
        channels = self.options.inter_dims
        from_src = random.subset_mask("morph", (src.shape[0], channels), int(channels * self.options.morph_factor))
        shared_src, shared_dst = ops.apply_jointly(self.inter_dst, src, dst)
        return ops.where(from_src[:, None, None], self.inter_src(src), shared_src), shared_dst

    def _targets(self, inputs: Inputs) -> list[Target]:
        o = self.options
        masked = not (o.is_mve and o.masked_training is False)
        blurred = o.blur_out_mask and masked
        return [Target.of(inputs, side, masked=masked, blur_background=blurred) for side in ("src", "dst")]

    def _generator_objective(self, inputs: Inputs, random: Randomness) -> Objective:
        """Return the reconstruction losses of src and dst, plus terms that are not reported.

        Those are a weak squared error and total variation on dst's background and, with `gan_power`, the adversarial
        loss of both reconstructions.
        """
        o = self.options
        src, dst = self._targets(inputs)
        (src_image, src_mask), (dst_image, dst_mask) = self.reconstruct(inputs, random)
        windows = dssim_windows(o.resolution)
        # DeepFaceLab's AMP always gives the eyes and mouth priority. An MVE model does if either of its switches is on.
        has_priority = any(o.mve_priorities or [True])
        src_loss = src.loss(src_image, src_mask, dssim_windows=windows, eyes_mouth_prio=has_priority)
        dst_loss = dst.loss(dst_image, dst_mask, dssim_windows=windows, eyes_mouth_prio=has_priority)

        background = dst_image * dst.background
        total = src_loss + dst_loss + 0.1 * losses.mse(background, dst.image * dst.background)
        total += 1e-6 * losses.total_variation(background, TV_AXES["channels"])
        if o.gan_power:
            for target, image in ((src, src_image), (dst, dst_image)):
                total += o.gan_power * losses.as_real(*self.discriminator(image * target.pixel_weights))
            total += src.gan_regularizer(src_image, "channels")
        return Objective(total, {"src": src_loss, "dst": dst_loss})

    def _discriminator_objective(self, inputs: Inputs, random: Randomness) -> Objective:
        images = ops.apply_jointly(self.decoder.image, *self._codes(inputs, random))
        sides = zip(self._targets(inputs), images, strict=True)
        # The mean of eight terms: two sides, real and fake, and the discriminator's two outputs.
        return Objective(sum(target.discriminator_loss(self.discriminator, image) for target, image in sides) / 8)
