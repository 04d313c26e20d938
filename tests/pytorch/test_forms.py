"""Each form that PyTorch writes is read bit for bit as PyTorch loads it."""

import io
import pickle
import struct
import warnings
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch import nn

import ckpttool
from ckpttool import open_checkpoint
from ckpttool.formats.pytorch import views
from ckpttool.formats.pytorch.dtypes import READABLE, STORAGES
from ckpttool.nesting import plain
from tests.pytorch.files import Net, assert_same, lone_tensors, repacked, saved, trained

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning", "ignore::FutureWarning")
both_layouts = pytest.mark.parametrize("legacy", [False, True], ids=["zip", "legacy"])


def many_views():
    torch.manual_seed(0)
    base, waves = torch.randn(6, 8), torch.randn(3, dtype=torch.complex64)
    return {
        "whole": base,
        "transposed": base.T,
        "rows": base[2:4],
        "stepped": base[1::2, ::3],
        "expanded": base[0].expand(3, 2, 8),
        "windows": base[1].unfold(0, 3, 1),
        "channels_last": torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
        "scalar": base[3, 3],
        "empty": base[:0],
        "parameter": nn.Parameter(torch.randn(2)),
        "conjugated": waves.conj(),
        "negated": torch._neg_view(base[5]),
    }


@both_layouts
@pytest.mark.parametrize("protocol", [2, 4])
def test_views(tmp_path, legacy, protocol):
    path = saved(tmp_path, many_views(), legacy=legacy, pickle_protocol=protocol)
    assert_same(lone_tensors(path), torch.load(path, weights_only=False))
    assert open_checkpoint(path).ties == []


def test_every_dtype(tmp_path):
    noise = torch.arange(48, dtype=torch.uint8) * 5
    tensors = {name: noise.clone().view(getattr(torch, name)).view(2, -1).T for name in sorted(READABLE - {"bool"})}
    path = saved(tmp_path, tensors | {"bool": noise > 99})
    assert_same(lone_tensors(path), torch.load(path))


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(1, 7), st.integers(0, 40)), min_size=1, max_size=4), st.integers(0, 9))
def test_any_strides_in_small_slabs(tmp_path_factory, axes, offset):
    tensor = torch.arange(1000, dtype=torch.int32).as_strided(*zip(*axes, strict=True), offset)
    path = saved(tmp_path_factory.getbasetemp(), {"w": tensor}, "strided.pt")
    with pytest.MonkeyPatch.context() as patch:
        for name, nbytes in {"_SLAB_BYTES": 400, "CHUNK_BYTES": 96, "_READ_COST_BYTES": 16}.items():
            patch.setattr(views, name, nbytes)
        assert_same(lone_tensors(path), {"w": tensor})


@both_layouts
@pytest.mark.parametrize("whole", [False, True], ids=["state_dict", "module"])
def test_a_network_converts_and_loads_strictly(tmp_path, legacy, whole):
    net, _ = trained()
    path = saved(tmp_path, net if whole else net.state_dict(), legacy=legacy)
    assert_same(lone_tensors(path), net.state_dict())
    checkpoint = open_checkpoint(path)
    assert checkpoint.ties == [[("m", "embed.weight"), ("m", "head.weight")]]
    assert checkpoint.parameters == 7 * 4 + 4 * 4 + 1 + 7
    ckpttool.convert(path, tmp_path / "m.safetensors")
    (fresh := Net()).load_state_dict(load_file(tmp_path / "m.safetensors"), strict=True)
    assert_same(fresh.state_dict(), net.state_dict())


def test_a_deep_module_with_a_shared_layer_and_a_link_to_its_parent(tmp_path):
    net = nn.Sequential(*[nn.Linear(2, 2)] * 2, nn.LSTM(2, 2))
    for _ in range(15):
        net = nn.Sequential(net)
    net[0].parents = [net]
    assert_same(lone_tensors(saved(tmp_path, net)), net.state_dict())


@pytest.mark.parametrize("how", ["script", "trace"])
def test_torchscript(tmp_path, how):
    net = trained()[0].eval()
    (torch.jit.script(net) if how == "script" else torch.jit.trace(net, torch.arange(5))).save(tmp_path / "m.pt")
    assert_same(lone_tensors(tmp_path / "m.pt"), torch.jit.load(tmp_path / "m.pt").state_dict())
    assert ckpttool.verify(tmp_path / "m.pt").ok


def test_the_weights_of_a_frozen_torchscript_module_are_its_constants(tmp_path):
    layer = nn.Linear(3, 2).eval()
    torch.jit.freeze(torch.jit.script(layer)).save(tmp_path / "m.pt")
    found = sorted(tensor.read().tobytes() for tensor in lone_tensors(tmp_path / "m.pt").values())
    assert found == sorted(tensor.numpy().tobytes() for tensor in layer.state_dict().values())


def test_without_crcs(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        path = saved(tmp_path, many_views())
    finally:
        torch.serialization.set_crc32_options(True)
    assert_same(lone_tensors(path), torch.load(path))
    assert ckpttool.verify(path).findings == []


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_packed_again_as_zip64(tmp_path, monkeypatch, compression):
    path = saved(tmp_path, many_views())
    with monkeypatch.context() as patch:
        patch.setattr(zipfile, "ZIP64_LIMIT", 8)
        repacked(path, compression=compression)
    assert b"PK\6\6" in path.read_bytes()
    assert_same(lone_tensors(path), torch.load(path))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int64", "complex64"])
def test_big_endian(tmp_path, dtype):
    tensor = torch.arange(6).to(getattr(torch, dtype))
    path = saved(tmp_path, {"a": tensor, "b": tensor.view(2, 3).T})
    path = repacked(path, lambda name, data: b"big" if name == "byteorder" else data)
    expected = torch.load(path)
    assert not torch.equal(expected["a"], tensor)
    assert_same(lone_tensors(path), expected)


def test_types_that_safetensors_lacks_are_named(tmp_path):
    with warnings.catch_warnings(action="ignore"):
        tensors = {
            "coo": torch.eye(3).to_sparse(),
            "csr": torch.eye(2).to_sparse_csr(),
            "quantized": torch.quantize_per_tensor(torch.ones(4), 1, 0, torch.qint8),
            "wide": nn.Parameter(torch.ones(5, dtype=torch.complex128)),
            "meta": torch.ones(6, device="meta"),
            "w": torch.ones(2),
        }
    checkpoint = open_checkpoint(saved(tmp_path, tensors))
    assert [(each.key, each.dtype, each.shape) for each in checkpoint.omitted] == [
        ("coo", "sparse_coo", (3, 3)),
        ("csr", "sparse_csr", (2, 2)),
        ("quantized", "qint8", (4,)),
        ("wide", "complex128", (5,)),
        ("meta", "float32 without values", (6,)),
    ]
    assert list(checkpoint.nested()) == ["w"]


# Python 2 and PyTorch 0.3 cannot be installed, so these files are spelled out. PyTorch still loads them.


def old_text(text):
    data = text if isinstance(text, bytes) else text.encode()
    return pickle.BINSTRING + struct.pack("<i", len(data)) + data


def group(*items):
    return pickle.MARK + b"".join(items) + pickle.TUPLE


def numbers(*values):
    return b"".join(b"I%d\n" % value for value in values)


def call(function, *arguments):
    return b"c%s\n%s\n" % tuple(function.encode().rsplit(b".", 1)) + group(*arguments) + pickle.REDUCE


def old_tensor(offset=0, part=pickle.NONE):
    kind = b"ctorch.cuda\n%s\n" % STORAGES["float32"].encode()
    storage = group(old_text("storage"), kind, old_text("94"), old_text("cuda:0"), numbers(8), part) + pickle.BINPERSID
    return storage, numbers(offset), group(numbers(2, 2)), group(numbers(1, 2))


def old_file(folder, entries):
    pairs = b"".join(b"](" + old_text(key) + value + b"e" for key, value in entries.items())
    start = b"".join(pickle.dumps(each, 2) for each in (0x1950A86A20F9469CFC6C, 1001, {"little_endian": True}))
    content = b"\x80\x02" + call("collections.OrderedDict", b"](" + pairs + b"e") + b"."
    data = struct.pack("<q", 8) + np.arange(8, dtype="<f4").tobytes()
    (folder / "old.pth").write_bytes(start + content + b"\x80\x02]" + old_text("94") + b"a." + data)
    return folder / "old.pth"


def test_written_by_python_2_on_a_gpu_before_0_4(tmp_path):
    tensor = call("torch._utils._rebuild_tensor", *old_tensor(1))
    entries = {
        "tensor": tensor,
        "range of a storage": call("torch._utils._rebuild_tensor", *old_tensor(1, group(old_text("9"), numbers(2, 6)))),
        "by its class": call("torch.FloatTensor") + group(*old_tensor(2)) + pickle.BUILD,
        "parameter": call("torch.nn.parameter.Parameter") + group(tensor, b"NN\x88\x89") + pickle.BUILD,
        "parameter of 0.4.0": call("torch.nn.parameter.Parameter", tensor, b"\x88"),
        "größe": tensor,
    }
    path = old_file(tmp_path, entries)
    assert_same(lone_tensors(path), torch.load(path, "cpu", weights_only=False))
    assert open_checkpoint(path).globals == ()


@pytest.mark.parametrize("values", [[1.5, -2.0], [2.0] * 2, [-1.5] * 999], ids=["bytes", "like text", "long"])
def test_numpy_arrays_of_python_2(tmp_path, values):
    dtype = call("numpy.dtype", old_text("f4"), numbers(0, 1)) + group(numbers(3), old_text("<"), b"NNN") + b"b"
    state = group(numbers(1), group(numbers(len(values))), dtype, b"\x89", old_text(np.float32(values).tobytes()))
    array = call("numpy.core.multiarray._reconstruct", b"cnumpy\nndarray\n", group(numbers(0)), old_text("b"))
    path = old_file(tmp_path, {"a": array + state + b"b", "w": call("torch._utils._rebuild_tensor", *old_tensor())})
    assert lone_tensors(path)["a"].read().tolist() == values


def test_numpy_values(tmp_path):
    extras = {"score": np.float32(0.5), "names": np.array(["a", "bc"]), "any": np.array([{"x": 1}])}
    checkpoint = open_checkpoint(saved(tmp_path, {"model": {"w": torch.ones(2)}, "means": np.arange(999.0), **extras}))
    found = plain(checkpoint.nested())
    assert (found["score"], type(found["score"])) == (0.5, np.float32)
    assert found["names"].read().tolist() == ["a", "bc"]
    assert found["means"].read().tolist() == list(range(999))
    assert found["any"][-1] == [{"x": 1}]


def test_a_file_written_to_a_stream_under_any_name(tmp_path):
    torch.save({"w": torch.ones(2)}, stream := io.BytesIO())
    (tmp_path / "model.zip").write_bytes(stream.getvalue())
    assert ckpttool.inspect(tmp_path / "model.zip").format == "pytorch"


class Table(dict):
    pass


class Rows(list):
    pass


class Pair(tuple):
    pass


def with_attributes(container, **attributes):
    vars(container).update(attributes)
    return container


def test_an_object_keeps_its_attributes_beside_its_items(tmp_path):
    one, two = torch.ones(1), torch.full((2,), 2.0)
    objects = {
        "table": with_attributes(Table(w=one), w=one, scale=two, note="a", _frozen=False, _cache=[two]),
        "rows": with_attributes(Rows([one]), scale=two),
        "pair": with_attributes(Pair([one]), scale=two),
        "bare": with_attributes(Rows([3]), _frozen=False),
    }
    found = plain(open_checkpoint(saved(tmp_path, objects)).nested())
    assert list(found["table"]) == ["w", "scale", "note", "_cache"]
    assert (found["table"]["note"], found["bare"]) == ("a", [3])
    ones = [found["table"]["w"], found["rows"]["items"][0], found["pair"]["arguments"][0]]
    twos = [found["table"]["_cache"][0], *(found[name]["scale"] for name in ("table", "rows", "pair"))]
    assert [tensor.read().tolist() for tensor in ones + twos] == [[1]] * 3 + [[2, 2]] * 4


def test_a_tensor_in_an_attribute_of_a_state_dict_is_named_as_left_out(tmp_path):
    state = with_attributes(nn.Linear(2, 2).state_dict(), scale=torch.ones(3))
    checkpoint = open_checkpoint(saved(tmp_path, state))
    assert [(each.key, each.dtype, each.shape) for each in checkpoint.omitted] == [
        ("scale", "float32 in an attribute", (3,))
    ]
    assert list(plain(checkpoint.nested())) == ["weight", "bias"]
