"""The result of `ckpt diff`, on the screen and as JSON."""

import math
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

from ckpttool.arithmetic.difference import Difference, Pair, TensorDifference, total_distance
from ckpttool.arithmetic.statistics import Distance
from ckpttool.cli.terminal import format_shape, out, print_table, say, text, to_json_types
from ckpttool.tensor import Tensor
from ckpttool.text import shortened

_SHOWN_TENSORS = 8
_SHOWN_VALUES, _VALUE_WIDTH = 12, 40
_MAX_BLOCKS = 40
_MEASURES = ("moved", "largest", "cosine")


def print_difference(found: Difference, *, with_all_tensors: bool) -> None:
    """Print the changed settings, how far each part moved, and the most notable tensors or all that differ."""
    differing = found.differing
    count = f"{len(differing):,} of {len(found.tensors):,} tensors differ" if differing else "Every tensor is the same"
    out.print(text(f"Identical ({len(found.tensors):,} tensors)." if found.identical else f"{count}.", "bold"))
    for line in _changed_settings(found):
        say(f"  {line}")
    if not differing:
        return
    rows = [_part_row(name, tensors) for name, tensors in _blocks(found.tensors).items()]
    print_table(["Part", "differ", *_MEASURES, ""], rows, ends_in_text=True)
    listed = differing if with_all_tensors else sorted(differing, key=_notability)[:_SHOWN_TENSORS]
    is_measured = any(tensor.distance for tensor in listed)
    print_table(["Tensor", *_MEASURES * is_measured], [row for tensor in listed for row in _tensor_rows(tensor)])
    notes = ['"moved" is the relative L2 distance, |B - A| / |A|.'] * is_measured
    notes += [f"--tensors lists all {len(differing):,}."] * (len(listed) < len(differing))
    if notes:
        out.print("", text(" ".join(notes), "dim"), sep="\n")


def difference_document(found: Difference) -> dict[str, Any]:
    parts = [
        {"name": name, "role": tensors[0].role, "tensors": len(tensors), "differing": _count_differing(tensors)}
        | _measures_document(total_distance(tensors) if any(each.distance for each in tensors) else None)
        for name, tensors in _by_part(found.tensors).items()
    ]
    tensors = [
        {"name": each.name, "part": each.part, "key": each.key, "status": each.status}
        | {"a": _tensor_document(each.a), "b": _tensor_document(each.b)}
        | _measures_document(each.distance)
        for each in found.differing
    ]
    head = {"identical": found.identical, "family": found.family._asdict(), "iteration": found.iteration._asdict()}
    settings = {"options": options_document(found.options), "values": options_document(found.values)}
    return head | settings | {"parts": parts, "tensors": tensors}


def options_document(options: Mapping[str, Pair]) -> dict[str, Any]:
    return {key: pair._asdict() for key, pair in options.items()}


def option_change(pair: Pair) -> str:
    """Return "old -> new"."""
    return " -> ".join(map(_option_text, pair))


def _option_text(value: Any) -> str:
    return "(none)" if value is None else str(to_json_types(value))


def _changed_settings(found: Difference) -> Iterator[str]:
    if found.family.a != found.family.b:
        yield f"family: {option_change(found.family)}"
    if found.iteration.a != found.iteration.b:
        yield "iteration: " + " -> ".join("(none)" if count is None else f"{count:,}" for count in found.iteration)
    if None not in found.family:  # a file of bare tensors has no options, so all of them would differ
        yield from (f"{key}: {option_change(pair)}" for key, pair in found.options.items())
    for key, pair in islice(found.values.items(), _SHOWN_VALUES):
        yield f"{key}: {' -> '.join(shortened(_option_text(value), _VALUE_WIDTH) for value in pair)}"
    if len(found.values) > _SHOWN_VALUES:
        yield f"and {len(found.values) - _SHOWN_VALUES:,} more values, which --json lists"
    casts = Counter(f"{t.a.dtype} -> {t.b.dtype}" for t in found.tensors if t.a and t.b and t.a.dtype != t.b.dtype)
    yield from (f"dtype: {cast} in {count:,} of the tensors" for cast, count in casts.items())


def _by_part(tensors: Sequence[TensorDifference]) -> dict[str, list[TensorDifference]]:
    parts = defaultdict(list)
    for tensor in tensors:
        parts[tensor.part].append(tensor)
    return parts


def _blocks(tensors: Sequence[TensorDifference]) -> dict[str, list[TensorDifference]]:
    """Group the tensors by part. If there is only one part, group them by the first component that differs."""
    parts, blocks = _by_part(tensors), defaultdict(list)
    shared = len(os.path.commonprefix([tensor.name for tensor in tensors]))  # noqa: RUF071 - these are not paths
    for tensor in tensors:
        blocks[tensor.name[:shared] + tensor.name[shared:].partition(".")[0].partition("/")[0]].append(tensor)
    return blocks if len(parts) == 1 and len(blocks) <= min(_MAX_BLOCKS, len(tensors) - 1) else parts


def _part_row(name: str, tensors: Sequence[TensorDifference]) -> list[str]:
    statuses = Counter(tensor.status for tensor in tensors)
    notes = [f"{count:,} {status}" for status, count in statuses.items() if status not in ("same", "changed")]
    found = total_distance(tensors)
    notes += [f"{found.non_finite:,} not finite"] if found.non_finite else []
    measures = _measures(found) if found.differs else [""] * len(_MEASURES)
    return [name, f"{len(tensors) - statuses['same']:,}/{len(tensors):,}", *measures, ", ".join(notes)]


def _tensor_rows(tensor: TensorDifference) -> Iterator[list[str]]:
    """Yield a tensor's rows. Notes are rows of one cell, so that they do not widen the table."""
    if tensor.distance is None:
        shapes = " -> ".join(format_shape(side.shape) for side in (tensor.a, tensor.b) if side)
        yield [f"{tensor.name}  {tensor.status}, {shapes}"]
        return
    yield [tensor.name, *_measures(tensor.distance)]
    if tensor.distance.non_finite:
        yield [f"  and NaN or infinity in {tensor.distance.non_finite:,} of its values, left out of these figures"]


def _notability(tensor: TensorDifference) -> tuple[bool, bool, bool, float]:
    """Return a sort key: tensors with NaN first, then weights before slots, each by how far they moved."""
    found = tensor.distance or Distance()
    moved = found.relative_l2 if math.isfinite(found.relative_l2) else 0  # infinite if it started at zero
    return not found.non_finite, tensor.role != "weights", tensor.distance is None, -moved


def _measures(found: Distance) -> list[str]:
    moved = 100 * found.relative_l2
    return [
        "from 0" if not found.a_squared and moved else f"{moved:,.0f}%" if 100 <= moved < 1e7 else f"{moved:.3g}%",
        f"{found.largest_difference:.3g}",
        "-" if math.isnan(found.cosine) else f"{found.cosine:.6f}",
    ]


def _measures_document(found: Distance | None) -> dict[str, Any]:
    values = (found.largest_difference, found.relative_l2, found.cosine, found.non_finite) if found else (None,) * 4
    return dict(zip(("largest_difference", "relative_l2", "cosine", "non_finite"), values, strict=True))


def _tensor_document(tensor: Tensor | None) -> dict[str, Any] | None:
    return {"dtype": tensor.dtype.name, "shape": tensor.shape} if tensor else None


def _count_differing(tensors: Sequence[TensorDifference]) -> int:
    return sum(tensor.status != "same" for tensor in tensors)
