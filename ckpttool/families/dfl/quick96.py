"""Quick96, a small face-swapping family with a fixed architecture and fixed training settings."""

from collections.abc import Sequence
from dataclasses import replace

from ckpttool.checkpoint import Part
from ckpttool.data.batches import Augmentation, Batch, FaceRecipe
from ckpttool.engines import Value
from ckpttool.families.dfl.face_swap import (
    FaceSwapFamily,
    Target,
    dssim_windows,
    face_inputs,
    unwarped,
)
from ckpttool.families.dfl.saehd import Df, SaehdOptions
from ckpttool.families.dfl.upgrade import has_key
from ckpttool.families.family import Inputs, Objective, OnnxInterface, PreviewView
from ckpttool.nn import Randomness
from ckpttool.nn.ops import gaussian_blur

_RESOLUTION = 96
_DIMS = {"archi": "df-ud", "resolution": _RESOLUTION, "ae_dims": 128, "e_dims": 64, "d_dims": 64, "d_mask_dims": 16}
# Every third iteration reuses the previous batch, without the warp.
_REPLAY_PERIOD = 3


class Quick96(FaceSwapFamily):
    """A `df-ud` SAEHD of 96 × 96 pixels, trained on the reconstruction losses alone."""

    default_rule = "rmsprop"

    def build(self) -> None:
        self.inputs = {name: shape for name, shape in face_inputs(_RESOLUTION).items() if "eyes" not in name}
        self.generator = Df(SaehdOptions(_DIMS))
        networks = map(self.add, self.generator.networks)
        optimizer = self.add_optimizer("src_dst_opt", *networks, rule="rmsprop", lr=2e-4, lr_dropout=0.3)
        self.add_phase(optimizer, self._objective)

    def predict(self, inputs: Inputs) -> dict[str, Value]:
        return self.generator.predict(inputs)

    def reconstruct(self, inputs: Inputs, random: Randomness) -> Sequence[tuple[Value, Value]]:
        return self.generator.reconstruct(self.generator.codes(inputs["warped_src"], inputs["warped_dst"]))

    def preview_views(self) -> dict[str, PreviewView]:
        """Leave out the warped view, as the batch that a preview shows may be one without the warp."""
        return {name: view for name, view in super().preview_views().items() if name != "warped"}

    def onnx_interface(self) -> OnnxInterface:
        return self._dfm_interface(self.generator.options.archi)

    def face_recipe(self) -> FaceRecipe:
        augmentation = Augmentation(warp=True, flip=False, scale=0.05)
        return FaceRecipe(_RESOLUTION, "f", augmentation, augmentation, uses_eyes_mouth=False)

    def batch_number(self, iteration: int) -> int:
        return iteration - iteration // _REPLAY_PERIOD

    def adjust_batch(self, batch: Batch, iteration: int) -> Batch:
        return batch if iteration % _REPLAY_PERIOD else dict(unwarped(batch))

    @classmethod
    def retired_layout(cls, part: Part) -> str | None:
        is_old_inter = part.name == "inter" and has_key(part, "res1/.*")
        is_old_decoder = (
            part.name.startswith("decoder")
            and "upscale1/conv1/weight:0" in part.tensors
            and not has_key(part, "upscale0/.*")
        )
        return "belongs to the Quick96 from before June 2020" if is_old_inter or is_old_decoder else None

    def _objective(self, inputs: Inputs, random: Randomness) -> Objective:
        outputs = self.reconstruct(inputs, random)
        window, _ = dssim_windows(_RESOLUTION)
        reported = {}
        for side, (image, mask) in zip(self.loss_names, outputs, strict=True):
            target = Target.of(inputs, side, masked=True, blur_background=False)
            target = replace(target, pixel_weights=gaussian_blur(target.mask, 3))
            reported[side] = target.loss(image, mask, dssim_windows=[window], eyes_mouth_prio=False)
        return Objective(reported["src"] + reported["dst"], reported)
