"""What the axes of a layer's weights mean, so that a trained weight can be put into a larger layer.

`models/growth.py` does that. The layers that write and read the same channels must describe them alike.
"""

from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class Channels:
    """The layout of a layer's inputs or outputs, and how new channels join them when the model grows.

    Their axis is an array of the shape (blocks, count, side, side), flattened.

    Attributes:
        count: The number of channels.
        blocks: How many sets of `count` channels follow each other, as after a concatenation, or before
            `depth_to_space`.
        side: The side of each channel's feature map, if the maps were flattened for a dense layer.
        starts_at_zero: New channels get zero incoming weights and random outgoing ones. By default it is the other way
            round. Either way they change no output, and the gradient of their zero weights is not zero.
        keeps_mean_square: The old channels are amplified, to make up for the new ones' zeros in the mean square of all.
        is_split: The model splits the channels at a fraction of their count. So the old ones are spread out to keep
            their relative places, instead of coming first.
    """

    count: int
    _: KW_ONLY
    blocks: int = 1
    side: int = 1
    starts_at_zero: bool = False
    keeps_mean_square: bool = False
    is_split: bool = False

    @property
    def size(self) -> int:
        """The length of the axis."""
        return self.blocks * self.count * self.side**2


class Axes(NamedTuple):
    """The meaning of a weight's last two axes. A bias has only `outputs`. A kernel's earlier axes never grow."""

    inputs: Channels | None
    outputs: Channels
