"""`verify` on a 1 GB model, beside a script that unpickles it. With --large, also its memory on a 10 GB model."""

import sys
import tempfile
from pathlib import Path

from files import MAKE_MODEL
from measure import CKPT, compare, run

UNPICKLE = """
import pathlib, pickle, sys, numpy as np
folder = pathlib.Path(sys.argv[1])
for path in [*folder.glob("*.npy"), *folder.glob("*_data.dat")]:
    with path.open("rb") as file:
        content = pickle.load(file)
    for values in content.values() if path.suffix == ".npy" else [content["loss_history"]]:
        assert np.isfinite(values).all()
"""
LARGE = {"resolution": 448, "ae_dims": 512, "e_dims": 96, "d_dims": 96}


def main(work: Path) -> None:
    folder, file = work / "model", work / "model.safetensors"
    run([sys.executable, "-c", MAKE_MODEL, folder])
    run([*CKPT, "convert", folder, file])
    print(f"The default SAEHD with AdaBelief and 200,000 iterations of history: {file.stat().st_size / 1e6:.0f} MB")
    script = {"unpickle, isfinite": [sys.executable, "-c", UNPICKLE, folder]}
    for title, path in (("verify, folder", folder), ("verify, safetensors", file)):
        compare(title, [*CKPT, "verify", path], script, rounds=7, reset=lambda: None)


def large(work: Path) -> None:
    folder = work / "large"
    run([*CKPT, "init", "saehd", folder, *(f"--set={key}={value}" for key, value in LARGE.items())])
    gigabytes = sum(path.stat().st_size for path in folder.glob("*.npy")) / 1e9
    measured = run([*CKPT, "verify", folder])
    print(f"verify, {gigabytes:.1f} GB: {measured.seconds:.1f} s, {measured.megabytes:.0f} MB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
        if "--large" in sys.argv:
            large(Path(temporary))
