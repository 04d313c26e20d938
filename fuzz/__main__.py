"""Fuzz one parser. Usage: python -m fuzz TARGET [libFuzzer's flags]"""

import logging
import sys
import tempfile
import warnings
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["ckpttool.formats", "ckpttool.data"]):
    from fuzz.seeds import SEEDS
    from fuzz.targets import TARGETS, attempt

match sys.argv:
    case [program, name, *flags] if name in TARGETS:
        corpus = Path("build", "fuzz", name)
    case _:
        sys.exit(f"Usage: python -m fuzz {'|'.join(TARGETS)} [-max_total_time=60]")

corpus.mkdir(parents=True, exist_ok=True)
seeds = list(SEEDS[name]())
for number, seed in enumerate(seeds):
    (corpus / f"seed-{number}").write_bytes(seed)
logging.disable()
warnings.simplefilter("error")  # a warning is a failure, because a user would see it

with tempfile.TemporaryDirectory() as folder:
    longest = max(8192, *map(len, seeds))
    bounds = [f"-max_len={longest}", "-timeout=20", "-rss_limit_mb=1000", f"-artifact_prefix={corpus}-"]
    atheris.Setup([program, *bounds, *flags, str(corpus)], lambda data: attempt(name, data, Path(folder)))
    atheris.Fuzz()
