"""Hugging Face's index of shards: a JSON file that names the shard of each tensor."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import PureWindowsPath

from ckpttool import limits
from ckpttool.errors import DamageError
from ckpttool.formats.detect import require_content
from ckpttool.formats.source import Source

_START = re.compile(rb'[^{\0]{0,8}\{\s*"(metadata|weight_map)"')


@dataclass(frozen=True)
class Index:
    shard_of: dict[str, str]
    metadata: dict[str, str]

    @property
    def shards(self) -> list[str]:
        return sorted(set(self.shard_of.values()))


def is_index(source: Source) -> bool:
    return _START.match(source.read(0, 256)) is not None


def read_index(source: Source) -> Index:
    require_content(source)
    if source.size > limits.HEADER_BYTES:
        raise _malformed(source, f"it is larger than {limits.HEADER_BYTES:,} bytes")
    try:
        document = json.loads(source.read(0, source.size))
        metadata = {key: value for key, value in (document.get("metadata") or {}).items() if isinstance(value, str)}
        index = Index({name: str(shard) for name, shard in document["weight_map"].items()}, metadata)
    except (ValueError, LookupError, AttributeError, RecursionError) as error:
        raise _malformed(source, f"it has no readable weight_map: {error}") from error
    if not 0 < len(index.shard_of) <= limits.TENSORS:
        raise _malformed(source, f"it lists no tensors, or more than {limits.TENSORS:,}")
    for shard in index.shards:
        if shard in ("", "..") or PureWindowsPath(shard).name != shard or not shard.isprintable():
            raise _malformed(source, f"the shard {shard!r} is not a file in the index's own folder")
    return index


def index_bytes(shard_of: Mapping[str, str], total_size: int) -> bytes:
    document = {"metadata": {"total_size": total_size}, "weight_map": shard_of}
    return f"{json.dumps(document, indent=2)}\n".encode()


def _malformed(source: Source, reason: str) -> DamageError:
    return DamageError(source.path, "malformed", f"the index of shards is damaged ({reason})")
