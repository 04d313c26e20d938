"""The networks of the face-swapping autoencoders: encoder, bottleneck ("inter") and decoder.

The attribute names of these modules are the keys in DeepFaceLab's files, and their order is the order in the files.
Do not rename or reorder the attributes that hold layers.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

from ckpttool.engines import Value
from ckpttool.nn import Conv2D, Dense, Module, ops
from ckpttool.nn.axes import Channels
from ckpttool.nn.convolutions import convolve_side_by_side
from ckpttool.nn.modes import with_narrow_activations


@dataclass(frozen=True)
class Architecture:
    """The parsed option `archi`, such as `liae-ud`: `df` or `liae`, and letters for the variants.

    Attributes:
        is_liae: Whether the networks are wired as `liae` or as `df`. See `Liae` and `Df` in `saehd.py`.
        normalized: `u`. The encoder's output is scaled to a mean square of 1.
        doubled: `d`. The decoder works at half the resolution and doubles it at the end.
        deep: `t`. The encoder and the decoder have one more level.
        cosine: `c`. The activation is x·cos x instead of the leaky ReLU.
    """

    is_liae: bool
    normalized: bool
    doubled: bool
    deep: bool
    cosine: bool

    @classmethod
    def parse(cls, text: Any) -> "Architecture":
        match = re.fullmatch(r"(df|liae)(?:-([udtc]+))?", str(text))
        if match is None:
            raise ValueError("df or liae, perhaps followed by a hyphen and letters of udtc")
        return cls(match[1] == "liae", *(letter in (match[2] or "") for letter in "udtc"))

    @property
    def resolution_step(self) -> int:
        """The number of which the resolution must be a multiple."""
        return 32 if self.doubled or self.deep else 16

    def activate(self, x: Value, slope: float) -> Value:
        return x * ops.cos(x) if self.cosine else ops.leaky_relu(x, slope)


class Downscale(Module):
    """A strided 5 × 5 convolution that halves the resolution."""

    def __init__(self, archi: Architecture, in_ch: int | Channels, out_ch: int | Channels) -> None:
        self.archi = archi
        self.conv1 = Conv2D(in_ch, out_ch, 5, strides=2)

    def forward(self, x: Value) -> Value:
        return self.archi.activate(self.conv1(x), 0.1)


class Upscale(Module):
    """A sub-pixel convolution that doubles the resolution."""

    def __init__(self, archi: Architecture, in_ch: Channels, out_ch: Channels, name: str | None = None) -> None:
        super().__init__(name=name)
        self.archi = archi
        self.conv1 = Conv2D(in_ch, replace(out_ch, blocks=4), 3)

    def forward(self, x: Value) -> Value:
        return ops.depth_to_space(self.archi.activate(self.conv1(x), 0.1), 2)


class Residual(Module):
    """Two 3 × 3 convolutions with a skip connection."""

    def __init__(self, archi: Architecture, channels: Channels, name: str | None = None) -> None:
        super().__init__(name=name)
        self.archi = archi
        self.conv1 = Conv2D(channels, channels.count, 3)
        self.conv2 = Conv2D(channels.count, channels, 3)

    def forward(self, x: Value) -> Value:
        return self.archi.activate(x + self.conv2(self.archi.activate(self.conv1(x), 0.2)), 0.2)


class DownscaleStack(Module):
    """A sequence of `Downscale` blocks."""

    def __init__(self, archi: Architecture, widths: Sequence[int | Channels]) -> None:
        self.downs = [Downscale(archi, *channels) for channels in pairwise(widths)]

    def forward(self, x: Value) -> Value:
        return ops.apply_in_order(self.downs, x)


class Encoder(Module):
    """Strided convolutions that turn each picture into a flat vector, whose layout is `outputs`."""

    def __init__(self, archi: Architecture, resolution: int, width: int, *, name: str) -> None:
        super().__init__(name=name)
        self.archi = archi
        # New channels must not disturb the normalisation, so they start at zero. That lowers the mean square, and the
        # normalisation amplifies the old ones. Amplifying them beforehand keeps even the effect of its epsilon the
        # same, but only a leaky ReLU lets a factor through.
        maps = Channels(8 * width, starts_at_zero=archi.normalized)
        side = resolution // (32 if archi.deep else 16)
        self.outputs = replace(maps, side=side, keeps_mean_square=archi.normalized)
        maps = replace(maps, keeps_mean_square=archi.normalized and not archi.cosine)
        self.blocks: tuple[Module, ...]
        if archi.deep:
            self.down1: Module = Downscale(archi, 3, width)
            self.res1 = Residual(archi, Channels(width))
            self.down2 = Downscale(archi, width, 2 * width)
            self.down3 = Downscale(archi, 2 * width, 4 * width)
            self.down4 = Downscale(archi, 4 * width, 8 * width)
            self.down5 = Downscale(archi, 8 * width, maps)
            self.res5 = Residual(archi, maps)
            self.blocks = (self.down1, self.res1, self.down2, self.down3, self.down4, self.down5, self.res5)
        else:
            self.down1 = DownscaleStack(archi, [3, width, 2 * width, 4 * width, maps])
            self.blocks = (self.down1,)

    def forward(self, images: Value) -> Value:
        vectors = ops.flatten(with_narrow_activations(partial(ops.apply_in_order, self.blocks), images))
        return ops.rms_normalize(vectors) if self.archi.normalized else vectors


class Inter(Module):
    """The bottleneck between encoder and decoder.

    Two dense layers squeeze the encoder's vector through `bottleneck` values and expand it into the latent code,
    a feature map of `out_side` × `out_side` × `out_ch`.
    """

    def __init__(
        self, archi: Architecture, resolution: int, inputs: Channels, bottleneck: int, out_ch: int, *, name: str
    ) -> None:
        super().__init__(name=name)
        self.in_side = inputs.side
        self.side = resolution // (32 if archi.doubled else 16)
        self.out_side = self.side if archi.deep else 2 * self.side
        self.dense1 = Dense(inputs, bottleneck)
        self.dense2 = Dense(bottleneck, Channels(out_ch, side=self.side))
        self.upscale1 = None if archi.deep else Upscale(archi, Channels(out_ch), Channels(out_ch))

    def forward(self, vectors: Value) -> Value:
        codes = ops.unflatten(self.dense2(self.dense1(vectors)), self.side)
        return self.upscale1(codes) if self.upscale1 else codes


class Decoder(Module):
    """Turns a latent code into a picture and its face mask, by two upscaling branches that share no weights.

    In the `d` variant, four output convolutions each give one pixel of every 2 × 2 block of the picture.
    """

    def __init__(
        self, archi: Architecture, code: Channels, width: int, mask_width: int, *, name: str, mask_first: bool = False
    ) -> None:
        super().__init__(name=name)
        factors = (8, 8, 4, 2) if archi.deep else (8, 4, 2)
        image_widths = [Channels(factor * width) for factor in factors]
        mask_widths = [Channels(factor * mask_width) for factor in factors]
        self.ups = [Upscale(archi, *ch, f"upscale{i}") for i, ch in enumerate(pairwise([code, *image_widths]))]
        self.residuals = [Residual(archi, ch, f"res{i}") for i, ch in enumerate(image_widths)]
        self.mask_ups = [Upscale(archi, *ch, f"upscalem{i}") for i, ch in enumerate(pairwise([code, *mask_widths]))]
        image_end = [Conv2D(2 * width, 3, 1, name="out_conv")]
        mask_end: list[Module] = [Conv2D(mask_width if archi.doubled else 2 * mask_width, 1, 1, name="out_convm")]
        if archi.doubled:
            image_end += [Conv2D(2 * width, 3, 3, name=f"out_conv{i}") for i in (1, 2, 3)]
            mask_end.insert(0, Upscale(archi, mask_widths[-1], Channels(mask_width), f"upscalem{len(factors)}"))
        self.ends = [*mask_end, *image_end] if mask_first else [*image_end, *mask_end]  # sets their order in the file
        self.image_end, self.mask_end = tuple(image_end), tuple(mask_end)

    def forward(self, codes: Value) -> tuple[Value, Value]:
        return self.image(codes), self.mask(codes)

    def decode_jointly(self, *codes: Value) -> list[tuple[Value, Value]]:
        """Return the picture and the mask for each of several batches of codes."""
        return list(zip(ops.apply_jointly(self.image, *codes), ops.apply_jointly(self.mask, *codes), strict=True))

    def image(self, codes: Value) -> Value:
        return ops.sigmoid(with_narrow_activations(self._image_logits, codes))

    def mask(self, codes: Value) -> Value:
        layers = partial(ops.apply_in_order, [*self.mask_ups, *self.mask_end])
        return ops.sigmoid(with_narrow_activations(layers, codes))

    def _image_logits(self, codes: Value) -> Value:
        x = codes
        for up, residual in zip(self.ups, self.residuals, strict=True):
            x = residual(up(x))
        if len(self.image_end) == 1:
            return self.image_end[0](x)
        return ops.depth_to_space(convolve_side_by_side(self.image_end, x), 2)
