"""The `ckpt convert` command."""

import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click
from rich.filesize import decimal

from ckpttool.cli.command import DESTINATION, PATH, Command, force_option, json_option, model_option, void_dtype_option
from ckpttool.cli.terminal import print_json, progress_bar, say
from ckpttool.cli.views.history import print_kept
from ckpttool.formats.hugging_face import MODEL_FILES, WEIGHT_FILES
from ckpttool.formats.registry import format_title, writable_formats
from ckpttool.jobs.convert import Conversion, convert
from ckpttool.text import quantity, some_of


def _parse_size(_context: click.Context, _parameter: click.Parameter, size: str | None) -> int | None:
    if size is None:
        return None
    match = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) ?(?:([KMGT])(I?))?B?", size.strip().upper())
    if not match:
        raise click.BadParameter(f"{size!r} is not a size, such as 5GB, 500MB or 2GiB.")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " KMGT".index(match[2] or " "))


def _parse_renames(
    _context: click.Context, _parameter: click.Parameter, rules: tuple[str, ...]
) -> list[tuple[str, str]]:
    for rule in rules:
        if not rule.rpartition("=")[0]:
            raise click.BadParameter(f'"{rule}" is not REGEX=REPLACEMENT, as in "^module\\.=".')
    return [rule.rpartition("=")[::2] for rule in rules]  # at the last =, since (?=...) has one of its own


def _parse_metadata(_context: click.Context, _parameter: click.Parameter, pairs: tuple[str, ...]) -> dict[str, str]:
    for pair in pairs:
        if pair.find("=") < 1:
            raise click.BadParameter(f"{pair!r} is not KEY=VALUE, as in license=MIT. KEY= removes a key.")
    return dict(pair.partition("=")[::2] for pair in pairs)


@click.command("convert", cls=Command)
@click.argument("src", type=PATH)
@click.argument("dst", type=DESTINATION)
@model_option
@click.option(
    "--to",
    type=click.Choice(list(writable_formats())),
    help="Write this format, whatever DST ends in. leras is DeepFaceLab's format.",
)
@click.option("--dtype", type=click.Choice(["float32", "float16", "bfloat16"]), help="Cast floating-point weights.")
@click.option("--no-optimizer", is_flag=True, help="Keep only the weights, without the optimizers' state.")
@click.option("--part", metavar="NAME", multiple=True, help="Write only this part. Repeatable.")
@click.option("--include", metavar="GLOB", multiple=True, help="Write only the tensors that match. Repeatable.")
@click.option("--exclude", metavar="GLOB", multiple=True, help="Leave out the tensors that match. Repeatable.")
@click.option(
    "--rename-key",
    metavar="REGEX=REPLACEMENT",
    multiple=True,
    callback=_parse_renames,
    help="Rename the tensors' keys. Repeatable, and applied in order.",
)
@click.option(
    "--metadata",
    metavar="KEY=VALUE",
    multiple=True,
    callback=_parse_metadata,
    help="Set safetensors metadata. An empty value removes the key. Repeatable.",
)
@click.option("--drop-shared", is_flag=True, help="Store a tied tensor once, as safetensors' load_model expects.")
@click.option("--keep-previews", is_flag=True, help="Include the preview batch in a file. It holds training pictures.")
@click.option(
    "--max-shard-size",
    metavar="SIZE",
    callback=_parse_size,
    help="Write Hugging Face shards of at most this size, such as 5GB.",
)
@void_dtype_option
@force_option
@json_option
def command(src: Path, dst: str, no_optimizer: bool, as_json: bool, **choices: Any) -> None:
    """Convert a checkpoint to safetensors, to PyTorch or to DeepFaceLab's files.

    SRC is anything that `ckpt inspect` reads. The ending of DST sets the format: .safetensors; .pt, .pth or .bin for
    PyTorch; .npy for one weight file. Otherwise DST is a folder: DeepFaceLab's, or from a Hugging Face folder another
    one, with its config and tokenizer.

    \b
    Examples:
      ckpt convert model.pt model.safetensors
      ckpt convert last.ckpt ema.pt --part ema --rename-key "^module[.]="
      ckpt convert workspace/model model.safetensors
      ckpt convert model.safetensors restored
      ckpt convert model small.safetensors --dtype float16 --no-optimizer
      ckpt convert gpt2 half/ --dtype bfloat16
      ckpt convert model.ckpt-1000 out/model.safetensors --max-shard-size 5GB
    """
    with progress_bar("Converting") as on_progress:
        done = convert(src, dst, keep_optimizer=not no_optimizer, on_progress=on_progress, **choices)
    if as_json:
        print_json(_document(done))
    else:
        _print_result(done, was_cast=bool(choices["dtype"]))


def _print_result(done: Conversion, *, was_cast: bool) -> None:
    count = sum(path.match("*-of-*.safetensors") for path in done.files)
    shards = f" in {count:,} shards" if count > 1 else ""
    what = f"the folder {done.path}" if done.path.is_dir() else done.path
    size = f"{quantity(done.tensors, 'tensor')}, {decimal(done.nbytes)}"
    say(f"Wrote {what} ({format_title(done.format)}{shards}, {size}).")
    if done.path.is_dir() and done.format != "leras":
        beside = [
            path for path in done.files if MODEL_FILES.fullmatch(path.name) or not WEIGHT_FILES.fullmatch(path.name)
        ]
        others = [path.relative_to(done.path).as_posix() for path in beside]
        say(f"Beside the weights: {some_of(others, 5) or 'no other file'}.")
    if done.largest_error_in:
        say(f"The largest rounding error is {done.largest_error:.3g}, in {done.largest_error_in}.")
    elif was_cast:
        say("No value was rounded.")
    print_kept(done.kept)


def _document(done: Conversion) -> dict[str, Any]:
    return {
        "path": done.path,
        "format": done.format,
        "files": done.files,
        "tensors": done.tensors,
        "bytes": done.nbytes,
        "largest_error": done.largest_error,
        "largest_error_in": done.largest_error_in,
        "omitted": list(map(asdict, done.omitted)),
        "kept": done.kept,
    }
