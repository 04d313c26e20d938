"""Small valid inputs that make up the fuzzer's initial corpus."""

import io
import pickle
import tempfile
import warnings
import zipfile
from argparse import Namespace
from collections import Counter, OrderedDict
from collections.abc import Iterator
from itertools import product
from pathlib import Path, PurePosixPath

import cv2
import h5py
import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from onnx import helper, numpy_helper

from fuzz.targets import METADATA_BYTES
from tests.data.facesets import face_jpeg, pak_of, plain_jpeg
from tests.paths import FOLDERS, REFERENCE

_PIXELS = np.zeros((8, 8, 3), np.uint8)
_MASK = cv2.imencode(".png", _PIXELS[..., 0])[1]
_POLYGONS = {"polys": [{"type": 1, "pts": np.float32([[0, 0], [5, 0], [5, 5]])}]}


def pickles() -> Iterator[bytes]:
    weights = OrderedDict(w=np.ones((2, 3), ">f4").T, b=np.ones(260, "f4"), iters=np.int64(3))
    rows = [[0.5, 1.5], [2.5, 3.5], *[[np.float32(1), np.float32(2)]] * 3, [4.5], np.ones(2)]
    options = {"a": np.int32(1), "b": (None, True, 2**70), "c": {"d"}, "e": {1: b"f"}, "g": np.array(["h"])}
    state = {"iter": 7, "options": options, "loss_history": rows, "sample_for_preview": [np.ones(2)], "row": rows[1]}
    for protocol in range(2, 6):
        yield from (pickle.dumps(state, protocol), pickle.dumps(weights, protocol))
    yield pickle.dumps(1) + pickle.dumps({"w": np.ones(1)})


def jpegs() -> Iterator[bytes]:
    yield face_jpeg(_PIXELS)
    yield face_jpeg(_PIXELS, xseg_mask=_MASK, seg_ie_polys=_POLYGONS, eyebrows_expand_mod=1.5)


def paks() -> Iterator[bytes]:
    picture = plain_jpeg(_PIXELS)
    with tempfile.TemporaryDirectory() as folder:
        for more in ({}, {"xseg_mask_compressed": _MASK, "seg_ie_polys": _POLYGONS}):
            yield pak_of(Path(folder), picture, picture, shape=_PIXELS.shape, **more).read_bytes()


def summaries() -> Iterator[bytes]:
    yield from (path.read_bytes() for path in sorted(FOLDERS.glob("*/*_summary.txt")))
    yield b"== Current iteration: 3 ==\r\n==-- Model Options --==\r\n== a: [1, (2.5, {'b': None})] =="


def trainer_states() -> Iterator[bytes]:
    yield b'{"global_step": 9, "best_model_checkpoint": "a/b", "log_history": [{"loss": 1.5, "step": 4}, {"step": 8}]}'
    yield b'{"global_step": 0, "epoch": 0.5, "dtype": "float32", "text_config": {"torch_dtype": "float32"}}'


def keras_files() -> Iterator[bytes]:
    yield from (path.read_bytes() for path in sorted((REFERENCE / "keras").iterdir()))
    with h5py.File(stream := io.BytesIO(), "w") as file:
        file.create_dataset("layers/dense/vars/0", data=np.ones((4, 3), ">f4"), compression="gzip", chunks=(2, 2))
    yield stream.getvalue()


def onnx_files() -> Iterator[bytes]:
    weights = [helper.make_tensor(f"w{code}", code, [1, 2], [1, 200]) for code in (1, 7, 10, 11)]
    raw = numpy_helper.from_array(np.ones(3, "f4"), "raw")
    x, y = (helper.make_tensor_value_info(name, 1, ["N", 8, 8, 3]) for name in ("in_face:0", "out_mask:0"))
    branch = helper.make_graph([], "branch", [], [x], [raw])
    nodes = [helper.make_node("Constant", [], ["c"], value=raw), helper.make_node("If", ["c"], [y.name], g=branch)]
    model = helper.make_model(helper.make_graph(nodes, "graph", [x], [y], [raw, *weights]))
    helper.set_model_props(model, {"ckpt_version": "1", "iteration": "20", "family": "XSeg"})
    yield model.SerializeToString()
    for key, value in {"location": "m.onnx", "offset": "2", "length": "12"}.items():
        model.graph.initializer[0].external_data.add(key=key, value=value)
    model.graph.initializer[0].data_location = 1
    yield model.SerializeToString()


def _pytorch_objects() -> Iterator[object]:
    base, net = torch.arange(6.0).view(2, 3), torch.nn.Sequential(torch.nn.Linear(1, 1))
    yield {"a": base.T, "b": base.T, "c": base[1].expand(2, 3), "d": torch.ones(2, dtype=torch.uint16), "step": 3}
    yield {"p": torch.nn.Parameter(base), "sparse": base.to_sparse(), "conjugate": base.to(torch.complex64).conj()}
    optimizer = {"state": {0: {"step": base[0, 1], "exp_avg": base}}, "param_groups": [{"params": [0], "rho": 1}]}
    yield {"model": net.state_dict(), "optimizer": optimizer, "epoch": np.int64(1), "means": np.ones(2)}
    values = [torch.Size([1]), torch.device("cpu"), torch.half, {b"a"}, Counter("a"), PurePosixPath("a/b"), 1j]
    yield {"model": net, "args": Namespace(values=values), (1, 2): bytearray(b"a")}


def pytorch_files() -> Iterator[bytes]:
    for value, is_zip in product(_pytorch_objects(), (True, False)):
        torch.save(value, stream := io.BytesIO(), _use_new_zipfile_serialization=is_zip)
        yield stream.getvalue()


def pytorch_pickles() -> Iterator[bytes]:
    for value, protocol in product(_pytorch_objects(), (2, 4)):
        torch.save(value, stream := io.BytesIO(), pickle_protocol=protocol)
        yield zipfile.ZipFile(stream).read("archive/data.pkl")


def distributed_checkpoints() -> Iterator[bytes]:
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        dcp.save({"model": {"w": torch.ones(2, 3)}, "steps": [{"a": 3}]}, checkpoint_id=folder)
        metadata, chunks = (Path(folder, name).read_bytes() for name in (".metadata", "__0_0.distcp"))
    yield metadata.ljust(METADATA_BYTES) + chunks


SEEDS = {
    "pickle": pickles,
    "jpeg": jpegs,
    "pak": paks,
    "summary": summaries,
    "trainer": trainer_states,
    "pytorch": pytorch_files,
    "pytorch-pickle": pytorch_pickles,
    "distributed": distributed_checkpoints,
    "keras": keras_files,
    "onnx": onnx_files,
}
