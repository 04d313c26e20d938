"""The results of `ckpt edit`, `ckpt average` and `ckpt grow`, on the screen and as JSON."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from ckpttool.cli.terminal import say
from ckpttool.cli.views.difference import option_change, options_document
from ckpttool.cli.views.history import print_kept
from ckpttool.formats.registry import format_title
from ckpttool.jobs.average import Average
from ckpttool.jobs.edit import Edit
from ckpttool.jobs.grow import Growth
from ckpttool.jobs.saving import Saved


def print_edit(done: Edit) -> None:
    _print_saved(done.saved, list(_changes(done)))


def print_average(done: Average) -> None:
    lines = [
        f"{each.share:7.1%}  {each.path}" + ("" if each.iteration is None else f" (iteration {each.iteration:,})")
        for each in done.inputs
    ]
    say(f"Averaged {done.tensors:,} tensors. Everything else is from {done.base}.")
    _print_saved(done.saved, lines)


def print_growth(done: Growth) -> None:
    old, new = done.parameters
    lines = [f"{key}: {option_change(pair)}" for key, pair in done.options.items()]
    _print_saved(done.saved, [*lines, f"parameters: {old:,} -> {new:,}"])
    if done.exact:
        say("Its outputs are those of the source. Train it on, so that the new weights learn.")
    elif "resolution" in done.options:
        say("At the new resolution its outputs are not those of the source. Train it before you use it.")
    else:
        say(
            "Its outputs are those of the source at morph 0 and 1. In between, one channel of the code may come from "
            f"the other inter, because inter_dims is not a multiple of {done.options['inter_dims'].a}."
        )


def edit_document(done: Edit) -> dict[str, Any]:
    changes = {"options": options_document(done.options), "changes": list(_changes(done))}
    return asdict(done.saved) | changes


def average_document(done: Average) -> dict[str, Any]:
    inputs = list(map(asdict, done.inputs))
    return asdict(done.saved) | {"inputs": inputs, "base": done.base, "tensors": done.tensors}


def growth_document(done: Growth) -> dict[str, Any]:
    sizes = {"options": options_document(done.options), "parameters": done.parameters._asdict()}
    return asdict(done.saved) | sizes | {"exact": done.exact}


def _changes(done: Edit) -> Iterator[str]:
    """Yield a short description of each edit."""
    edits = done.edits
    if edits.use_ema:
        yield "the weights are now their moving averages"
    if edits.swap_decoders:
        yield "decoder_src and decoder_dst changed places"
    yield from (f"{key}: {option_change(pair)}" for key, pair in done.options.items())
    yield from (f"{part} starts afresh" for part in edits.reinit)
    if edits.seed is not None:
        yield f"the seed is {edits.seed}"
    yield from (f"{part} is taken from {path}" for part, path in edits.take.items())
    if edits.iteration:
        yield f"the iteration is {edits.iteration:,}"
    if edits.strip_previews:
        yield "the preview batch is gone"
    if edits.rename:
        yield f'the name is "{edits.rename}"'


def _print_saved(saved: Saved, lines: list[str]) -> None:
    for line in lines:
        say(f"  {line}")
    say(f"Wrote {saved.path} ({format_title(saved.format)}).")
    print_kept(saved.kept)
