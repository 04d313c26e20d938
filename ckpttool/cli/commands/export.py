"""The `ckpt export` command."""

from pathlib import Path
from typing import Any

import click
from rich.filesize import decimal

from ckpttool.cli.command import PATH, Command, family_option, force_option, json_option, model_option
from ckpttool.cli.terminal import print_json, progress_bar, say
from ckpttool.jobs.export import export


@click.command("export", cls=Command)
@click.argument("path", type=PATH)
@click.argument("out", type=PATH)
@model_option
@family_option
@click.option(
    "--dtype",
    type=click.Choice(["float32", "float16"]),
    default="float32",
    help="float16 halves the weights, and convolves in it. Inputs and outputs stay float32.",
)
@force_option
@json_option
def command(path: Path, out: Path, as_json: bool, **choices: Any) -> None:
    """Write a model as a .dfm for DeepFaceLive, or as ONNX.

    OUT ends in .dfm or .onnx. The model is checked first, and needs no optimizer.

    \b
    Examples:
      ckpt export workspace/model face.dfm
      ckpt export workspace/model face.dfm --dtype float16
      ckpt export classifier digits.onnx --family digits:Digits
    """
    with progress_bar("Exporting") as on_progress:
        done = export(path, out, on_progress=on_progress, **choices)
    sides = {"input": done.inputs, "output": done.outputs}
    if as_json:
        lists = {f"{side}s": [{"name": name, "shape": of[name]} for name in of] for side, of in sides.items()}
        print_json({"path": done.path, "bytes": done.nbytes, **lists})
        return
    say(f"Wrote {done.path} ({decimal(done.nbytes)}).")
    width = max(map(len, done.inputs | done.outputs))
    for side, shapes in sides.items():
        for name, shape in shapes.items():
            say(f"  {side:<6}  {name:<{width}}  {' × '.join(map(str, shape))}")
