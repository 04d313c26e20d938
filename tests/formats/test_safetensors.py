import json
import os
import re
import zipfile

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors import SafetensorError, deserialize, safe_open
from safetensors.numpy import load_file, save_file

from ckpttool import (
    Checkpoint,
    DamageError,
    InputError,
    Part,
    Tensor,
    convert,
    limits,
    open_checkpoint,
    save_checkpoint,
)
from tests.formats.test_pickles import materialized
from tests.helpers import exact, unpickle
from tests.strategies import arrays, plain_data


@pytest.fixture
def converted(model, tmp_path):
    return convert(model, tmp_path / "model.safetensors").path


def metadata_of(path):
    with safe_open(path, "numpy") as file:
        return file.metadata()


def test_the_library_reads_every_tensor_under_its_name(model, converted):
    expected = {"__ckpt__/loss_history": np.array(unpickle(model / "tiny_SAEHD_data.dat")["loss_history"])}
    for path in model.glob("*.npy"):
        part = path.stem.removeprefix("tiny_SAEHD_")
        expected |= {f"{part}/{key[:-2]}": np.asarray(value) for key, value in unpickle(path).items()}
    assert exact(dict(sorted(load_file(converted).items()))) == exact(dict(sorted(expected.items())))


def test_the_document_is_plain_json(model, converted):
    document = json.loads(metadata_of(converted)["ckpt"])
    assert [document[key] for key in ("version", "name", "family", "iteration")] == [1, "tiny", "SAEHD", 20]
    assert document["options"] == unpickle(model / "tiny_SAEHD_data.dat")["options"]
    assert document["digests"].keys() == load_file(converted).keys()


def test_the_same_input_gives_the_same_bytes(model, converted, tmp_path):
    assert convert(model, tmp_path / "again.safetensors").path.read_bytes() == converted.read_bytes()
    assert convert(converted, tmp_path / "copy.safetensors").path.read_bytes() == converted.read_bytes()


def test_the_mode_follows_the_umask(model, tmp_path):
    before = os.umask(0o027)
    try:
        assert convert(model, tmp_path / "m.safetensors").path.stat().st_mode & 0o777 == 0o640
    finally:
        os.umask(before)


@given(value=plain_data, tensors=st.dictionaries(st.text("ab/é", min_size=1), arrays))
def test_any_options_and_tensors_come_back_exactly(tmp_path_factory, value, tensors):
    path = tmp_path_factory.mktemp("any") / "m.safetensors"
    part = Part("net", {key: Tensor.of(array) for key, array in tensors.items()})
    save_checkpoint(Checkpoint({"net": part}, "a", "Fork", 5, {"option": value}, extras={7: value}), path)
    back = open_checkpoint(path)
    assert exact(materialized([back.options, back.extras])) == exact([{"option": value}, {7: value}])
    assert exact(materialized(back.parts["net"].tensors)) == exact(tensors)


def test_a_foreign_file_keeps_its_tensors_and_metadata(tmp_path):
    tensors = {"h.0.w": np.ones((2, 3), ml_dtypes.bfloat16), "ids": np.arange(3), "odd": np.ones(3, "u1")}
    save_file(tensors, tmp_path / "in.safetensors", {"format": "pt"})
    out = convert(tmp_path / "in.safetensors", tmp_path / "out.safetensors").path
    assert exact(sorted(load_file(out).items())) == exact(sorted(tensors.items()))
    assert metadata_of(out)["format"] == "pt"


def test_an_altered_byte_is_noticed(converted, tmp_path):
    data = bytearray(converted.read_bytes())
    data[-100] ^= 1
    converted.write_bytes(data)
    with pytest.raises(DamageError, match=r"src_dst_opt/vs_decoder.* has changed"):
        convert(converted, tmp_path / "back")
    assert not (tmp_path / "back").exists()


@pytest.mark.parametrize("length", [20, 5000, -1])
def test_a_cut_file(converted, length):
    converted.write_bytes(converted.read_bytes()[:length])
    with pytest.raises(DamageError, match="cut short"):
        open_checkpoint(converted)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 3}, "later ckpt"),
        *(({"iteration": value}, "metadata is damaged") for value in ("x", -1, 2**63)),
        ({"parts": []}, "does not list"),
        ({"digests": {"encoder/gone": "0"}}, "lacks encoder/gone"),
        ({"name": "../outside"}, "not a plain file name"),
    ],
)
def test_a_wrong_document(converted, tmp_path, change, message):
    document = json.loads(metadata_of(converted)["ckpt"]) | change
    save_file(load_file(converted), tmp_path / "edited.safetensors", {"ckpt": json.dumps(document)})
    before = sorted(tmp_path.iterdir())
    with pytest.raises(InputError, match=message):
        convert(tmp_path / "edited.safetensors", tmp_path / "back")
    assert sorted(tmp_path.iterdir()) == before


def test_two_keys_with_one_name_are_refused(tmp_path):
    part = Part("net", {"w": Tensor.of(1.0), "w:0": Tensor.of(2.0)})
    with pytest.raises(InputError, match="appears twice"):
        save_checkpoint(Checkpoint({"net": part}), tmp_path / "m.safetensors")


def test_a_header_too_large_for_the_library_is_never_written(model, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "HEADER_BYTES", 1000)
    with pytest.raises(InputError, match="header would be too large"):
        convert(model, tmp_path / "m.safetensors")
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def file_of(path, code, count, data):
    header = json.dumps({"w": {"dtype": code, "shape": [count], "data_offsets": [0, len(data)]}}).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header + data)
    return path


def test_every_dtype_of_the_library_is_inspected_and_copied(ckpt, tmp_path):
    with pytest.raises(SafetensorError) as caught:
        metadata_of(file_of(tmp_path / "probe", "?", 0, b""))
    codes = re.findall(r"`(\w+)`", str(caught.value))
    assert {"F4", "F6_E2M3", "F8_E8M0", "BOOL"} < set(codes)
    for code in codes:
        bits = 8 if code == "BOOL" else int(re.search(r"\d+", code)[0])
        data = np.random.default_rng(0).bytes(1_200_000 if bits < 8 else 96)  # 6 bits straddle the chunks
        path = file_of(tmp_path / "in.safetensors", code, len(data) * 8 // bits, data)
        assert json.loads(ckpt("inspect", path, "--json", "--stats").out)["parts"][0]["bytes"] == len(data)
        copy = convert(convert(path, tmp_path / f"{code}.safetensors").path, tmp_path / f"{code}.2.safetensors").path
        [(_, entry)] = deserialize(copy.read_bytes())
        assert (entry["dtype"], entry["shape"], bytes(entry["data"])) == (code, [len(data) * 8 // bits], data)


@pytest.mark.parametrize(
    ("code", "data", "expected"), [("F4", b"\x21\xf7", [0.5, 1, 6, -6]), ("F8_E8M0", b"\x7e\x80", [0.5, 2])]
)
def test_the_values_of_narrow_floats(tmp_path, code, data, expected):
    tensors = open_checkpoint(file_of(tmp_path / "m.safetensors", code, len(expected), data)).parts["m"].tensors
    assert tensors["w"].read().tolist() == expected


def test_a_folder_with_one_file_opens_as_it(model, tmp_path):
    assert open_checkpoint(convert(model, tmp_path / "hub/model.safetensors").path.parent).iteration == 20


def test_a_type_that_is_newer_than_the_library_is_not_called_damage(tmp_path):
    with pytest.raises(DamageError, match="w has the type 'F128', which this ckpt does not know"):
        open_checkpoint(file_of(tmp_path / "m.safetensors", "F128", 1, bytes(16)))


def header_of(*spans):
    entries = [{"dtype": "U8", "shape": [2], "data_offsets": span} for span in spans]
    return json.dumps(dict(zip("ab", entries, strict=False))).encode()


@pytest.mark.parametrize(
    ("header", "size"),
    [
        *((b"{}", size) for size in (0, 1)),
        *((header_of([2, 4], [0, 2]), size) for size in (0, 3, 4, 5)),
        *((padding + header_of([0, 2]) + padding, 2) for padding in (b" ", b"\t\r\n", b" " * 4096, b"\0", b"\f")),
        *((header_of([0, 2], span), span[1]) for span in ([3, 5], [1, 3], [2, 5], [4, 2])),
        (b'{"incomplete":{"dtype":"U8","shape":[1],"data_offsets":[1,2]}}', 2),
        (b'{"a":{"dtype":"U8","shape":[2]}}', 2),
        (b'{"a":{"shape":[2],"data_offsets":[0,2]}}', 2),
        (b'{"__metadata__":{"step":1}}', 0),
        (b'{"__metadata__":null}', 0),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_a_file_opens_if_and_only_if_the_library_opens_it(tmp_path, header, size):
    data = len(header).to_bytes(8, "little") + header + bytes(range(size))
    (path := tmp_path / "m.safetensors").write_bytes(data)
    try:
        expected = {name: bytes(entry["data"]) for name, entry in deserialize(data)}
    except SafetensorError:
        with pytest.raises(DamageError):
            open_checkpoint(path)
    else:
        tensors = open_checkpoint(path).parts["m"].tensors
        assert {name: tensor.read().tobytes() for name, tensor in tensors.items()} == expected


def test_a_file_is_read_from_inside_a_zip(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write(file_of(tmp_path / "m.safetensors", "U8", 2, b"\1\2"), "m.safetensors")
    copy = convert(tmp_path / "a.zip/m.safetensors", tmp_path / "copy.safetensors").path
    assert load_file(copy)["w"].tolist() == [1, 2]


@pytest.mark.parametrize("value", ["step-100.pt", "100", '{"step": 100}'])
def test_another_program_may_use_the_metadata_key(tmp_path, value):
    save_file({"w": np.ones(2)}, tmp_path / "in.safetensors", {"ckpt": value})
    assert open_checkpoint(tmp_path / "in.safetensors").metadata == {"ckpt": value}
    out = convert(tmp_path / "in.safetensors", tmp_path / "out.safetensors").path
    assert open_checkpoint(out).metadata == {"ckpt.foreign": value}


@pytest.mark.parametrize("sign", [b"version", b"digests"])
def test_a_damaged_document_is_not_taken_for_another_programs(tmp_path, sign):
    save_checkpoint(Checkpoint({"net": Part("net", {"w": Tensor.of(1.0)})}), path := tmp_path / "m.safetensors")
    path.write_bytes(path.read_bytes().replace(sign, sign.upper()))
    with pytest.raises(DamageError, match="metadata is damaged"):
        open_checkpoint(path)
