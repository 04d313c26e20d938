"""The step of the default SAEHD in mixed precision, beside float32."""

from pathlib import Path

from training import STEPS, prepare, script, show, steady


def main(work: Path) -> None:
    model, faces = prepare(work)
    full, narrow = (steady(script("training_run.py", model, faces, STEPS, each)) for each in ("float32", "mixed"))
    show("float32 step, seconds", [full])
    show("mixed step / float32", [narrow / full])
