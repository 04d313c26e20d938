"""Every benchmark, or those named. TMPDIR chooses the disk, which needs 40 GB free for the two `_large` ones."""

import os
import platform
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

# The module, and what its `main` takes after a folder to work in.
BENCHMARKS = {
    "files": ("files",),
    "snapshot": ("snapshot",),
    "verify": ("verify",),
    "editing": ("editing",),
    "many_tensors": ("many_tensors",),
    "faceset": ("faceset",),
    "long_history": ("long_history",),
    "conv_aware": ("conv_aware",),
    "training": ("training",),
    "precision": ("precision",),
    "snapshot_large": ("snapshot", 10),
    "reading_large": ("reading_large",),
}

names = sys.argv[1:] or BENCHMARKS
if unknown := set(names) - BENCHMARKS.keys():
    sys.exit(f"There is no benchmark {unknown.pop()}. Choose from: {', '.join(BENCHMARKS)}.")
print(platform.machine(), os.cpu_count(), "cores, Python", platform.python_version(), "TF", version("tensorflow"))
for name in names:
    module, *arguments = BENCHMARKS[name]
    print(f"\n== {name}", flush=True)
    # A process for each, because a command's peak memory starts from that of the process that ran it.
    with tempfile.TemporaryDirectory() as work:
        call = f"import {module}, pathlib; {module}.main(pathlib.Path({work!r}), *{arguments})"
        subprocess.run([sys.executable, "-u", "-c", call], cwd=Path(__file__).parent, check=True)
