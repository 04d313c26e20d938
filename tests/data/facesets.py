"""Facesets for tests, written with the standard pickler so that they owe nothing to the code under test."""

import pickle
import struct
import zipfile
from itertools import accumulate

import cv2
import numpy as np

from ckpttool.data.faceset import open_faceset
from tests.paths import FACES

SRC = open_faceset(FACES / "src")
DST = open_faceset(FACES / "dst")
LANDMARKS = SRC.faces[1].landmarks
GREY = np.full((128, 128, 3), 128, np.uint8)


def plain_jpeg(pixels=GREY):
    return cv2.imencode(".jpg", pixels)[1].tobytes()


def with_segment(jpeg, payload):
    """Put an APP15 segment in front of all others."""
    return jpeg[:2] + b"\xff\xef" + struct.pack(">H", len(payload) + 2) + payload + jpeg[2:]


def face_jpeg(pixels=GREY, **changes):
    metadata = {"face_type": "whole_face", "landmarks": LANDMARKS.tolist()} | changes
    stored = {key: value for key, value in metadata.items() if value is not None}
    return with_segment(plain_jpeg(pixels), pickle.dumps(stored, protocol=3))


def folder_of(folder, *jpegs):
    folder.mkdir(parents=True, exist_ok=True)
    for number, jpeg in enumerate(jpegs):
        (folder / f"{number:03}.jpg").write_bytes(jpeg)
    return folder


def pak_of(folder, *jpegs, **changes):
    entry = {"face_type": 4, "shape": GREY.shape, "landmarks": LANDMARKS.tolist()} | changes
    entries = pickle.dumps([entry | {"filename": f"{number:03}.jpg"} for number in range(len(jpegs))], protocol=4)
    *offsets, data_bytes = accumulate(map(len, jpegs), initial=0)
    size = 16 + len(entries) + 8 * (len(jpegs) + 1) + data_bytes
    table = struct.pack(f"<{len(jpegs) + 1}Q", *offsets, size)
    path = folder / "faceset.pak"
    path.write_bytes(struct.pack("<QQ", 1, len(entries)) + entries + table + b"".join(jpegs))
    return path


def zip_of(folder, listing, pictures):
    """DeepFaceLab-MVE's pack, from the pickled list of metadata and the JPEGs by name."""
    with zipfile.ZipFile(path := folder / "faceset.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in {"config.pak": listing, **pictures}.items():
            archive.writestr(name, content)
    return path
