"""The result of `ckpt inspect`: the overview on the screen, with its loss curves, and the JSON."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from itertools import islice
from typing import Any

import numpy as np
from rich.columns import Columns
from rich.console import Group, RenderableType
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from ckpttool.arithmetic.excerpt import excerpt_of
from ckpttool.arithmetic.pairing import full_key
from ckpttool.arithmetic.statistics import statistics_of
from ckpttool.checkpoint import Checkpoint, Part, Signature, TensorRole, distinct_bytes
from ckpttool.cli.terminal import text
from ckpttool.cli.views.curve import CURVE_STYLES, Curve
from ckpttool.cli.views.findings import finding_document
from ckpttool.cli.views.history import recent_entries
from ckpttool.families.dfl.inference import Inference
from ckpttool.families.registry import loss_names
from ckpttool.formats.registry import format_title
from ckpttool.jobs.inspect import Inspection, ListedModel, inferred_options, optimizer_summary
from ckpttool.jobs.selection import matching_tensors
from ckpttool.models.graph import LayerSummary
from ckpttool.tensor import Tensor
from ckpttool.text import quantity, shortened, some_of

_VALUE_WIDTH = 24
_SHOWN_VALUES, _SHOWN_NAMES = 30, 12


def overview(inspection: Inspection) -> Group:
    """Return the summary of a checkpoint: its parts, loss curves, options and recent history."""
    checkpoint = inspection.checkpoint
    sections = [_heading(inspection)]
    if checkpoint.parts:
        sections.append(_parts(checkpoint))
    if checkpoint.signature:
        sections.append(_signature(checkpoint.signature))
    if notes := [Text.assemble((f"{title}  ", "bold"), text(note)) for title, note in _notes(checkpoint)]:
        sections.append(Group(*notes))
    if checkpoint.loss_history.values.size:
        sections.append(_losses(checkpoint))
    sections += [
        _settings(title, values)
        for title, values in (("Options", checkpoint.options), ("Metadata", checkpoint.metadata))
        if values
    ]
    sections += _pytorch_settings(checkpoint)
    if inference := inferred_options(checkpoint):
        sections.append(_inferred(inference))
    if checkpoint.family or inspection.history:
        sections.append(recent_entries(inspection.history))
    return Group(*_spaced(sections))


def model_list(models: Sequence[ListedModel]) -> Group:
    """Return the table shown for a folder that holds several models."""
    table = _table("Name", "Family", ">Iteration")
    for model in models:
        table.add_row(text(_shown_name(model.name), "bold"), text(model.family or ""), _count(model.iteration))
    return Group(*_spaced([table, Text(f"{len(models)} models. Pick one with --model NAME.", "dim")]))


def inspection_document(
    inspection: Inspection,
    pattern: str | None,
    with_statistics: bool,
    with_values: bool,
    layers: list[LayerSummary] | None,
) -> dict[str, Any]:
    checkpoint = inspection.checkpoint
    history = checkpoint.loss_history
    document = {
        "format": inspection.format,
        "name": checkpoint.name,
        "family": checkpoint.family,
        "iteration": checkpoint.iteration,
        "seed": checkpoint.seed,
        "options": checkpoint.options if checkpoint.family and checkpoint.iteration is not None else None,
        "inferred": asdict(inference) if (inference := inferred_options(checkpoint)) else None,
        "parameters": checkpoint.parameters,
        "loss_history": {"rows": len(history), "last": history.values[-1].tolist() if len(history) else None},
        "metadata": checkpoint.metadata,
        "epoch": _epoch(checkpoint),
        "values": checkpoint.values,
        "ties": [[{"part": part, "key": key} for part, key in places] for places in checkpoint.ties],
        "globals": checkpoint.globals,
        "backups": [entry.path for entry in inspection.history],
        "findings": list(map(finding_document, inspection.findings)),
        "parts": [
            _part_document(checkpoint, part, pattern, with_statistics, with_values)
            for part in checkpoint.parts.values()
        ],
        "omitted": list(map(asdict, checkpoint.omitted)),
    }
    if checkpoint.signature:
        document |= asdict(checkpoint.signature)
    return document if layers is None else document | {"layers": list(map(asdict, layers))}


def _part_document(
    checkpoint: Checkpoint, part: Part, pattern: str | None, with_statistics: bool, with_values: bool
) -> dict[str, Any]:
    optimizer: dict[str, Any] = {}
    if part.role == "optimizer":
        summary = optimizer_summary(checkpoint, part)
        optimizer = {"optimizer": summary.rule, "step": summary.step, "averages": summary.has_averages}
        optimizer |= {"settings": summary.settings}
    tensors = [
        {"key": key, "dtype": tensor.dtype.name, "shape": tensor.shape}
        | _role_document(part.roles.get(key))
        | ({"stats": asdict(statistics_of(tensor))} if with_statistics else {})
        | ({"values": (excerpt := excerpt_of(tensor)) and excerpt.lists()} if with_values else {})
        for key, tensor in matching_tensors(part, pattern).items()
    ]
    return {"name": part.name, "role": part.role, **optimizer, "bytes": part.nbytes, "tensors": tensors}


def _role_document(role: TensorRole | None) -> dict[str, Any]:
    return {"role": role.kind, "of": role.owner, "slot": role.slot, "variable": role.label} if role else {}


def _heading(inspection: Inspection) -> RenderableType:
    checkpoint, options = inspection.checkpoint, inspection.checkpoint.options
    path = inspection.path.absolute()
    file_name = f"{path.parent.name}/{path.name}" if path.name.startswith(".") else inspection.path.name
    name = _shown_name(checkpoint.name) if checkpoint.family else file_name
    kind = [checkpoint.family, options.get("archi"), f"{options['resolution']} px" if "resolution" in options else None]
    if signature := checkpoint.signature:
        side = signature.resolution
        kind = [signature.kind, signature.kind and checkpoint.metadata.get("architecture"), side and f"{side} px"]
    title = [
        text(name, "bold cyan"),
        text(" ".join(str(word) for word in kind if word), "bold"),
        text(format_title(inspection.format), "dim"),
    ]
    facts = [f"{checkpoint.parameters:,} parameters", decimal(distinct_bytes(checkpoint.parts.values()))]
    if (epoch := _epoch(checkpoint)) is not None:
        facts.insert(0, f"epoch {epoch:,}")
    if checkpoint.family or checkpoint.iteration is not None:
        facts.insert(0, f"iteration {_count(checkpoint.iteration)}")
    if checkpoint.seed is not None:
        facts.append(f"seed {checkpoint.seed}")
    return Group(Text("  ").join(filter(None, title)), Text(", ".join(facts)))


def _epoch(checkpoint: Checkpoint) -> float | None:
    epoch = checkpoint.values.get("epoch")
    number = epoch.item() if isinstance(epoch, np.generic) else epoch
    return number if type(number) in (int, float) else None


def _notes(checkpoint: Checkpoint) -> Iterator[tuple[str, str]]:
    """Yield the lines under the table of parts, each with its title."""
    parts = checkpoint.parts.values()
    total, kept = distinct_bytes(parts), distinct_bytes(part for part in parts if part.role == "weights")
    if checkpoint.family is None and 0 < kept < total and any(part.role == "optimizer" for part in parts):
        share = f"{decimal(total - kept)}, or {(total - kept) / total:.0%}"
        yield "Could be stripped", f"{share}, with `ckpt convert --no-optimizer`"
    if ties := checkpoint.ties:
        names = ([full_key(checkpoint, checkpoint.parts[part], key) for part, key in places] for places in ties)
        yield "Tied", some_of([" = ".join(each[:3]) + " = ..." * (len(each) > 3) for each in names])
    if checkpoint.omitted:
        yield "Not convertible", some_of(list(map(str, checkpoint.omitted)))
    if checkpoint.globals:
        yield "Would import", some_of(checkpoint.globals, _SHOWN_NAMES)


def _pytorch_settings(checkpoint: Checkpoint) -> Iterator[RenderableType]:
    """Yield the settings of each optimizer, and the other plain values. Further groups show only what differs."""
    for part in checkpoint.parts.values():
        if groups := optimizer_summary(checkpoint, part).settings if part.role == "optimizer" else ():
            first = groups[0]
            changes = {
                f"group {number}: {key}": value
                for number, group in enumerate(groups[1:], 1)
                for key, value in group.items()
                if value != first.get(key)
            }
            yield _first_settings(
                f"Settings of {part.name}", {key: v for key, v in first.items() if v is not None} | changes
            )
    if values := checkpoint.values:
        yield _first_settings("Values", dict(sorted(values.items(), key=lambda entry: entry[0].count("."))))


def _first_settings(title: str, values: dict[Any, Any]) -> Group:
    shown = {shortened(str(key), 2 * _VALUE_WIDTH): value for key, value in islice(values.items(), _SHOWN_VALUES)}
    rest = len(values) - _SHOWN_VALUES
    return Group(_settings(title, shown), *[Text(f"and {rest:,} more, which --json lists", "dim")] * (rest > 0))


def _parts(checkpoint: Checkpoint) -> Table:
    table = _table("Part", ">Tensors", ">Parameters", ">Size", "Holds")
    for part in checkpoint.parts.values():
        parameters = f"{part.size:,}" if part.role == "weights" else ""
        content = _optimizer(checkpoint, part) if part.role == "optimizer" else _dtypes(part)
        table.add_row(text(part.name), f"{len(part.tensors):,}", parameters, decimal(distinct_bytes([part])), content)
    return table


def _signature(signature: Signature) -> Group:
    table = _table("Graph", "Name", "Type", "Shape")
    for direction, values in (("input", signature.inputs), ("output", signature.outputs)):
        for value in values:
            shape = "unknown" if value.shape is None else f"[{', '.join(map(_axis, value.shape))}]"
            table.add_row(direction, text(value.name), text(value.dtype or "", "dim"), text(shape))
    facts = [signature.opset and f"opset {signature.opset}", signature.producer and f"written by {signature.producer}"]
    return Group(table, text(", ".join(str(fact) for fact in facts if fact), "dim"))


def _axis(axis: int | str | None) -> str:
    """Return an axis's length or name. The names that tf2onnx makes up for free axes, such as unk__217, say nothing."""
    return "?" if axis is None or str(axis).startswith("unk__") else str(axis)


def _optimizer(checkpoint: Checkpoint, part: Part) -> Text:
    summary = optimizer_summary(checkpoint, part)
    facts = ["/".join(summary.rules) or "optimizer", f"step {_count(summary.step)}"]
    if summary.has_averages:
        facts.append("averaged weights")
    kinds = Counter(role.kind for role in part.roles.values())
    counts = ", ".join(quantity(count, kind) for kind, count in kinds.most_common())
    return Text("\n").join(filter(None, [text(", ".join(facts), "green"), text(counts, "dim")]))


def _dtypes(part: Part) -> Text:
    return Text(", ".join(sorted({tensor.dtype.name for tensor in part.tensors.values()})), "dim")


def _losses(checkpoint: Checkpoint) -> Group:
    names, columns = loss_names(checkpoint), checkpoint.loss_history.values.T[: len(CURVE_STYLES)]
    table = Table(box=None, expand=True, pad_edge=False)
    for name, values, style in zip(names, columns, CURVE_STYLES, strict=False):
        title = text("Loss" if name == "loss" else f"Loss {name}")
        table.add_column(Text.assemble(title, "  ", (f"{values[-1]:.4f}", style)), ratio=1)
    table.add_row(*map(Curve, columns, CURVE_STYLES))
    return Group(table, Text(f"{'':8}over {len(checkpoint.loss_history):,} iterations", "dim"))


def _settings(title: str, values: dict[str, Any]) -> Group:
    def entry(key: str, value: Any) -> Text:
        whole = f"{value.dtype.name}{list(value.shape)}" if isinstance(value, Tensor) else str(value)
        shown = shortened(whole, _VALUE_WIDTH)
        is_off = shown in ("False", "0", "0.0", "n", "none", "None")
        return Text.assemble(text(key), " ", text(shown, "" if is_off else "bold"), style="dim" if is_off else "")

    entries = [entry(key, value) for key, value in values.items()]
    return Group(text(title, "bold"), Columns(entries, padding=(0, 3), column_first=True))


def _inferred(inference: Inference) -> Group:
    unknown = ("the u and c of archi" if key == "archi" else key for key in inference.unknown)
    return Group(
        _settings("Options, inferred from the shapes", inference.options),
        Text(f"The shapes do not reveal {', '.join(unknown)} or any training option.", "dim"),
    )


def _table(*headings: str) -> Table:
    """Return an empty table. A heading that starts with `>` marks a column that is aligned right."""
    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(heading.lstrip(">"), justify="right" if heading[0] == ">" else "left", overflow="fold")
    return table


def _shown_name(name: str | None) -> str:
    """Put a name in quotes if it is empty, or starts or ends with a space."""
    return f'"{name}"' if name is not None and name != (name.strip() or None) else name or ""


def _count(number: int | None) -> str:
    return "unknown" if number is None else f"{number:,}"


def _spaced(sections: Sequence[RenderableType]) -> Iterator[RenderableType]:
    """Yield the sections with a blank line between them."""
    for number, section in enumerate(sections):
        yield from ("", section) if number else (section,)
