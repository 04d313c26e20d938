"""PyTorch's checkpoints, read without importing PyTorch or running anything that a file names.

`reader` leads through the steps: `files` finds the pickle and the storages, `objects` makes plain data and tensors of
the pickle, and `parts` divides those into parts. `views` reads a tensor's values. `distributed` does the same for a
folder of chunks. `imports`, `optimizers` and `dtypes` hold what is known about each of those subjects.
`outline` is a quick look for listings.
`writer` writes a file, in which `model_state` places what a model from another framework has besides its tensors.
"""

from pathlib import Path

from ckpttool import limits
from ckpttool.checkpoint import Checkpoint
from ckpttool.errors import DamageCode, DamageError, InputError
from ckpttool.formats.format import Files, Format, Outline
from ckpttool.formats.signatures import is_legacy_pytorch, is_pytorch_zip, is_zip
from ckpttool.formats.source import Content, Source, list_folder
from ckpttool.formats.zips import open_archive

_METADATA, _CHUNKS = ".metadata", ".distcp"


def is_pytorch(source: Source) -> bool:
    """Return whether PyTorch wrote the file. It also loads a zip that another program has packed again."""
    if is_pytorch_zip(source) or is_legacy_pytorch(source):
        return True
    try:
        names = open_archive(source).members if is_zip(source) else {}
    except InputError:
        return False
    folder = next(iter(names), "").partition("/")[0]
    return f"{folder}/data.pkl" in names and any(f"{folder}/{name}" in names for name in ("version", ".data/version"))


def _read(files: Files) -> Checkpoint:
    from ckpttool.formats.pytorch.reader import read_pytorch  # only a PyTorch file needs these modules

    return read_pytorch(files.source(), files.path.stem)


def _write(checkpoint: Checkpoint, path: Path) -> dict[str, Content]:
    from ckpttool.formats.pytorch.writer import write_pytorch

    return write_pytorch(checkpoint, path)


def _outline(files: Files) -> Outline | None:
    from ckpttool.formats.pytorch.outline import read_outline

    return read_outline(files.source())


def _outline_distributed(files: Files) -> Outline:
    """Return the sizes of the chunk files, and the metadata up to its last entry, which names the save."""
    source = files.source()
    metadata = source.read(0, min(source.size, limits.HEADER_BYTES)).rpartition(b"storage_meta")
    sizes = sorted(
        (each.name, Source.at(each).size) for each in list_folder(files.path.parent) if each.suffix == _CHUNKS
    )
    return Outline((hash(metadata[0] or metadata[2]), *sizes))


def _read_distributed(files: Files) -> Checkpoint:
    from ckpttool.formats.pytorch.distributed import read_distributed

    return read_distributed(files.source())


def _locate_distributed(path: Path) -> list[Path]:
    """Return the `.metadata` of the folder that `path` is, or of which it is one of the files."""
    if path.is_dir():
        folder = path
    elif (path.name == _METADATA or path.suffix == _CHUNKS) and path.is_file():
        folder = path.parent
    else:
        return []
    metadata, has_chunks = folder / _METADATA, any(each.suffix == _CHUNKS for each in list_folder(folder))
    if metadata.is_file():
        return [metadata] if has_chunks or b"torch.distributed" in Source.at(metadata).read(0, 64) else []
    if has_chunks:
        cause = "the file is missing, so the save did not finish or the copy left out this hidden file"
        raise DamageError(metadata, DamageCode.MISSING_STATE, cause, "Copy it too, or use an earlier checkpoint.")
    return []


PYTORCH = Format(
    "pytorch",
    description="a PyTorch file",
    endings=(".pt", ".pth", ".bin"),
    recognises=is_pytorch,
    read=_read,
    write=_write,
    outline=_outline,
    title="PyTorch",
)

DISTRIBUTED = Format(
    "pytorch",
    description="a distributed PyTorch checkpoint",
    endings=(),
    recognises=lambda _source: False,
    read=_read_distributed,
    locate=_locate_distributed,
    outline=_outline_distributed,
)
