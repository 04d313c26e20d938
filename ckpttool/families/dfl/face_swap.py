"""The base classes, inputs and loss terms of the face-swapping families. A "side" is src or dst."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ckpttool.checkpoint import Checkpoint
from ckpttool.engines import Value
from ckpttool.families.dfl.base import DflFamily
from ckpttool.families.dfl.options import GAN_SCOPE, SwapOptions
from ckpttool.families.dfl.previews import SWAP_HEADINGS, swap_sheet
from ckpttool.families.family import PLAIN_VIEW, Inputs, OnnxInterface, PreviewView
from ckpttool.nn import Randomness, Saveable, losses, ops
from ckpttool.nn.ops import gaussian_blur
from ckpttool.optim.keys import parse_slot_key
from ckpttool.tensor import Shape

# The axes of the total variation. DeepFaceLab uses array axes 1 and 2 whatever the layout. On a GPU, where nearly all
# real models were trained, those are the channels and the rows. On a CPU they are the rows and the columns.
TV_AXES = {"channels": (3, 1), "spatial": (1, 2)}
# The outputs of a .dfm, each with its name in `named_outputs`. DeepFaceLive takes them by position.
_DFM_OUTPUTS = {
    "out_face_mask:0": "dst_dst_mask",
    "out_celeb_face:0": "src_dst",
    "out_celeb_face_mask:0": "src_dst_mask",
}


class FaceSwapFamily(DflFamily):
    """A family that learns to reconstruct src and dst faces. `predict` returns its `named_outputs`."""

    loss_names = ("src", "dst")

    @abstractmethod
    def reconstruct(self, inputs: Inputs, random: Randomness) -> Sequence[tuple[Value, Value]]:
        """Encode and decode a batch. Return the picture and the mask of src, then those of dst."""

    def preview(self, inputs: Inputs) -> Value:
        return self._warped_preview(unwarped(inputs))

    def preview_views(self) -> dict[str, PreviewView]:
        warped = ("src warped", "src rebuilt", "dst warped", "dst rebuilt", "swap")
        return {
            PLAIN_VIEW: PreviewView(self.preview, SWAP_HEADINGS),
            "masked": PreviewView(self._masked_preview, SWAP_HEADINGS),
            "warped": PreviewView(self._warped_preview, warped),
        }

    def _warped_preview(self, inputs: Inputs) -> Value:
        return swap_sheet(inputs["warped_src"], inputs["warped_dst"], self.predict(inputs))

    def _masked_preview(self, inputs: Inputs) -> Value:
        """Show the faces under their own masks, and the outputs under the predicted ones. The swap is under both."""
        drawn = self.predict(unwarped(inputs))
        masked = {name: drawn[name] * drawn[f"{name}_mask"] for name in ("src_src", "dst_dst", "src_dst")}
        src, dst = (inputs[f"target_{side}"] * inputs[f"mask_{side}"] for side in ("src", "dst"))
        return swap_sheet(src, dst, masked | {"src_dst": masked["src_dst"] * drawn["dst_dst_mask"]})

    def _dfm_interface(self, architecture: str | None, **arguments: Shape) -> OnnxInterface:
        """Return the inputs and outputs of a .dfm, with further inputs that `predict` takes as these `arguments`."""

        def swap(inputs: Inputs) -> dict[str, Value]:
            faces = dict.fromkeys(("warped_src", "warped_dst"), inputs["in_face:0"])
            predicted = self.predict(faces, **{name: inputs[f"{name}:0"] for name in arguments})
            return {name: predicted[output] for name, output in _DFM_OUTPUTS.items()}

        further = {f"{name}:0": shape for name, shape in arguments.items()}
        return OnnxInterface({"in_face:0": (None, *self.inputs["warped_dst"]), **further}, swap, 12, architecture)


class ConfigurableSwapFamily(FaceSwapFamily):
    """SAEHD or AMP: a face-swapping family with many options, an optional GAN, and variants in the forks."""

    default_rule = "adabelief"
    options: SwapOptions

    def possible_networks(self) -> dict[str, Saveable]:
        """Return `networks`, and any that are switched off but must grow with them, because their files stay."""
        return self.networks

    @classmethod
    def upgrade_options(cls, checkpoint: Checkpoint) -> dict[str, Any]:
        options = dict(checkpoint.options)
        options.setdefault("batch_size", 1)
        # Forks give the discriminator names of their own, which show only in the keys of its slots.
        slots = map(parse_slot_key, checkpoint.parts["GAN_opt"].tensors) if "GAN_opt" in checkpoint.parts else ()
        scopes = {slot[1].partition("/")[0] for slot in slots if slot}
        return options | ({GAN_SCOPE: scopes.pop()} if len(scopes) == 1 else {})

    def _option_notices(self, stored: Checkpoint) -> Iterator[str]:
        o = self.options
        if o.mve_priorities not in (None, (bool(o.eyes_prio), o.mouth_prio)):
            yield (
                f"eyes_mouth_prio={o.priority_override} overrides eyes_prio and mouth_prio, as it does in "
                "DeepFaceLab-MVE. Setting either of those removes it."
            )
        yield from super()._option_notices(stored)

    def _unimplemented_options(self) -> dict[str, Any]:
        options = super()._unimplemented_options()
        if self.options.mve_priorities is None:
            options["eyes_prio"] = False
        if "random_hsv_power" not in self.options.declared():
            options["random_hsv_power"] = 0
        return options


def face_inputs(resolution: int) -> dict[str, Shape]:
    """Return the shapes of one sample.

    Each side has a randomly `warped` face as the input, the undistorted face as the `target`, and two masks for the
    target: that of the face, and that of the eyes and the mouth.
    """
    channels = {"warped": 3, "target": 3, "mask": 1, "eyes_mouth": 1}
    return {f"{kind}_{side}": (resolution, resolution, n) for side in ("src", "dst") for kind, n in channels.items()}


def unwarped(inputs: Inputs) -> Inputs:
    """Return the batch with its targets as the networks' inputs."""
    return {**inputs, "warped_src": inputs["target_src"], "warped_dst": inputs["target_dst"]}


def named_outputs(*images_and_masks: tuple[Value, Value]) -> dict[str, Value]:
    """Name the pictures and masks of the src reconstruction, the dst reconstruction and the swap, in that order."""
    return {
        name + ending: value
        for name, pair in zip(("src_src", "dst_dst", "src_dst"), images_and_masks, strict=True)
        for ending, value in zip(("", "_mask"), pair, strict=True)
    }


@dataclass(frozen=True)
class Target:
    """The expected output for one side of a batch, and the loss terms that compare a decoder's output with it.

    Attributes:
        image: The undistorted faces.
        mask: Their face masks.
        eyes_mouth: The masks of their eyes and mouths, if the family uses them.
        soft_mask: The face masks, widened and blurred.
        pixel_weights: The factor on both pictures before they are compared: the soft mask, or 1 without masking.
    """

    image: Value
    mask: Value
    eyes_mouth: Value | None
    soft_mask: Value
    pixel_weights: Value

    @classmethod
    def of(cls, inputs: Inputs, side: str, *, masked: bool, blur_background: bool) -> "Target":
        """Take the target from a batch. `masked` confines the picture loss to the face."""
        image, mask = inputs[f"target_{side}"], inputs[f"mask_{side}"]
        resolution = image.shape[1]
        if blur_background:
            image = _with_blurred_background(image, mask, resolution / 128)
        soft_mask = ops.minimum(2 * gaussian_blur(mask, resolution // 32), 1)
        return cls(image, mask, inputs.get(f"eyes_mouth_{side}"), soft_mask, soft_mask if masked else 1.0)

    @property
    def background(self) -> Value:
        return 1 - self.soft_mask

    def loss(self, image: Value, mask: Value, *, dssim_windows: Sequence[int], eyes_mouth_prio: bool) -> Value:
        """Return the reconstruction loss of a decoded picture and mask.

        It adds the picture's structural dissimilarity (DSSIM, averaged over the window sizes), the squared errors of
        the picture and the mask, and with `eyes_mouth_prio` a heavily weighted absolute error on the eyes and mouth.
        """
        expected, actual = self.image * self.pixel_weights, image * self.pixel_weights
        structure = sum(losses.dssim(expected, actual, window) for window in dssim_windows) / len(dssim_windows)
        loss = 10 * (structure + losses.mse(expected, actual) + losses.mse(self.mask, mask))
        if eyes_mouth_prio:
            loss += 300 * losses.mae(self.image * self.eyes_mouth, image * self.eyes_mouth)
        return loss

    def gan_regularizer(self, image: Value, tv_axes: str) -> Value:
        """Penalize the noise that a masked GAN loss lets grow: total variation, and the background's squared error."""
        noise = losses.total_variation(image, TV_AXES[tv_axes])
        return 1e-6 * noise + 0.02 * losses.mse(image * self.background, self.image * self.background)

    def discriminator_loss(self, discriminator: Callable[[Value], Sequence[Value]], image: Value) -> Value:
        """Return the cross-entropy for classifying the target as real and the decoded `image` as fake."""
        real, fake = discriminator(self.image * self.pixel_weights), discriminator(image * self.pixel_weights)
        return losses.as_real(*real) + losses.as_fake(*fake)


def dssim_windows(resolution: int) -> tuple[int, int]:
    """Return the sizes of the coarse and the fine DSSIM window."""
    return int(resolution / 11.6), int(resolution / 23.2)


def _with_blurred_background(image: Value, mask: Value, sigma: float) -> Value:
    """Blur the picture outside the mask, without letting the face's colours bleed into it."""
    coverage = 1 - gaussian_blur(mask, sigma)
    background = gaussian_blur(image * (1 - mask), sigma) / ops.where(coverage == 0, 1.0, coverage)
    return image * mask + background * (1 - mask)
