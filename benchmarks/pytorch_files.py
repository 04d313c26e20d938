"""Time `convert` and `inspect` on a PyTorch file, against the scripts that its owner would write with PyTorch."""

import shutil
import sys
from pathlib import Path

from measure import CKPT, compare, run

# The blocks of a transformer of width 1024, at 50 MB each.
MAKE_FILE = """
import collections, sys, torch
path, blocks = sys.argv[1], round(float(sys.argv[2]) * 1e9 / 50.4e6)
block = torch.nn.TransformerEncoderLayer(1024, 16, 4096).state_dict()
state = collections.OrderedDict()
for number in range(blocks):
    for key, tensor in block.items():
        # Each gets a storage of its own over the same memory. PyTorch then writes them all, and ties none.
        state[f"layers.{number}.{key}"] = torch.from_numpy(tensor.numpy())
torch.save(state, path)
"""
TO_SAFETENSORS = """
import os, sys, torch, safetensors.torch
safetensors.torch.save_file(torch.load(sys.argv[1], weights_only=True), sys.argv[2])
os.fsync(os.open(sys.argv[2], os.O_RDWR))
"""
TO_PYTORCH = """
import os, sys, torch, safetensors.torch
torch.save(safetensors.torch.load_file(sys.argv[1]), sys.argv[2])
os.fsync(os.open(sys.argv[2], os.O_RDWR))
"""
LIST_SHAPES = """
import sys, torch
for key, tensor in torch.load(sys.argv[1], mmap=True, weights_only=True).items():
    print(key, tensor.shape)
"""


def main(work: Path, gigabytes: float = 2) -> None:
    source, converted, out = work / "model.pt", work / "model.safetensors", work / "out"
    run([sys.executable, "-c", MAKE_FILE, source, str(gigabytes)])
    print(f"A state_dict of {source.stat().st_size / 1e6:,.0f} MB")
    rounds = 5 if gigabytes <= 2 else 2

    def reset() -> None:
        shutil.rmtree(out, ignore_errors=True)
        out.mkdir()

    script = {"torch.load(mmap=True)": [sys.executable, "-c", LIST_SHAPES, source]}
    compare("inspect", [*CKPT, "inspect", source], script, rounds=5, reset=reset)
    target = out / "m.safetensors"
    script = {"torch.load, save_file, fsync": [sys.executable, "-c", TO_SAFETENSORS, source, target]}
    compare("convert to safetensors", [*CKPT, "convert", source, target], script, rounds=rounds, reset=reset)

    reset()
    run([*CKPT, "convert", source, converted])
    source.unlink()
    target = out / "m.pt"
    script = {"load_file, torch.save, fsync": [sys.executable, "-c", TO_PYTORCH, converted, target]}
    compare("convert to PyTorch", [*CKPT, "convert", converted, target], script, rounds=rounds, reset=reset)
