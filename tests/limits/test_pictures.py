"""The limits on faces, in a process with 1 GB."""

import struct

import cv2
import numpy as np
import pytest

from ckpttool import DamageError, limits
from ckpttool.data.faceset import open_faceset
from tests.data.facesets import face_jpeg, pak_of, plain_jpeg
from tests.limits.files import raw

SIDE = limits.PICTURE_SIDE + 1


def refusal(folder):
    try:
        for face in open_faceset(folder).faces:
            face.picture(), face.xseg_mask()
    except DamageError as error:
        return error.cause
    return ""


def enlarged(jpeg):
    return jpeg.replace(b"\x08\0\x80\0\x80\3", struct.pack(">BHHB", 8, SIDE, SIDE, 3))


def huge_mask():
    mask = cv2.imencode(".png", np.zeros((1, 1), "u1"))[1].ravel()
    mask[16:24] = list(struct.pack(">II", SIDE, SIDE))
    return mask


CASES = {
    "side": (f"and {limits.PICTURE_SIDE}", lambda f: raw(f / "a.jpg", enlarged(face_jpeg()))),
    "side in a pack": (f"{limits.PICTURE_SIDE:,} pixels", lambda f: pak_of(f, enlarged(plain_jpeg()))),
    "side of a mask": (f"{limits.PICTURE_SIDE:,} pixels", lambda f: raw(f / "a.jpg", face_jpeg(xseg_mask=huge_mask()))),
    "bytes": (f"{limits.PICTURE_BYTES:,} bytes", lambda f: raw(f / "a.jpg", face_jpeg(), limits.PICTURE_BYTES)),
    "segments": ("segments", lambda f: raw(f / "a.jpg", b"\xff\xd8" + b"\xff\xe0\0\2" * (limits.JPEG_SEGMENTS + 1))),
    "length of a segment": ("cut short", lambda f: raw(f / "a.jpg", b"\xff\xd8\xff\xef\xff\xff")),
    "length of a pack's list": ("cut short", lambda f: raw(f / "faceset.pak", struct.pack("<QQ", 1, 2**60))),
}


@pytest.mark.parametrize("case", CASES)
def test_refused(capped, tmp_path, case):
    cause, make = CASES[case]
    make(tmp_path)
    assert cause in capped(refusal, tmp_path)


def test_a_larger_pack_may_have_a_longer_list(tmp_path, monkeypatch):
    pak_of(tmp_path, *[plain_jpeg()] * 40)
    monkeypatch.setattr(limits, "PICKLE_STEPS", 200)
    assert "limit of 200 steps" in refusal(tmp_path)
    monkeypatch.setattr(limits, "PAK_BYTES_PER_ALLOWANCE", len(plain_jpeg()))
    assert refusal(tmp_path) == ""
