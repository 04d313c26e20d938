"""XSeg, the family that segments a picture into face and background."""

from collections.abc import Collection, Mapping
from typing import Any

from ckpttool.checkpoint import Checkpoint, Part
from ckpttool.data.batches import MaskRecipe
from ckpttool.engines import Value
from ckpttool.errors import InputError
from ckpttool.families.dfl.base import DflFamily
from ckpttool.families.dfl.face_swap import (
    dssim_windows,
)
from ckpttool.families.dfl.options import FACE_TYPE, DflOptions
from ckpttool.families.dfl.previews import MASK_HEADINGS, mask_sheet, sheet_of
from ckpttool.families.dfl.upgrade import has_key, unsupported_layout
from ckpttool.families.family import PLAIN_VIEW, Inputs, Objective, OnnxInterface, PreviewView
from ckpttool.nn import TLU, BlurPool, Conv2D, Conv2DTranspose, Dense, FRNorm2D, Module, Randomness, losses, ops
from ckpttool.options import Option, boolean

_RESOLUTION = 256
# For each level from the top: its channels, its number of blocks, and the size of the blur filter that downsamples it.
_LEVELS = ((32, 2, 4), (64, 2, 3), (128, 2, 2), (256, 3, 2), (256, 3, 2), (256, 3, 2))
_BOTTOM_SIDE = _RESOLUTION >> len(_LEVELS)


class XSegOptions(DflOptions):
    face_type = Option("wf", FACE_TYPE, fixed=True)
    pretrain = Option(False, boolean)


class _Block(Module):
    """A convolution, filter response normalization, and its thresholded linear unit."""

    def __init__(self, kind: type[Conv2D | Conv2DTranspose], in_ch: int, out_ch: int, name: str) -> None:
        super().__init__(name=name)
        self.conv = kind(in_ch, out_ch, 3)
        self.frn = FRNorm2D(out_ch)
        self.tlu = TLU(out_ch)

    def forward(self, x: Value) -> Value:
        return self.tlu(self.frn(self.conv(x)))


class _UNet(Module):
    """A U-Net of six levels with a dense bottleneck. It returns one logit per pixel."""

    def build(self) -> None:
        self.downs: list[list[Module]] = []
        channels = 3
        for level, (width, count, blur) in enumerate(_LEVELS):
            blocks = [_Block(Conv2D, width if i else channels, width, f"conv{level}{i + 1}") for i in range(count)]
            self.downs.append([*blocks, BlurPool(blur, name=f"bp{level}")])
            channels = width
        self.dense1 = Dense(_BOTTOM_SIDE**2 * channels, 512)
        self.dense2 = Dense(512, _BOTTOM_SIDE**2 * channels)
        self.ups: list[list[Module]] = []
        for level, (width, count, _) in reversed(list(enumerate(_LEVELS))):
            up = _Block(Conv2DTranspose, channels, channels // 2, f"up{level}")
            joined = channels // 2 + width
            blocks = [_Block(Conv2D, width if i else joined, width, f"uconv{level}{count - i}") for i in range(count)]
            self.ups.append([up, *blocks])
            channels = width
        self.out_conv = Conv2D(channels, 1, 3)

    def forward(self, x: Value, *, with_skips: bool) -> Value:
        skips = []
        for *blocks, pool in self.downs:
            x = ops.apply_in_order(blocks, x)
            skips.append(x if with_skips else ops.zeros_like(x))
            x = pool(x)
        x = ops.unflatten(self.dense2(self.dense1(ops.flatten(x))), _BOTTOM_SIDE)
        for up, *blocks in self.ups:
            x = ops.apply_in_order(blocks, ops.concat([up(x), skips.pop()], -1))
        return self.out_conv(x)


class XSeg(DflFamily):
    """A U-Net that learns face masks from pictures that its user has labelled, by per-pixel cross-entropy.

    With `pretrain` it needs no labels. The skip connections are then zeroed, and it learns to reproduce the picture in
    grey, by structural dissimilarity (DSSIM) and squared error.
    """

    options_type = XSegOptions
    default_rule = "rmsprop"
    main_optimizer = "256_opt"
    has_model_name = False
    options: XSegOptions

    def build(self) -> None:
        self.inputs = {"input": (_RESOLUTION, _RESOLUTION, 3), "target": (_RESOLUTION, _RESOLUTION, 1)}
        self.net = _UNet(name="XSeg")
        optimizer = self.add_optimizer("opt", self.net, part="256_opt", rule="rmsprop", lr=1e-4, lr_dropout=0.3)
        self.add(self.net, "256")  # after its optimizer, as DeepFaceLab saves them in that order
        self.add_phase(optimizer, self._objective)

    def predict(self, inputs: Inputs) -> dict[str, Value]:
        return {"mask": ops.sigmoid(self._logits(inputs))}

    def metrics(self, inputs: Inputs) -> dict[str, Value]:
        """Return the intersection over union of the predicted mask and the label, which is 1 if both are empty."""
        if self.options.pretrain:
            return {}
        found, wanted = (ops.cast(is_face, "float32") for is_face in (self._logits(inputs) > 0, inputs["target"] > 0.5))
        both, either = (ops.sum(mask, [1, 2, 3]) for mask in (found * wanted, ops.maximum(found, wanted)))
        return {"iou": ops.where(either > 0, both / ops.maximum(either, 1), 1.0)}

    def preview(self, inputs: Inputs) -> Value:
        return mask_sheet(inputs["input"], inputs["target"], self.predict(inputs)["mask"])

    def preview_views(self) -> dict[str, PreviewView]:
        def overlay(inputs: Inputs) -> Value:
            image = inputs["input"]
            tinted = (image + ops.constant([0, 1, 0], "float32")) / 2
            masks = inputs["target"], self.predict(inputs)["mask"]
            return sheet_of(image, *(image * mask + tinted * (1 - mask) for mask in masks))

        plain = {PLAIN_VIEW: PreviewView(self.preview, MASK_HEADINGS)}
        return plain if self.options.pretrain else plain | {"overlay": PreviewView(overlay, MASK_HEADINGS[:3])}

    def onnx_interface(self) -> OnnxInterface:
        def segment(inputs: Inputs) -> dict[str, Value]:
            return {"out_mask:0": self.predict({"input": inputs["in_face:0"]})["mask"]}

        return OnnxInterface({"in_face:0": (None, *self.inputs["input"])}, segment)

    def face_recipe(self) -> MaskRecipe:
        return MaskRecipe(_RESOLUTION, self.options.face_type, self.options.pretrain)

    def restarted_parts(self, previous: Mapping[str, Any]) -> Collection[str] | None:
        """Restart the iteration and the loss history when pretraining ends, but keep all weights."""
        return () if previous["pretrain"] and not self.options.pretrain else None

    @classmethod
    def check_model_name(cls, name: str) -> None:
        raise InputError(
            "An XSeg model has no name, as DeepFaceLab looks for XSeg_256.npy.", remedy="Give it a folder of its own."
        )

    @classmethod
    def retired_layout(cls, part: Part) -> str | None:
        return "belongs to the XSeg with five levels, from before May 2021" if has_key(part, "conv_center/.*") else None

    @classmethod
    def upgrade_options(cls, checkpoint: Checkpoint) -> dict[str, Any]:
        # The network's part is named after the resolution.
        if (side := str(checkpoint.options.get("resolution"))) != str(_RESOLUTION) and side in checkpoint.parts:
            raise unsupported_layout(f"this XSeg has the resolution {side}, which only forks offer")
        return super().upgrade_options(checkpoint)

    def _logits(self, inputs: Inputs) -> Value:
        return self.net(inputs["input"], with_skips=not self.options.pretrain)

    def _objective(self, inputs: Inputs, random: Randomness) -> Objective:
        logits, target = self._logits(inputs), inputs["target"]
        if self.options.pretrain:
            grey = ops.sigmoid(logits)
            structure = sum(losses.dssim(target, grey, window) for window in dssim_windows(_RESOLUTION))
            loss = 5 * structure + 10 * losses.mse(target, grey)
        else:
            loss = losses.sample_mean(ops.softplus(logits) - logits * target)
        return Objective(loss, {"loss": loss})
