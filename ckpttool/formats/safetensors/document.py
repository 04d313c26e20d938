"""ckpt's document: the JSON that describes everything in a checkpoint but its tensors. docs/formats.md lists its keys.

Safetensors files hold it in their metadata, and a model that is written for PyTorch holds it beside its parts.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, get_args

import numpy as np

from ckpttool.checkpoint import Checkpoint, Part, Role, Table, TensorRole
from ckpttool.errors import InputError
from ckpttool.formats.bounds import require_name, require_table
from ckpttool.formats.safetensors import values
from ckpttool.formats.safetensors.header import LOSS_HISTORY, LOSS_WIDTHS, OWN
from ckpttool.nesting import ABSENT, Reference, bare, substitute
from ckpttool.tensor import Tensor

FIRST_VERSION, VERSION = 1, 2
"""A document has the first version unless a reader of that version would miss something that matters."""


def describe(checkpoint: Checkpoint) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return a checkpoint's document, and the arrays that it refers to by name, such as the loss history."""
    arrays, history = {}, checkpoint.loss_history
    if len(history):
        arrays[LOSS_HISTORY] = Tensor.of(history.values)
    if history.widths is not None:
        arrays[LOSS_WIDTHS] = Tensor.of(history.widths)

    def encoded(fields: dict[str, Any], prefix: str) -> dict[str, Any]:
        pairs = {field: values.encode(value, prefix + field, arrays) for field, value in fields.items()}
        hints = {field: hint for field, (_, hint) in pairs.items() if hint}
        return {field: plain for field, (plain, _) in pairs.items()} | {"types": hints}

    def part_entry(number: int, part: Part) -> dict[str, Any]:
        entry: dict[str, Any] = {"name": part.name, "role": part.role, "keys": list(part.tensors)}
        if part.roles:
            entry["roles"] = {key: _known_fields(role) for key, role in part.roles.items()}
        nesting = _nesting_field(part.nesting, checkpoint, part)
        return entry | (encoded(nesting, f"{OWN}parts/{number}/") if nesting else {})

    free_form = {field: getattr(checkpoint, field) for field in ("options", "previews", "extras")}
    is_simple = checkpoint.nesting is None and all(map(is_only_tensors, checkpoint.parts.values()))
    document = {
        "version": FIRST_VERSION if is_simple else VERSION,
        "name": checkpoint.name,
        "family": checkpoint.family,
        "iteration": checkpoint.iteration,
        "seed": checkpoint.seed,
        **encoded(free_form | _nesting_field(checkpoint.nesting, checkpoint), OWN),
        "parts": [part_entry(number, part) for number, part in enumerate(checkpoint.parts.values())],
    }
    return document, arrays


def _known_fields(role: TensorRole) -> dict[str, str]:
    return {field: value for field, value in vars(role).items() if value is not None}


def is_only_tensors(part: Part) -> bool:
    """Return whether a part is a network or an optimizer that consists of its named tensors, as a `state_dict` does."""
    entries = {} if part.nesting is None else bare(part.nesting)
    is_flat = isinstance(entries, dict) and all(bare(item) == Reference(key=key) for key, item in entries.items())
    return is_flat and part.role != "other"


def _nesting_field(nesting: Any, checkpoint: Checkpoint, owner: Part | None = None) -> dict[str, Any]:
    """Return the field for a nesting, if there is one, without its references to what has been removed."""
    present = substitute(nesting, lambda reference: reference if _exists(reference, checkpoint, owner) else ABSENT)
    return {} if present is None or present is ABSENT else {"nesting": present}


def _exists(reference: Reference, checkpoint: Checkpoint, owner: Part | None) -> bool:
    """Return whether a reference in the nesting of `owner`, or else of the checkpoint, leads to anything."""
    if owner:
        return reference.part is None and reference.key in owner.tensors
    part = None if reference.part is None else checkpoint.parts.get(reference.part)
    return part is not None and (reference.key is None or reference.key in part.tensors)


def require_version(path: Path, document: Any) -> None:
    if document["version"] > VERSION:
        raise InputError(f"{path}: it has format version {document['version']}, from a later ckpt. Upgrade ckpt.")


def described(
    path: Path, document: Any, arrays: Mapping[str, Tensor], tensor_at: Callable[[str, str], Tensor]
) -> Checkpoint:
    """Return the checkpoint that a document describes, or raise one of `bounds.MALFORMED`.

    Args:
        path: The file that holds the document.
        document: The parsed JSON, which is not trusted.
        arrays: The arrays that it refers to.
        tensor_at: Returns a tensor, given its part's name and its key.
    """
    decoder = values.Decoder(dict(arrays))

    def decoded(field: str) -> Any:
        return decoder.decode(document[field], document["types"].get(field))

    def nesting_in(entry: Any) -> Any:
        return decoder.decode_nesting(entry["nesting"], entry["types"].get("nesting")) if "nesting" in entry else None

    def typed(field: str, kind: type) -> Any:
        value = document[field]
        if value is not None and (type(value) is not kind or (isinstance(value, int) and not 0 <= value < 2**63)):
            raise ValueError(f"{field} is {value!r}")
        return value

    parts: dict[str, Part] = {}
    for entry in document["parts"]:
        name, role = entry["name"], entry["role"]
        if not isinstance(name, str) or name in parts or role not in get_args(Role):
            raise ValueError(f"part {name!r} appears twice, or has the role {role!r}")
        require_name(name)
        tensors = {key: tensor_at(name, key) for key in entry["keys"]}
        roles = {key: _role(each) for key, each in entry.get("roles", {}).items()}
        parts[name] = Part(name, tensors, role, path=path, roles=roles, nesting=nesting_in(entry))
    checkpoint = Checkpoint(
        parts,
        name=typed("name", str),
        family=typed("family", str),
        iteration=typed("iteration", int),
        seed=typed("seed", int),
        options=dict(**decoded("options")),
        loss_history=_loss_history(arrays),
        previews=decoded("previews"),
        extras={**decoded("extras")},
        nesting=nesting_in(document),
    )
    _require_references(checkpoint, None)
    for part in parts.values():
        _require_references(checkpoint, part)
    return checkpoint


def _require_references(checkpoint: Checkpoint, owner: Part | None) -> None:
    """Check the references in the nesting of `owner`, or else of the checkpoint.

    A part may have only one place. Otherwise a short document could multiply that part's own nesting.
    """
    placed: set[str | None] = set()

    def check(reference: Reference) -> None:
        if not _exists(reference, checkpoint, owner):
            raise ValueError(f"its nesting refers to {reference.key or reference.part!r:.80}, which the file lacks")
        if reference.key is None:
            if reference.part in placed:
                raise ValueError(f"its nesting has the part {reference.part!r} twice")
            placed.add(reference.part)

    substitute((owner or checkpoint).nesting, check)


def _role(fields: dict[str, Any]) -> TensorRole:
    return TensorRole(**{field: str(value) for field, value in fields.items()})  # type: ignore[arg-type]


def _loss_history(arrays: Mapping[str, Tensor]) -> Table:
    if LOSS_HISTORY not in arrays:
        return Table()
    history = arrays[LOSS_HISTORY]
    rows, columns = history.shape
    require_table(rows, columns)
    widths = arrays.get(LOSS_WIDTHS)
    if widths and (widths.dtype, widths.shape) != (np.dtype(np.uint8), (rows,)):
        raise ValueError("the lengths of the loss history's rows do not fit it")
    if not history.is_float and history.dtype.kind not in "iu":
        raise ValueError(f"the loss history is {history.dtype}")
    return Table(history.astype(np.dtype(np.float64)).read(), widths.read() if widths and rows else None)
