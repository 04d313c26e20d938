"""The `ckpt inspect` command."""

from dataclasses import asdict
from pathlib import Path

import click

from ckpttool.cli.command import (
    PATH,
    REFUSED,
    Command,
    engine_option,
    family_option,
    json_option,
    model_option,
    void_dtype_option,
)
from ckpttool.cli.terminal import notify, out, print_json
from ckpttool.cli.views.inspection import inspection_document, model_list, overview
from ckpttool.cli.views.listings import print_layers, print_tensors, print_values
from ckpttool.errors import DamageCode, errors_about
from ckpttool.formats.source import holding_files
from ckpttool.jobs.inspect import inspect, rebuilt_layers, several_models


@click.command("inspect", cls=Command)
@click.argument("path", type=PATH)
@model_option
@click.option("--tensors", is_flag=True, help="Also list the tensors.")
@click.option("--match", metavar="GLOB", help="List only the tensors whose names match.")
@click.option("--stats", is_flag=True, help="Show each tensor's min, max, mean, std, zeros and non-finite values.")
@click.option("--values", is_flag=True, help="Print the tensors' values, abridged as NumPy does.")
@click.option("--graph", is_flag=True, help="Rebuild the layers and show their output shapes.")
@family_option
@engine_option
@void_dtype_option
@json_option
@holding_files()
def command(
    path: Path,
    model: str | None,
    tensors: bool,
    match: str | None,
    stats: bool,
    values: bool,
    graph: bool,
    family: str | None,
    engine: str | None,
    void_dtype: tuple[str, ...],
    as_json: bool,
) -> None:
    """Show the contents of a checkpoint.

    \b
    PATH is one of these, here and wherever a command reads a checkpoint:
      DeepFaceLab   a model folder, a zip of one, its data.dat, or one .npy
      PyTorch       a file of any ending, or a distributed checkpoint's folder
      safetensors   a file, or shards by their index
      Hugging Face  a model's folder, or a Trainer's checkpoint-N
      Keras         .keras, .weights.h5, .h5
      TensorFlow    a checkpoint's folder, prefix or file, or a SavedModel
      ONNX, NumPy   .onnx, .dfm, .npz
      PATH@REF      an entry of a model's history, as `ckpt log` lists them

    \b
    Examples:
      ckpt inspect workspace/model
      ckpt inspect last.ckpt --tensors
      ckpt inspect model.safetensors --stats --match "encoder/*"
    """
    if (family or engine) and not graph:
        raise click.UsageError(f"{'--family' if family else '--engine'} is only used with --graph.")
    if models := several_models(path, model=model):
        if as_json:
            print_json({"models": list(map(asdict, models))})
        else:
            out.print(model_list(models))
        return
    inspection = inspect(path, model=model, void_dtype=void_dtype)
    with errors_about(path):
        layers = rebuilt_layers(inspection, family, engine) if graph else None
    if as_json:
        print_json(inspection_document(inspection, match, stats, values, layers))
    else:
        out.print(overview(inspection))
        if tensors or match or stats:
            print_tensors(inspection.checkpoint, match, stats)
        if values:
            print_values(inspection.checkpoint, match)
        if layers:
            print_layers(layers)
    for finding in inspection.findings:
        if finding.code == DamageCode.FOREIGN_CLASS and not as_json:
            continue  # the overview lists them
        notify(finding.severity.title(), finding.damage, "bold red" if finding.severity == "error" else "yellow")
    if inspection.is_damaged:
        raise click.exceptions.Exit(REFUSED)
