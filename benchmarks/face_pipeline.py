"""Count the samples a second that the face pipeline makes, against release 0.1.0, on one core and on several.

It needs Linux, to pin a process to cores.
"""

import os
import pickle
import statistics
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import release
from faceset import TEMPLATE, write_forms
from measure import spread

from ckpttool.data.faceset import open_faceset
from ckpttool.data.jpeg import with_metadata
from ckpttool.data.masks import face_mask

FACES, SIDE, ROUNDS = 96, 512, 5
# For each case: the kind of batches, the model's face type, the faceset's form, and whether the faces are labelled.
CASES = {
    "folder, XSeg masks": ("faces", "wf", "folder", True),
    "folder, XSeg masks, eyes_mouth_prio": ("faces with eyes and mouths", "wf", "folder", True),
    "folder, no masks": ("faces", "wf", "folder", False),
    "folder, cropped to f": ("faces", "f", "folder", True),
    "faceset.pak": ("faces", "wf", "faceset.pak", True),
    "faceset.zip": ("faces", "wf", "faceset.zip", True),
    "training XSeg": ("masks", "wf", "folder", True),
}


class Rates(NamedTuple):
    """Samples a second, of elapsed time and of CPU time. Other programs on the machine disturb the latter far less."""

    elapsed: float
    cpu: float


def write_facesets(work: Path, labelled: bool) -> dict[str, Path]:
    """Write whole faces at DeepFaceLab's default size and JPEG quality. `labelled` adds XSeg masks and polygons."""
    random, faces = np.random.default_rng(0), open_faceset(TEMPLATE).faces
    entries, jpegs = [], []
    for number in range(FACES):
        face = faces[number % len(faces)]
        landmarks = face.landmarks * (SIDE / face.side)
        # Without grain, a drawn face would compress far better than a photograph, and decode faster.
        pixels = cv2.resize(face.jpeg.pixels(), (SIDE, SIDE)) + random.normal(0, 3, (SIDE, SIDE, 1))
        picture = cv2.imencode(".jpg", pixels.clip(0, 255).astype("u1"), [cv2.IMWRITE_JPEG_QUALITY, 90])[1]
        mask = cv2.imencode(".png", (255 * cv2.blur(cv2.resize(face_mask(face), (256, 256)), (5, 5))).astype("u1"))[1]
        polygons = [{"type": 1, "pts": cv2.convexHull(landmarks)[:, 0]}] * labelled
        shared = {"landmarks": landmarks.tolist(), "seg_ie_polys": {"polys": polygons}}
        metadata = shared | {"face_type": "whole_face"} | ({"xseg_mask": mask} if labelled else {})
        jpegs.append(with_metadata(picture.tobytes(), pickle.dumps(metadata, 3)))
        packed = {"filename": f"{number:05}_0.jpg", "face_type": 4, "shape": (SIDE, SIDE, 3)}
        entries.append(shared | packed | {"xseg_mask_compressed": mask if labelled else None})
    work.mkdir()
    return write_forms(work, entries, jpegs)


def rate(tree: Path, cores: list[int], kind: str, face_type: str, faceset: Path) -> Rates:
    """Return the samples a second of the package in `tree`, in a process that is pinned to `cores`."""
    command = [sys.executable, Path(__file__).with_name("face_pipeline_run.py"), kind, face_type, faceset]
    output = subprocess.check_output(
        command, env=release.environment(tree), preexec_fn=lambda: os.sched_setaffinity(0, cores)
    )
    return Rates(*map(float, output.split()))


def report(label: str, runs: list[Rates], peers: list[Rates] | None = None) -> None:
    cells = []
    for number, clock in enumerate(Rates._fields):
        ratios = spread([run[number] / peer[number] for run, peer in zip(runs, peers, strict=True)]) if peers else ""
        cells.append(f"{clock} {statistics.median(run[number] for run in runs):4.0f}  {ratios:<22}")
    print(f"  {label:<20}{''.join(cells)}".rstrip())


def main(work: Path) -> None:
    old_tree, cores = release.extract(work), sorted(os.sched_getaffinity(0))
    facesets = {labelled: write_facesets(work / f"labelled {labelled}", labelled) for labelled in (False, True)}
    counts = sorted({1, min(2, len(cores)), len(cores)})
    print(f"faces of {SIDE} px in the file cache, to 256 px in batches of 8, in samples a second")
    for title, (kind, face_type, form, labelled) in CASES.items():
        case = kind, face_type, facesets[labelled][form]
        old, new = [], {count: [] for count in counts}
        for _ in range(ROUNDS):
            # The release reads no zips, so there it gets the same faces as a faceset.pak.
            old.append(rate(old_tree, cores[:1], kind, face_type, facesets[labelled][form.replace("zip", "pak")]))
            for count in counts:
                new[count].append(rate(release.THIS_TREE, cores[:count], *case))
        print(title)
        report("0.1.0, 1 core", old)
        report("1 core / 0.1.0", new[1], old)
        for count in counts[1:]:
            report(f"{count} cores / 1 core", new[count], new[1])
