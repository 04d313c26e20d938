"""A whole model in a PyTorch file: a dict of its parts, with ckpt's document beside them for all the rest.

    {"encoder": {...}, "opt": {...}, "ckpt": {"iteration": 20, "options": {...}, ..., "arrays": {...}}}

So a model from another framework keeps its options, losses and roles, and ckpt reads the file back as that model.
"""

import logging
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ckpttool.checkpoint import Checkpoint
from ckpttool.errors import InputError
from ckpttool.formats.bounds import MALFORMED, require_state
from ckpttool.formats.safetensors.document import describe, described, require_version
from ckpttool.formats.safetensors.header import FORMAT
from ckpttool.nesting import bare, plain
from ckpttool.tensor import Tensor

log = logging.getLogger(__name__)

_ENTRY = "ckpt"


def object_to_store(checkpoint: Checkpoint) -> Any:
    """Return the object that stands for a checkpoint in a PyTorch file, and log a notice of anything that it lacks."""
    if checkpoint.family or (checkpoint.has_one_namespace and len(checkpoint.parts) > 1):
        if _ENTRY in checkpoint.parts:
            raise InputError(f"In a model for PyTorch, the name {_ENTRY} is reserved. Write this part as safetensors.")
        document, arrays = describe(checkpoint)
        parts = {name: part.tensors for name, part in checkpoint.parts.items()}
        return parts | {_ENTRY: document | {"metadata": checkpoint.metadata, "arrays": arrays}}
    # What PyTorch wrote gets no further entry, because `load_state_dict` would refuse it.
    state = {
        "iteration": checkpoint.iteration and checkpoint.nesting is None and not checkpoint.is_lone_part,
        "options": checkpoint.options or checkpoint.extras,
        "losses": len(checkpoint.loss_history),
        "metadata": checkpoint.metadata.keys() - {FORMAT},
    }
    if lost := [name for name, is_there in state.items() if is_there]:
        log.warning("This PyTorch file has no place for the source's %s.", " or ".join(lost), extra={"once": True})
    return checkpoint.nested()


def with_model_state(stored: Checkpoint, path: Path) -> Checkpoint:
    """Undo `object_to_store`, given what was read from a PyTorch file.

    If a program has changed the file so that the document no longer fits it, it is just another PyTorch file.
    """
    if not (isinstance(top := bare(stored.nesting), dict) and _ENTRY in top):
        return stored
    with suppress(*MALFORMED):
        parts = plain(stored.nested())
        document = parts.pop(_ENTRY)
        arrays, metadata = {**document["arrays"]}, {**document["metadata"]}
        require_version(path, document)
        model = described(path, document, arrays, lambda part, key: parts[part].pop(key))
        tensors = [*arrays.values(), *(tensor for part in model.parts.values() for tensor in part.tensors.values())]
        texts = [*metadata, *metadata.values(), *(key for part in model.parts.values() for key in part.tensors)]
        is_whole = parts == {name: {} for name in model.parts}
        if is_whole and all(isinstance(each, Tensor) for each in tensors) and all(type(each) is str for each in texts):
            require_state(model := replace(model, metadata=metadata))
            return model
    return stored
