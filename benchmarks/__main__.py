"""Run the benchmarks named on the command line, or all of them.

TMPDIR chooses the disk, which needs 40 GB free for the `_large` benchmarks.
"""

import os
import platform
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

# For each benchmark: its module, and any arguments that its `main` takes after the working folder.
BENCHMARKS = {
    "files": ("files",),
    "pytorch_files": ("pytorch_files",),
    "snapshot": ("snapshot",),
    "verify": ("verify",),
    "editing": ("editing",),
    "export": ("export",),
    "many_tensors": ("many_tensors",),
    "runs": ("runs",),
    "faceset": ("faceset",),
    "face_pipeline": ("face_pipeline",),
    "long_history": ("long_history",),
    "conv_aware": ("conv_aware",),
    "training": ("training",),
    "training_engines": ("training_engines",),
    "training_memory": ("training_memory",),
    "page": ("page",),
    "precision": ("precision",),
    "growth": ("growth",),
    "snapshot_large": ("snapshot", 10),
    "pytorch_files_large": ("pytorch_files", 10),
    "reading_large": ("reading_large",),
}

names = sys.argv[1:] or BENCHMARKS
if unknown := set(names) - BENCHMARKS.keys():
    sys.exit(f"There is no benchmark {unknown.pop()}. Choose from: {', '.join(BENCHMARKS)}.")
print(platform.machine(), os.cpu_count(), "cores, Python", platform.python_version(), "TF", version("tensorflow"))
for name in names:
    module, *arguments = BENCHMARKS[name]
    print(f"\n== {name}", flush=True)
    # Each gets its own process, because a child's reported peak memory is at least that of its parent.
    with tempfile.TemporaryDirectory() as work:
        call = f"import {module}, pathlib; {module}.main(pathlib.Path({work!r}), *{arguments})"
        subprocess.run([sys.executable, "-u", "-c", call], cwd=Path(__file__).parent, check=True)
