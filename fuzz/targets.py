"""The fuzz targets: functions that parse one input file. Any error other than an `InputError` is a bug."""

import io
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from ckpttool import Checkpoint, InputError
from ckpttool.data.faceset import open_faceset
from ckpttool.formats import hugging_face
from ckpttool.formats.format import Files, Format
from ckpttool.formats.keras import KERAS
from ckpttool.formats.leras import data_dat, summary, weights
from ckpttool.formats.onnx import ONNX
from ckpttool.formats.pickles.reader import salvage_dict
from ckpttool.formats.safetensors import write_safetensors
from ckpttool.formats.signatures import unrecognised
from ckpttool.formats.source import Source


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


TARGETS: dict[str, tuple[str, Callable[[Path], None]]] = {
    "pickle": ("data.dat", pickle_index),
    "jpeg": ("face.jpg", faces),
    "pak": ("faceset.pak", faces),
    "trainer": ("trainer_state.json", hugging_face_json),
    "summary": ("summary.txt", summary_text),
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
