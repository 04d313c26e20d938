"""The long listings of `ckpt inspect`: tensors and layers."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby

from rich.cells import cell_len
from rich.text import Text

from ckpttool.checkpoint import Checkpoint
from ckpttool.cli.terminal import out, text
from ckpttool.health.statistics import statistics_of
from ckpttool.jobs.graph import LayerSummary
from ckpttool.jobs.inspection import matching_tensors
from ckpttool.tensor import Shape, Tensor

_STATISTICS = ("min", "max", "mean", "std", "zeros", "non-finite")


def print_tensors(checkpoint: Checkpoint, pattern: str | None, with_statistics: bool) -> None:
    listed = {name: matching_tensors(part, pattern) for name, part in checkpoint.parts.items()}
    for name, tensors in listed.items():
        if tensors:
            rows = [
                [label, *(_describe(tensor, with_statistics) if tensor else ())] for label, tensor in _tree(tensors)
            ]
            _print_rows([name, "dtype", "shape", *(_STATISTICS if with_statistics else ())], rows)
    if pattern and not any(listed.values()):
        out.print("", text(f"No tensor matches {pattern}. Names look like encoder/down1/conv1/weight."), sep="\n")


def print_layers(layers: Sequence[LayerSummary]) -> None:
    for part, members in groupby(layers, lambda layer: layer.part):
        rows = [[f"  {each.name}", each.type, _shape(each.output_shape), f"{each.parameters:,}"] for each in members]
        _print_rows([part, "layer", "output", "parameters"], rows)


def _tree(tensors: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor | None]]:
    """Indented labels: each folder of a key once, and the tensors below it."""
    folder = ""
    for key, tensor in tensors.items():
        parent, _, leaf = key.rpartition("/")
        if parent and parent != folder:
            yield f"  {parent}/", None
        folder = parent
        yield f"{'    ' if parent else '  '}{leaf}", tensor


def _describe(tensor: Tensor, with_statistics: bool) -> list[str]:
    cells = [tensor.dtype.name, _shape(tensor.shape)]
    if with_statistics:
        found = statistics_of(tensor)
        cells += ["-" if value is None else f"{value:.3g}" for value in (found.min, found.max, found.mean, found.std)]
        cells += [f"{found.zeros:,}", f"{found.non_finite:,}"]
    return cells


def _shape(shape: Shape | None) -> str:
    return "unused" if shape is None else "x".join(map(str, shape)) or "scalar"


def _print_rows(heading: list[str], rows: list[list[str]]) -> None:
    """Aligned by hand: a rich table cuts or folds long names, and takes seconds for thousands of rows."""
    cells = [[text(cell).plain for cell in row] for row in (heading, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*(row for row in cells if len(row) > 1), strict=True)]
    lines = Text("\n")
    for number, row in enumerate(cells):
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=False)]
        line = "  ".join([row[0] + gaps[0], *(gap + cell for gap, cell in zip(gaps[1:], row[1:], strict=True))])
        lines.append(f"{line.rstrip()}\n", "bold" if number == 0 else "dim" if len(row) == 1 else "")
    out.print(lines, soft_wrap=True, end="")
