"""`ckpt demo`"""

import shlex
import tempfile
from contextlib import chdir
from pathlib import Path

import click

from ckpttool.cli.command import PATH, Command
from ckpttool.cli.commands import convert, init, inspect, resume_train
from ckpttool.cli.terminal import out, say, text
from ckpttool.errors import InputError

_TINY = "resolution=64 face_type=wf ae_dims=32 e_dims=8 d_dims=8 d_mask_dims=4 batch_size=2 lr=0.0003"
_FACES = "--src faces/src --dst faces/dst"
_SCRIPT = [
    (init.command, f"saehd model --name demo --seed 1 {' '.join(f'--set {option}' for option in _TINY.split())}"),
    (resume_train.command, f"model {_FACES} --steps 120"),
    (inspect.command, "model"),
    (convert.command, "model model.safetensors"),
    (resume_train.command, f"model.safetensors {_FACES} --steps 30"),
]


@click.command("demo", cls=Command)
@click.argument("folder", type=PATH, required=False)
@click.pass_context
def command(context: click.Context, folder: Path | None) -> None:
    """Run the main commands on a tiny model and drawn faces.

    It takes about a minute. The files go into FOLDER, which must be new or empty, or else into a temporary one.

    \b
    Example:
      ckpt demo playground
    """
    from ckpttool.data.drawn import draw_faceset  # needs OpenCV, which is slow to import

    folder = folder or Path(tempfile.mkdtemp(prefix="ckpt-demo-"))
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder}: already exists, and is not an empty folder. Give a new one.")
    say(f"Drawing two people's faces in {folder}")
    for seed, side in enumerate(("src", "dst")):
        draw_faceset(folder / "faces" / side, count=24, size=128, seed=seed)
    with chdir(folder):
        for step, arguments in _SCRIPT:
            out.print("", text(f"$ ckpt {step.name} {arguments}", "bold cyan"), sep="\n", soft_wrap=True)
            with step.make_context(step.name, shlex.split(arguments), context) as step_context:
                step.invoke(step_context)
    out.print()
    say(f"Done. The model, the faces and the previews are in {folder}")
