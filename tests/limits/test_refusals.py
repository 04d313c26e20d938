"""Input just past each limit, and lengths beyond their files, in a process with 1 GB."""

import json
import pickle
import re
import struct
import zipfile
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest

from ckpttool import limits
from tests.helpers import THOROUGH, editing, set_flags
from tests.limits import files
from tests.limits.files import data_dat, described, entry, raw, safetensors, tensorflow, weight_file, zip_of
from tests.limits.running import run

HUGE = 2**40
PICKLE = b"\x80\x04"
LIMITS = {name: value for name, value in vars(limits).items() if name.isupper()}


def nested(depth, width=1):
    return [nested(depth - 1, width)] * width if depth else []


def history(folder, rows, columns):
    tensors = {"__ckpt__/loss_history": entry([rows, columns], rows * columns)}
    return described(folder, tensors, rows * columns)


def uneven_history(folder, runs):
    return data_dat(folder, loss_history=[(0.5,), (0.5, 0.5)] * (runs // 2 + 1))


def long_text(folder, length):
    return weight_file(folder, PICKLE + pickle.BINUNICODE + struct.pack("<I", length), length, pickle.STOP)


def long_list_of_contents(folder, length):
    return raw(folder / "m.zip", b"PK\3\4", length, struct.pack("<4s4H2IH", b"PK\5\6", 0, 0, 1, 1, length, 4, 0))


def inflating(path, size):
    return zip_of(path, {"a": bytes(size // 1000)}, compress_type=zipfile.ZIP_DEFLATED, file_size=size)


def pytorch(folder, pickled):
    return zip_of(folder / "m.pt", {"m/data.pkl": pickled, "m/data/0": bytes(16)})


def view(offset, side, stride, count=4):
    """Return the pickle of a PyTorch tensor with one axis."""
    storage = b"(U\7storagectorch\nFloatStorage\nU\x010U\3cpuI%d\ntQ" % count
    return b"ctorch._utils\n_rebuild_tensor\n(%bI%d\nI%d\n\x85I%d\n\x85tR." % (storage, offset, side, stride)


def shared_modules(depth, width):
    children = dict.fromkeys("abcdefghij"[:width], shared_modules(depth - 1, width)) if depth else {}
    return Namespace(_parameters={}, _buffers={}, _modules=children)


def parts(count):
    return [{"name": str(number), "role": "weights", "keys": []} for number in range(count)]


# Each makes a file from the first number past its limit.
PAST = [
    ("HEADER_BYTES", lambda f, n: raw(f / "m.safetensors", struct.pack("<Q", n) + b"{", n)),
    ("HEADER_BYTES", lambda f, n: raw(f / "m.safetensors.index.json", b'{"weight_map"', n)),
    ("HEADER_BYTES", lambda f, n: raw(f / "m.index", b"\1", n, tensorflow(f, {}).read_bytes()[-48:])),
    ("JSON_VALUES", lambda f, n: safetensors(f, b'{"a":[' + b"[]," * n + b"0]}")),
    ("TENSORS", lambda f, n: safetensors(f, dict.fromkeys(range(n), 0))),
    ("TENSORS", lambda f, n: weight_file(f, n)),
    ("RANK", lambda f, n: safetensors(f, {"w": entry([0] * n)})),
    ("RANK", lambda f, n: weight_file(f, {"w": np.ones([1] * n)})),
    ("RANK", lambda f, n: files.npz(f, (0,) * n)),
    ("RANK", lambda f, n: tensorflow(f, {b"w": files.bundle_entry([0] * n)})),
    ("TENSOR_VALUES", lambda f, n: safetensors(f, {"w": entry([0, n])})),
    ("NAME_CHARACTERS", lambda f, n: safetensors(f, {"w" * n: entry([0])})),
    ("NAME_CHARACTERS", lambda f, n: weight_file(f, {"w" * n: np.ones(1)})),
    ("NAME_CHARACTERS", lambda f, n: tensorflow(f, {b"w" * n: files.bundle_entry([0])})),
    ("NESTING", lambda f, n: data_dat(f, options={"a": nested(n)})),
    ("NESTING", lambda f, n: described(f, options={"a": nested(n)})),
    ("NESTING", lambda f, n: safetensors(f, b'{"a":' * 100_000)),
    ("NESTING", lambda f, n: zip_of(f / "m.zip", {"a/" * n + "b": ""})),
    ("ODD_KEYS", lambda f, n: data_dat(f, fork={2**64 + number for number in range(n)})),
    ("ODD_KEYS", lambda f, n: described(f, extras=[[2**64, 0]] * n, types={"extras": {"pairs": True}})),
    ("SHARDS", lambda f, n: files.shard_index(f, {number: str(number) for number in range(n)})),
    ("SHARDS", lambda f, n: tensorflow(f, {}, header=[(1, n)])),
    ("PARTS", lambda f, n: described(f, parts=parts(n))),
    ("OPTIONS", lambda f, n: data_dat(f, options=dict.fromkeys(map(str, range(n))))),
    ("OPTION_VALUES", lambda f, n: data_dat(f, options={"a": np.zeros(n, "u1")})),
    ("EXTRA_VALUES", lambda f, n: data_dat(f, note="a" * n)),
    ("HISTORY_ROWS", lambda f, n: history(f, n, 1)),
    ("HISTORY_COLUMNS", lambda f, n: data_dat(f, loss_history=[[0.5] * n])),
    ("HISTORY_VALUES", lambda f, n: history(f, n // 4 + 1, 4)),
    ("HISTORY_BLOCKS", uneven_history),
    ("PICKLE_STEPS", lambda f, n: weight_file(f, PICKLE + pickle.EMPTY_DICT * n)),
    ("PICKLE_STEPS", lambda f, n: pytorch(f, PICKLE + b"ca\nb\n\x94" + b"h\0)R" * (n // 3 + 1))),
    ("NESTING", lambda f, n: pytorch(f, pickle.dumps(nested(n), 2))),
    ("PICKLE_MEMO_INDEX", lambda f, n: weight_file(f, PICKLE + b"Nr" + struct.pack("<I", n) + b".")),
    ("PICKLE_TEXT_BYTES", long_text),
    ("INTEGER_BYTES", lambda f, n: data_dat(f, iter=256**n)),
    ("INTEGER_BYTES", lambda f, n: described(f, options={"a": 256**n})),
    ("ZIP_LIST_BYTES", long_list_of_contents),
    ("ZIP_EXPANSION", lambda f, n: inflating(f / "m.zip", limits.ZIP_FREE_BYTES + 1)),
    ("PROTOBUF_FIELDS", lambda f, n: tensorflow(f, {b"w": files.message((1, 1)) * n})),
]
# Limits that grow with the file, and lengths that it cannot back.
UNBACKED = {
    "shared lists": ("values once its shared", lambda f: data_dat(f, options={"a": nested(20, 10)})),
    "shared arrays": ("bytes once its shared", lambda f: weight_file(f, dict.fromkeys(range(999), np.ones(99_999)))),
    "shared rows": ("bytes once its shared", lambda f: data_dat(f, loss_history=[[0.5] * 64] * 1_000_000)),
    "bytes in a pickle": ("cut short", lambda f: weight_file(f, PICKLE + pickle.BINBYTES8 + struct.pack("<Q", HUGE))),
    "text in a pickle": ("cut short", lambda f: weight_file(f, PICKLE + pickle.BINUNICODE + b"\xff" * 4)),
    "count of pickles": ("cut short", lambda f: weight_file(f, limits.TENSORS)),
    "shared lists in PyTorch": ("values once its shared", lambda f: pytorch(f, pickle.dumps(nested(20, 10), 2))),
    "shared text in PyTorch": ("bytes once its shared", lambda f: pytorch(f, pickle.dumps(["a" * 10**5] * 9999, 2))),
    "a shared tensor": (
        "values once its shared",
        lambda f: pytorch(f, b"(" + view(0, 4, 1)[:-1] + b"q\0" + b"h\0" * 20_000 + b"t."),
    ),
    "shared modules": ("values once its shared", lambda f: pytorch(f, pickle.dumps(shared_modules(15, 9), 2))),
    "a view outside its storage": ("outside its storage", lambda f: pytorch(f, view(1, 4, 1))),
    "a stride outside its storage": ("outside its storage", lambda f: pytorch(f, view(0, 2, HUGE))),
    "a negative stride": ("not a list of sizes", lambda f: pytorch(f, view(3, 4, -1))),
    "an expanded tensor": ("its tensors expand to", lambda f: pytorch(f, view(0, HUGE, 0))),
    "a storage outside its file": ("missing or too short", lambda f: pytorch(f, view(0, HUGE, 1, count=HUGE))),
    "safetensors header": ("cut short", lambda f: raw(f / "m.safetensors", struct.pack("<Q", 10**8) + b"{}")),
    "safetensors data": ("cut short", lambda f: safetensors(f, {"w": entry([HUGE], HUGE)})),
    "zip member": ("more bytes than it can hold", lambda f: zip_of(f / "m.zip", {"a": "b"}, file_size=HUGE)),
    "npy header": ("header is damaged", lambda f: files.npz(f, (1,), header_bytes=2**32 - 1)),
    "npy data": ("its bytes do not match", lambda f: files.npz(f, (HUGE,))),
    "tensorflow data": ("cut short", lambda f: tensorflow(f, {b"w": files.bundle_entry([HUGE], size=HUGE)})),
}


# Input just past these takes seconds to build and to read, so only a thorough run uses their real values.
LOWERED = (
    {} if THOROUGH else dict.fromkeys(["TENSORS", "SHARDS", "HISTORY_BLOCKS", "PROTOBUF_FIELDS", "PICKLE_STEPS"], 999)
)


def run_with_limits(changed, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in changed.items():
            patch.setattr(limits, name, value)
        return run(*arguments)


def assert_refused(capped, path, cause, **changed_limits):
    before = sorted(path.parent.iterdir())
    code, _, error = capped(run_with_limits, changed_limits, "convert", path, path.with_name("out.safetensors"))
    assert (code, cause in error) == (2, True), error
    code, out, error = capped(run_with_limits, changed_limits, "verify", path, "--json")
    assert code == 1, error
    assert any(cause in found["message"] and found["severity"] == "error" for found in json.loads(out)["findings"])
    assert sorted(path.parent.iterdir()) == before


@pytest.mark.parametrize(("name", "make"), PAST, ids=[name for name, _ in PAST])
def test_past_a_limit(capped, tmp_path, name, make):
    limit = LOWERED.get(name, LIMITS[name])
    assert_refused(capped, make(tmp_path, limit + 1), f"limit of {limit:,} ", **{name: limit})


def test_too_many_containers_in_a_pytorch_file(capped, tmp_path):
    path = pytorch(tmp_path, pickle.MARK + pickle.EMPTY_SET * 250 + pickle.TUPLE + pickle.STOP)
    assert_refused(capped, path, "limit of 250 containers", PICKLE_STEPS=1000)


@pytest.mark.parametrize("case", UNBACKED)
def test_more_than_the_file_holds(capped, tmp_path, case):
    cause, make = UNBACKED[case]
    path = make(tmp_path)
    assert_refused(capped, path, cause)
    assert capped(run, "inspect", path)[0] == 2


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"ae_dims": HUGE}, "ae_dims is"),
        ({"resolution": 640, "ae_dims": 8192, "e_dims": 256}, f"the limit is {limits.PARAMETERS:,}"),
    ],
)
def test_options_that_imply_a_huge_model(capped, model, tmp_path, options, cause):
    code, _, error = capped(run, "init", "saehd", tmp_path / "new", *set_flags(options))
    assert (code, cause in error) == (2, True), error
    assert not (tmp_path / "new").exists()
    with editing(model / "tiny_SAEHD_data.dat") as state:
        state["options"] |= options
    code, _, error = capped(run, "edit", model, "--reinit", "inter_B")
    assert (code, cause in error) == (2, True), error
    assert cause in capped(run, "verify", model, "--json")[1]


def test_a_sound_model_fits_under_the_cap(capped, model, tmp_path):
    assert capped(run, "convert", model, tmp_path / "m.safetensors")[0] == 0
    assert capped(run, "verify", tmp_path / "m.safetensors")[0] == 0
    with pytest.raises(MemoryError):
        capped(bytearray, 10**9)


def test_the_manual_states_every_limit():
    page = (Path(__file__).parents[2] / "docs" / "limits.md").read_text("utf-8")
    stated = re.findall(r"^\| `([A-Z\d_]+)` \| ([\d,]+) \|", page, re.MULTILINE)
    assert {name: int(value.replace(",", "")) for name, value in stated} == LIMITS
