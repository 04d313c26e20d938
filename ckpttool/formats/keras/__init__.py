"""Keras's files, which ckpt only reads: `.keras`, `.weights.h5`, and the older `.h5`. Keras is not imported.

`hdf5.py` lists a file, with h5py in `hdf5_worker.py`. `layouts.py` names the variables, with the help of the model's
`config.py`.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ckpttool.checkpoint import Checkpoint, Omitted
from ckpttool.errors import DamageCode, DamageError
from ckpttool.formats.bounds import load_json, read_json, within_limits
from ckpttool.formats.format import Files, Format
from ckpttool.formats.keras.config import entry, layers_with_code
from ckpttool.formats.keras.hdf5 import read_hdf5
from ckpttool.formats.keras.layouts import has_layer_names, unique_keys, variables_by_name, variables_by_position
from ckpttool.formats.roles import by_role
from ckpttool.formats.signatures import is_hdf5, is_zip
from ckpttool.formats.source import Source
from ckpttool.formats.zips import open_archive
from ckpttool.tensor import Array, Tensor

# The files of a model, in a .keras zip or in a folder.
_WEIGHTS, _CONFIG, _METADATA = "model.weights.h5", "config.json", "metadata.json"


def _is_keras(source: Source) -> bool:
    return _WEIGHTS in open_archive(source).members if is_zip(source) else is_hdf5(source)


def _read(files: Files) -> Checkpoint:
    source = files.source()
    if is_zip(source):
        return _read_zip(source)
    is_unzipped = files.path.name == _WEIGHTS and _is_unzipped_model(files.path.parent)
    documents = {name: Source.at(files.path.with_name(name)) for name in (_CONFIG, _METADATA) if is_unzipped}
    return _read_model(source, documents, source)


def _is_unzipped_model(folder: Path) -> bool:
    return folder.is_dir() and all((folder / name).is_file() for name in (_WEIGHTS, _CONFIG, _METADATA))


def _read_zip(source: Source) -> Checkpoint:
    archive = open_archive(source)
    archive.refuse_zip_bomb()
    members = archive.members
    documents = {name: members[name].source(source.path) for name in (_CONFIG, _METADATA) if name in members}
    weights = members[_WEIGHTS]
    try:
        checkpoint = _read_model(weights.unchecked(), documents, source)
    except DamageError:
        weights.verify()  # if the zip is what is damaged, say that
        raise

    def checked(tensor: Tensor) -> Tensor:
        def chunks() -> Iterator[Array]:
            # One CRC covers all the tensors and the structure between them, so the first to be read checks it.
            weights.verify()
            yield from tensor.chunks()

        return replace(tensor, chunks=chunks)

    # Such as a vocabulary under assets/.
    others = (member for name, member in members.items() if name != _WEIGHTS and name not in documents)
    unused = tuple(member.source(source.path).tensor(0, np.dtype(np.uint8), (member.size,)) for member in others)
    return replace(checkpoint.map(lambda _part, _key, tensor: checked(tensor)), unused=unused)


def _read_model(weights: Source, documents: Mapping[str, Source], stored: Source) -> Checkpoint:
    """Read an HDF5 file, with the JSON files that belong to it. `stored` is the file on disk that holds it."""
    file = read_hdf5(weights, stored.size)
    about = {name: texts[0] for name, texts in file.groups[""].items() if texts}
    with within_limits(stored):
        config, metadata = (_parsed(name, documents.get(name)) for name in (_CONFIG, _METADATA))
        if has_layer_names(file):
            config, training = (_parsed(name, about.get(name)) for name in ("model_config", "training_config"))
            variables = list(variables_by_name(file, training))
        elif any(path.rpartition("/")[2] == "vars" for path in file.groups):
            variables = list(variables_by_position(file, config))
        else:
            cause = "this is an HDF5 file, but it holds no weights as Keras stores them"
            raise DamageError(stored.path, DamageCode.NOT_A_CHECKPOINT, cause, "Give a file that Keras has saved.")
    keys = unique_keys(variables)
    tensors = {keys[each.path]: each.values for each in variables if isinstance(each.values, Tensor)}
    roles = {keys[each.path]: replace(each.role, owner=keys.get(each.role.owner or "")) for each in variables}
    omitted = [replace(each.values, key=keys[each.path]) for each in variables if isinstance(each.values, Omitted)]
    facts = {name: entry(metadata, name) or about.get(name) for name in ("keras_version", "backend", "date_saved")}
    return replace(
        by_role(tensors, roles, omitted, stored.path),
        metadata={name: value for name, value in facts.items() if isinstance(value, str)},
        layers_with_code=layers_with_code(config),
    )


def _parsed(name: str, document: Source | str | None) -> Any:
    """Parse a JSON document, if there is one. An error names it, as the file holds several."""
    try:
        return read_json(document) if isinstance(document, Source) else load_json((document or "null").encode())
    except ValueError as error:
        raise ValueError(f"its {name} cannot be read ({error})") from error


KERAS = Format(
    "keras",
    description="a Keras file",
    endings=(".keras", ".h5", ".hdf5"),
    recognises=_is_keras,
    read=_read,
    locate=lambda path: [path / _WEIGHTS] if _is_unzipped_model(path) else [],
)
