"""The fuzz targets: functions that parse one input file. Any error other than an `InputError` is a bug."""

import io
import json
import zipfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

from rich.console import Console

from ckpttool import Checkpoint, InputError, inspect
from ckpttool.arithmetic.difference import difference
from ckpttool.cli.terminal import to_json_types
from ckpttool.cli.views.inspection import inspection_document, overview
from ckpttool.data.faceset import open_faceset
from ckpttool.formats import hugging_face
from ckpttool.formats.format import Files, Format
from ckpttool.formats.keras import KERAS
from ckpttool.formats.leras import data_dat, summary, weights
from ckpttool.formats.onnx import ONNX
from ckpttool.formats.pickles.reader import salvage_dict
from ckpttool.formats.registry import format_by_ending
from ckpttool.formats.safetensors import write_safetensors
from ckpttool.formats.signatures import unrecognised
from ckpttool.formats.source import Source

METADATA_BYTES = 2048
_STORAGES = 24
_MOST_EXPANDED_BYTES = 1_000_000


class _FileSink:
    def __init__(self, stream: BinaryIO) -> None:
        self.stream, self.write, self.reserve_head = stream, stream.write, stream.seek

    def write_head(self, data: bytes) -> None:
        self.stream.seek(0)
        self.stream.write(data)


class _Sink(io.BytesIO):
    def reserve_head(self, length: int) -> None:
        pass

    write_head = io.BytesIO.write


def pickle_index(path: Path) -> None:
    """Read the input as a weight file and as a data.dat, and check that the result can be written and read back."""
    source, copy = Source.at(path), path.with_name("copy")
    with suppress(InputError):
        salvage_dict(source, tables=["loss_history"])
        weights.salvage_tensors(source)
    with suppress(InputError):
        part = weights.read_part(source, "part")
        weights.write_part(part.tensors, _Sink())
        write_safetensors(Checkpoint({"part": part}), _Sink())
    state = data_dat.read_state(source)
    with copy.open("wb") as sink:
        data_dat.write_state(state, sink)
    try:
        again = data_dat.read_state(Source.at(copy))
    except InputError as error:
        raise AssertionError("what was written cannot be read") from error
    assert again.loss_history.values.tobytes() == state.loss_history.values.tobytes()
    summary.write_summary(state, "name", _Sink())
    write_safetensors(state, _Sink())


def faces(path: Path) -> None:
    faceset = open_faceset(path.parent)
    assert sum(map(len, faceset.yaw_groups)) == len(faceset)
    for face in faceset.faces:
        face.picture()
        face.xseg_mask()


def summary_text(path: Path) -> None:
    """Read the input as a summary.txt, and write a data.dat and a new summary from it, as `repair` does."""
    found = summary.read_summary(Source.at(path))
    checkpoint = Checkpoint({}, iteration=found.iteration, options=found.options)
    data_dat.write_state(checkpoint, _Sink())
    with path.open("wb") as sink:
        summary.write_summary(checkpoint, "name", sink)
    assert summary.read_summary(Source.at(path)).iteration == data_dat.stored_iteration(checkpoint)


def tensors(format: Format, path: Path) -> None:
    """Read the input in a format, and write all its tensors as safetensors."""
    if not format.recognises(source := Source.at(path)):
        raise unrecognised(source)
    write_safetensors(format.read(Files(path, {})), _Sink())


def hugging_face_json(path: Path) -> None:
    """Read the input as each of the JSON files of a Hugging Face folder."""
    source = Source.at(path)
    with suppress(InputError):
        hugging_face.module_folders(source)
    with suppress(InputError):
        hugging_face.config_with_dtype(source, "float16")
    write_safetensors(hugging_face.read_trainer_state(source), _Sink())


def pytorch_file(path: Path) -> None:
    """Read the input as a PyTorch file, show it, and check that what is written from it can be read back."""
    found = inspect(path)
    json.dumps(to_json_types(inspection_document(found, None, False, False, None)), allow_nan=False)
    Console(file=io.StringIO()).print(overview(found))
    if found.checkpoint.nbytes > _MOST_EXPANDED_BYTES:
        return
    for copy in (path.with_name("copy.safetensors"), path.with_name("copy.pt")):
        format = format_by_ending(copy)
        assert format
        assert format.write
        with copy.open("wb") as stream:
            format.write(found.checkpoint, copy)[""](_FileSink(stream))
        try:
            difference(found.checkpoint, format.read(Files(copy, {})))
        except InputError as error:
            raise AssertionError("what was written cannot be read") from error


def pytorch_pickle(path: Path) -> None:
    """Read the input as the pickle in a PyTorch zip. In a whole file, the CRC would stop every change to it."""
    with zipfile.ZipFile(whole := path.with_name("m.pt"), "w") as archive:
        archive.writestr("m/data.pkl", path.read_bytes())
        for key in range(_STORAGES):
            archive.writestr(f"m/data/{key}", bytes(range(256)))
    pytorch_file(whole)


def distributed(path: Path) -> None:
    """Read the input as the `.metadata` of a distributed checkpoint, followed by its file of chunks."""
    path.with_name("__0_0.distcp").write_bytes(path.read_bytes()[METADATA_BYTES:])
    pytorch_file(path)


TARGETS: dict[str, tuple[str, Callable[[Path], None]]] = {
    "pickle": ("data.dat", pickle_index),
    "jpeg": ("face.jpg", faces),
    "pak": ("faceset.pak", faces),
    "trainer": ("trainer_state.json", hugging_face_json),
    "summary": ("summary.txt", summary_text),
    "pytorch": ("m.pt", pytorch_file),
    "pytorch-pickle": ("data.pkl", pytorch_pickle),
    "distributed": (".metadata", distributed),
    "keras": ("m.h5", partial(tensors, KERAS)),
    "onnx": ("m.onnx", partial(tensors, ONNX)),
}


def attempt(target: str, data: bytes, folder: Path) -> bool:
    """Run a target on one input, and return whether the parser accepted it."""
    name, use = TARGETS[target]
    (folder / name).write_bytes(data)
    with suppress(InputError):
        use(folder / name)
        return True
    return False
