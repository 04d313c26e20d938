"""`state.json`: what ckpt knows of a model that DeepFaceLab's files have no place for."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import xxhash

from ckpttool.errors import DamageError
from ckpttool.formats.bounds import MALFORMED, read_json
from ckpttool.formats.sink import Sink
from ckpttool.formats.source import Source
from ckpttool.store.digests import Digest, Digester
from ckpttool.tensor import Array, Tensor

_VERSION = 1


@dataclass(frozen=True)
class Notes:
    seed: int | None = None
    metadata: dict[str, str] = field(default_factory=dict)
    iteration: int | None = None
    """That of the save which the digests describe."""
    digests: dict[str, dict[str, Digest]] = field(default_factory=dict)
    """By part and key."""
    training: Any = None
    """The stored form of a `TrainingRecord`."""

    def recording(self, part: str, key: str, tensor: Tensor) -> Tensor:
        """The tensor, whose digest is noted here as it is read."""

        def chunks() -> Iterator[Array]:
            digester = Digester()
            for chunk in tensor.chunks():
                digester.update(chunk)
                yield chunk
            self.digests.setdefault(part, {})[key] = digester.digest()

        return replace(tensor, chunks=chunks)

    def write(self, sink: Sink) -> None:
        fields = {"version": _VERSION, **vars(self)}
        sink.write(json.dumps(fields | {"check": _check(fields)}).encode())


def read_notes(source: Source) -> Notes:
    try:
        fields = read_json(source)
        if fields["version"] > _VERSION:
            raise DamageError(source.path, "malformed", "a later version of ckpt wrote this file", "Upgrade ckpt.")
        if fields.pop("check") == _check(fields) and isinstance(fields["seed"], int | None):
            metadata = {key: str(value) for key, value in fields["metadata"].items()}
            digests = {part: {k: Digest(*v) for k, v in keys.items()} for part, keys in fields["digests"].items()}
            return Notes(fields["seed"], metadata, fields["iteration"], digests, fields.get("training"))
    except MALFORMED:
        pass
    cause = "ckpt's record of the seed and the digests is damaged, which does not harm the model"
    raise DamageError(source.path, "malformed", cause, "The next save writes it anew.")


def _check(fields: dict[str, Any]) -> str:
    """Without it, one flipped bit here would condemn a sound tensor."""
    return xxhash.xxh3_64_hexdigest(json.dumps(fields).encode())
