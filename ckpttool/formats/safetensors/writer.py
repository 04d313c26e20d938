"""Writing safetensors as a stream. The library's own writer needs every tensor in memory at once."""

import json
from typing import Any

import xxhash

from ckpttool import limits
from ckpttool.checkpoint import Checkpoint
from ckpttool.errors import InputError
from ckpttool.formats.safetensors import layout, values
from ckpttool.formats.sink import Sink
from ckpttool.tensor import Tensor, raw_bytes

_PLACEHOLDER_DIGEST = xxhash.xxh3_64_hexdigest(b"")


def write_safetensors(checkpoint: Checkpoint, sink: Sink) -> None:
    tensors = _named_tensors(checkpoint)
    document = _document(checkpoint, tensors)
    # Widest first keeps every tensor aligned, for readers that map the file.
    tensors = dict(sorted(tensors.items(), key=lambda entry: -entry[1].dtype.itemsize))
    entries = _entries(tensors)

    def header(digests: dict[str, str]) -> bytes:
        metadata = dict(sorted(checkpoint.metadata.items())) | {layout.DOCUMENT: _json(document | {"digests": digests})}
        text = _json({layout.METADATA: metadata} | entries).encode()
        text += b" " * (-len(text) % 8)
        if len(text) > limits.HEADER_BYTES:
            raise _unfit(f"its header would pass the format's limit of {limits.HEADER_BYTES:,} bytes")
        return len(text).to_bytes(8, "little") + text

    # Digests have one length, so the header's size is known before the data has been read.
    sink.reserve_head(len(header(dict.fromkeys(tensors, _PLACEHOLDER_DIGEST))))
    sink.write_head(header({name: _write_tensor(tensor, sink) for name, tensor in tensors.items()}))


def _named_tensors(checkpoint: Checkpoint) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for part in checkpoint.parts.values():
        for key, tensor in part.tensors.items():
            name = layout.tensor_name(part.name, key, is_lone_part=checkpoint.is_lone_part)
            if name in tensors or name == layout.METADATA or name.startswith(layout.OWN):
                raise _unfit(f"the name {name!r} is reserved or stands twice")
            if any("\ud800" <= char <= "\udfff" for char in name):
                raise _unfit(f"the name {name!r} is not valid Unicode")
            tensors[name] = tensor
    history = checkpoint.loss_history
    if len(history):
        tensors[layout.LOSS_HISTORY] = Tensor.of(history.values)
    if history.widths is not None:
        tensors[layout.LOSS_WIDTHS] = Tensor.of(history.widths)
    return tensors


def _document(checkpoint: Checkpoint, tensors: dict[str, Tensor]) -> dict[str, Any]:
    """Everything but the digests. Arrays among the options, previews and extras are added to `tensors`."""
    free_form = {
        field: values.encode(getattr(checkpoint, field), layout.OWN + field, tensors)
        for field in ("options", "previews", "extras")
    }
    return {
        "version": layout.VERSION,
        "name": checkpoint.name,
        "family": checkpoint.family,
        "iteration": checkpoint.iteration,
        "seed": checkpoint.seed,
        **{field: plain for field, (plain, _) in free_form.items()},
        "types": {field: hint for field, (_, hint) in free_form.items() if hint},
        "parts": [{"name": p.name, "role": p.role, "keys": list(p.tensors)} for p in checkpoint.parts.values()],
    }


def _entries(tensors: dict[str, Tensor]) -> dict[str, Any]:
    entries, offset = {}, 0
    for name, tensor in tensors.items():
        if tensor.dtype.name not in layout.CODES:
            raise _unfit(f"{name} is {tensor.dtype}, which the format lacks")
        span = [offset, offset := offset + tensor.nbytes]
        entries[name] = {"dtype": layout.CODES[tensor.dtype.name], "shape": tensor.shape, "data_offsets": span}
    return entries


def _write_tensor(tensor: Tensor, sink: Sink) -> str:
    digest = xxhash.xxh3_64()
    for data in map(raw_bytes, tensor.chunks()):
        digest.update(data)
        sink.write(data)
    return digest.hexdigest()


def _json(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"), allow_nan=False)


def _unfit(reason: str) -> InputError:
    return InputError(f"This checkpoint cannot be written as safetensors: {reason}. Keep it in the leras format.")
