"""Measure what a model learns after `ckpt grow`, with small models on drawn faces.

It counts steps, not seconds, so the machine's load does not matter. It trains on PyTorch, with one thread.
"""

import os
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"

import numpy as np

import ckpttool
from ckpttool.data.drawn import draw_faceset

SMALL = {"resolution": 64, "face_type": "wf", "ae_dims": 32, "e_dims": 8, "d_dims": 8, "d_mask_dims": 4}
TRAINING = {"batch_size": 2, "lr": 2e-4}
WIDER = {"ae_dims": 48, "e_dims": 12, "d_dims": 12, "d_mask_dims": 6}
# For each model: its family, its own options, and those that widening changes besides `WIDER`.
MODELS = {
    "liae-ud": ("saehd", {"archi": "liae-ud"}, {}),
    "df-d": ("saehd", {"archi": "df-d"}, {}),
    "AMP": ("amp", {"inter_dims": 64}, {"inter_dims": 128}),
}
SOURCE_STEPS, WIDER_STEPS, FRESH_STEPS = 1000, 200, 500
GOALS = (300, FRESH_STEPS)  # the losses to reach are the lowest that a fresh model has within this many steps
WINDOW = 50


def train(work: Path, model: Path, steps: int) -> np.ndarray:
    """Train a model in place, and return the mean of the src and dst loss at each step."""
    ckpttool.Session(model, src=work / "src", dst=work / "dst", engine="torch", device="cpu").train(steps=steps)
    return ckpttool.open_checkpoint(model).loss_history.values[-steps:].mean(axis=1)


def weights(model: Path) -> dict[str, np.ndarray]:
    """Return the weights that training changes. AMP's inters are fixed."""
    parts = ckpttool.open_checkpoint(model).parts.values()
    trained = [part for part in parts if part.role == "weights" and part.name not in ("inter_src", "inter_dst")]
    return {f"{part.name}/{key}": tensor.read() for part in trained for key, tensor in part.tensors.items()}


def widen(work: Path, source: Path, options: dict[str, int]) -> None:
    """Train a copy of the source and its widened form on the same batches, and compare them."""
    narrow, wide = source.with_suffix(".narrow"), source.with_suffix(".wide")
    ckpttool.convert(source, narrow, to="leras")
    ckpttool.grow(source, wide, options=options)
    before = weights(wide)
    ours, theirs = train(work, wide, WIDER_STEPS), train(work, narrow, WIDER_STEPS)
    unmoved = sum(np.count_nonzero(after == before[key]) for key, after in weights(wide).items())
    print(f"  wider: first loss {ours[0]:.5f}, and the source's {theirs[0]:.5f}")
    print(f"    highest loss / the source's on the same batch: {(ours / theirs).max():.3f}")
    print(f"    mean of the last {WINDOW}: {ours[-WINDOW:].mean():.4f}, and the source's {theirs[-WINDOW:].mean():.4f}")
    print(f"    {unmoved:,} of {sum(each.size for each in before.values()):,} weights have not moved")


def sharpen(work: Path, source: Path, fresh: Path) -> None:
    """Count the steps that a model grown to 128 pixels needs to reach the losses of a fresh one."""
    ckpttool.grow(source, grown := source.with_suffix(".sharp"), options={"resolution": 128})
    ours, theirs = (levels(train(work, model, FRESH_STEPS)) for model in (grown, fresh))
    for steps in GOALS:
        goal = theirs[: steps - WINDOW + 1].min()
        needed = [WINDOW + int(np.argmax(each <= goal)) if each.min() <= goal else np.inf for each in (ours, theirs)]
        print(f"  128 pixels, steps to {goal:.3f}: {needed[0]}, fresh {needed[1]}, ratio {needed[0] / needed[1]:.2f}")


def levels(losses: np.ndarray) -> np.ndarray:
    """Return the mean of each run of `WINDOW` losses."""
    return np.convolve(losses, np.full(WINDOW, 1 / WINDOW), "valid")


def main(work: Path) -> None:
    for seed, side in enumerate(("src", "dst")):
        draw_faceset(work / side, count=100, size=256, seed=seed)
    for title, (family, own, wider) in MODELS.items():
        source, fresh, options = work / title, work / f"{title}.fresh", SMALL | TRAINING | own
        ckpttool.init(family, source, options=options, seed=1)
        ckpttool.init(family, fresh, options=options | {"resolution": 128}, seed=1)
        print(f"{title}, after {SOURCE_STEPS} steps: loss {train(work, source, SOURCE_STEPS)[-WINDOW:].mean():.3f}")
        widen(work, source, WIDER | wider)
        sharpen(work, source, fresh)
