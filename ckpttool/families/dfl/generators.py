"""The two ways in which SAEHD wires its networks."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from ckpttool.backend import Value, tf
from ckpttool.families.dfl import faces
from ckpttool.families.dfl.autoencoder import Decoder, Encoder, Inter
from ckpttool.families.dfl.saehd_options import SaehdOptions
from ckpttool.families.family import Inputs
from ckpttool.nn import Module
from ckpttool.nn.ops import jointly


class Codes(NamedTuple):
    src: Value
    dst: Value
    swap: Value
    """What the src decoder turns into a src face with the dst picture's pose."""


class Generator(ABC):
    networks: tuple[Module, ...]
    decoder_src: Decoder
    decoder_dst: Decoder

    def __init__(self, options: SaehdOptions) -> None:
        self.options = options
        self.encoder = Encoder(options.architecture, options.resolution, options.e_dims, name="encoder")

    @abstractmethod
    def codes(self, src: Value, dst: Value) -> Codes: ...

    @abstractmethod
    def src_codes(self, src: Value) -> Value:
        """`codes().src`, without the work for dst."""

    @abstractmethod
    def reconstruct(self, codes: Codes) -> Sequence[tuple[Value, Value]]:
        """The picture and the mask of src, and those of dst."""

    def predict(self, inputs: Inputs) -> dict[str, Value]:
        codes = self.codes(inputs["warped_src"], inputs["warped_dst"])
        return faces.named_outputs(*self.reconstruct(codes), self.decoder_src(codes.swap))

    def _inter(self, name: str, out_ch: int) -> Inter:
        o = self.options
        return Inter(o.architecture, o.resolution, self.encoder.out_size, o.ae_dims, out_ch, name=name)

    def _decoder(self, name: str, in_ch: int) -> Decoder:
        return Decoder(self.options.architecture, in_ch, self.options.d_dims, self.options.d_mask_dims, name=name)


class Df(Generator):
    """One code for both people, and a decoder for each."""

    def __init__(self, options: SaehdOptions) -> None:
        super().__init__(options)
        self.inter = self._inter("inter", options.ae_dims)
        self.decoder_src = self._decoder("decoder_src", options.ae_dims)
        self.decoder_dst = self._decoder("decoder_dst", options.ae_dims)
        self.networks = (self.encoder, self.inter, self.decoder_src, self.decoder_dst)

    def codes(self, src: Value, dst: Value) -> Codes:
        src, dst = jointly(self.src_codes, src, dst)
        return Codes(src, dst, swap=dst)

    def src_codes(self, src: Value) -> Value:
        return self.inter(self.encoder(src))

    def reconstruct(self, codes: Codes) -> Sequence[tuple[Value, Value]]:
        return self.decoder_src(codes.src), self.decoder_dst(codes.dst)


class Liae(Generator):
    """One decoder. Half of its code is shared, and the other half tells it whom to draw."""

    def __init__(self, options: SaehdOptions) -> None:
        super().__init__(options)
        self.inter_ab = self._inter("inter_AB", 2 * options.ae_dims)
        self.inter_b = self._inter("inter_B", 2 * options.ae_dims)
        self.decoder_src = self.decoder_dst = self.decoder = self._decoder("decoder", 4 * options.ae_dims)
        self.networks = (self.encoder, self.inter_ab, self.inter_b, self.decoder)

    def codes(self, src: Value, dst: Value) -> Codes:
        src, dst = jointly(self.encoder, src, dst)
        shared_src, shared_dst = jointly(self.inter_ab, src, dst)
        return Codes(_twice(shared_src), tf.concat([self.inter_b(dst), shared_dst], -1), swap=_twice(shared_dst))

    def src_codes(self, src: Value) -> Value:
        return _twice(self.inter_ab(self.encoder(src)))

    def reconstruct(self, codes: Codes) -> Sequence[tuple[Value, Value]]:
        return self.decoder.jointly(codes.src, codes.dst)


def _twice(codes: Value) -> Value:
    return tf.concat([codes, codes], -1)
