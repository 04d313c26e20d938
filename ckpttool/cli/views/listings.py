"""The long listings of `ckpt inspect`: tensors for `--tensors`, `--stats` and `--values`, and layers for `--graph`."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import TypeAlias

from ckpttool import limits
from ckpttool.arithmetic.excerpt import excerpt_of
from ckpttool.arithmetic.pairing import full_key
from ckpttool.arithmetic.statistics import Statistics, statistics_of
from ckpttool.checkpoint import Checkpoint, TensorRole
from ckpttool.cli.terminal import format_shape, out, print_table, say, text
from ckpttool.jobs.selection import matching_tensors
from ckpttool.models.graph import LayerSummary
from ckpttool.tensor import Tensor

_STATISTICS = ("shape", "min", "max", "mean", "std", "zeros")
_VARIABLE_SUFFIX = "/.ATTRIBUTES/VARIABLE_VALUE"  # ends every key of an object-based TensorFlow checkpoint

Row: TypeAlias = tuple[str, tuple[str, ...]]
"""A name, and the cells that describe it."""

# One component of a key with its separator, such as "layers.", and one that ends in a number, such as "block3/".
_COMPONENT = re.compile(r"[^./]*[./]")
_NUMBERED = re.compile(r"(.*?)(0|[1-9][0-9]{0,8})([./])", re.DOTALL)


def print_tensors(checkpoint: Checkpoint, pattern: str | None, with_statistics: bool) -> None:
    """Print a table for each part, of all its tensors or of those that match `pattern`."""
    listed = {name: matching_tensors(part, pattern) for name, part in checkpoint.parts.items()}
    roles = {key: role for part in checkpoint.parts.values() for key, role in part.roles.items()}
    is_folded = False
    for name, tensors in listed.items():
        if tensors:
            own = checkpoint.parts[name].roles
            found = {key: statistics_of(tensor) for key, tensor in tensors.items() if with_statistics}
            rows = [
                (key.removesuffix(_VARIABLE_SUFFIX), (*_describe(tensor, found.get(key)), *_role(key, own, roles)))
                for key, tensor in tensors.items()
            ]
            non_finite = {key.removesuffix(_VARIABLE_SUFFIX): each.non_finite for key, each in found.items()}
            if not (pattern or with_statistics):
                rows = _fold_repeats(rows)
                is_folded |= len(rows) < len(tensors)
            heading = [name, *(_STATISTICS if with_statistics else ("dtype", "shape")), *(["role"] if own else ())]
            print_table(heading, list(_tree(rows, non_finite)), ends_in_text=bool(own))
    if is_folded:
        out.print(
            "", text('Numbers in {braces} stand for identical blocks. --match "*" lists each one.', "dim"), sep="\n"
        )
    if pattern and not any(listed.values()):
        example = next((key for part in checkpoint.parts.values() for key in part.tensors), "conv1/weight")
        out.print()
        say(f"No tensor matches {pattern}. Use * as a wildcard, or give a full name such as {example}.")


def print_values(checkpoint: Checkpoint, pattern: str | None) -> None:
    """Print the values of all tensors, or of those that match `pattern`, abridged as NumPy does."""
    for part in checkpoint.parts.values():
        for key, tensor in matching_tensors(part, pattern).items():
            excerpt = excerpt_of(tensor)
            out.print("", text(full_key(checkpoint, part, key), "bold"), sep="\n", soft_wrap=True)
            out.print(excerpt.text(out.width) if excerpt else "It has too many axes to print.", soft_wrap=True)


def print_layers(layers: Sequence[LayerSummary]) -> None:
    """Print a table for each network, with its layers' types, output shapes and sizes."""
    for part, members in groupby(layers, lambda layer: layer.part):
        rows = [
            [f"  {each.name}", each.type, format_shape(each.output_shape), f"{each.parameters:,}"] for each in members
        ]
        print_table([part, "layer", "output", "parameters"], rows)


def _tree(rows: Iterable[Row], non_finite: Mapping[str, int]) -> Iterator[list[str]]:
    """Yield the rows grouped under their common prefix, which ends at the last "/", or else at the last "."."""
    folder = ""
    for key, cells in rows:
        parent, separator, leaf = key.rpartition("/" if "/" in key else ".")
        if parent + separator not in ("", folder):
            yield [f"  {parent}{separator}"]
        folder = parent + separator
        yield [f"{'    ' if folder else '  '}{leaf}", *cells]
        if count := non_finite.get(key):
            yield [f"      and NaN or infinity in {count:,} of its values, left out of these figures"]


def _describe(tensor: Tensor, found: Statistics | None) -> list[str]:
    """Return a tensor's cells. Statistics replace the dtype, so that the row fits 80 columns."""
    if found is None:
        return [tensor.dtype.name, format_shape(tensor.shape)]
    figures = ["-" if value is None else f"{value:.3g}" for value in (found.min, found.max, found.mean, found.std)]
    return [format_shape(tensor.shape), *figures, f"{found.zeros:,}"]


def _role(key: str, own: Mapping[str, TensorRole], roles: Mapping[str, TensorRole]) -> list[str]:
    """Return the cell that gives a tensor's role, such as "slot of conv1/kernel", or no cell if it has none."""
    if (role := own.get(key)) is None:
        return []
    if role.owner is None:
        return [f"{role.kind} {role.label or ''}"]
    owner = roles.get(role.owner)
    return [f"{role.kind} of {(owner and owner.label) or role.owner.removesuffix(_VARIABLE_SUFFIX)}"]


def _fold_repeats(rows: Iterable[Row], depth: int = 0) -> list[Row]:
    """Merge numbered blocks with identical contents, so that "layers.0." to "layers.11." become "layers.{0-11}."."""
    inside: defaultdict[str, list[Row]] = defaultdict(list)
    for name, cells in rows:
        component = match[0] if depth < limits.NESTING and (match := _COMPONENT.match(name)) else ""
        inside[component].append((name.removeprefix(component), cells))
    alike: defaultdict[object, list[str]] = defaultdict(list)
    for component, members in inside.items():
        match = _NUMBERED.fullmatch(component)
        alike[(match[1], match[3], frozenset(members)) if match else component].append(component)
    return [
        (label + rest, cells)
        for components in alike.values()
        for label in _labels(components)
        for rest, cells in (_fold_repeats(inside[components[0]], depth + 1) if label else inside[""])
    ]


def _labels(components: list[str]) -> list[str]:
    """Return one label that stands for all these numbered components, or else the components themselves."""
    matches = [match for match in map(_NUMBERED.fullmatch, components) if match]
    # A pair such as conv1 and conv2 is two layers, not a repeated block.
    if len(matches) < 2 or (len(matches) == 2 and matches[0][1]):
        return components
    return [f"{matches[0][1]}{{{_ranges(sorted(int(match[2]) for match in matches))}}}{matches[0][3]}"]


def _ranges(numbers: Sequence[int]) -> str:
    """Return sorted numbers as in "0-3,5"."""
    runs = ([number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]))
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
