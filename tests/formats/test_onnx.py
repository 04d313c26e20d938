"""The `onnx` package writes the files, and is the oracle."""

import json
import zipfile

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import load_file

from ckpttool import DamageError, open_checkpoint
from tests.helpers import exact
from tests.paths import REFERENCE

EXPORTS = REFERENCE / "exports"
DTYPES = ["bool", "complex64", "bfloat16", "float8_e4m3fn", "float8_e5m2", "float16", "float32", "float64"]
DTYPES += [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]


def value(name, *shape):
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)


def model_of(tensors=(), nodes=(), inputs=(), outputs=(), **more):
    return helper.make_model(helper.make_graph(nodes, "g", inputs, outputs, tensors, **more))


def saved(model, path):
    path.write_bytes(model.SerializeToString())
    return path


def values(path):
    return exact({key: tensor.read() for key, tensor in open_checkpoint(path).parts["weights"].tensors.items()})


def as_onnx_loads(path):
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in onnx.load(path).graph.initializer}


def codes(ckpt, path):
    return [finding["code"] for finding in json.loads(ckpt("verify", path, "--json", code=1).out)["findings"]]


@pytest.mark.parametrize(("name", "kind"), [("amp", "AMP"), ("saehd-df-gan", "SAEHD"), ("saehd-liae-ud", "SAEHD")])
def test_deepfacelabs_exports(ckpt, tmp_path, name, kind):
    graph = onnx.load(path := EXPORTS / f"{name}.dfm").graph
    assert values(path) == exact(as_onnx_loads(path))
    document = json.loads(ckpt("inspect", path, "--json").out)
    assert [document[key] for key in ("format", "kind", "resolution", "opset")] == ["onnx", kind, 64, 12]
    for key, declared in (("inputs", graph.input), ("outputs", graph.output)):
        shapes = [[axis.dim_param or axis.dim_value for axis in each.type.tensor_type.shape.dim] for each in declared]
        assert document[key] == [
            {"name": each.name, "dtype": "float32", "shape": shape}
            for each, shape in zip(declared, shapes, strict=True)
        ]
    screen = " ".join(ckpt("inspect", path).out.split())
    assert f"{kind} 64 px" in screen
    assert "output out_celeb_face:0 float32 [?, 64, 64, 3]" in screen
    assert "healthy" in ckpt("verify", path).out
    ckpt("convert", path, copy := tmp_path / "m.safetensors")
    assert load_file(copy).keys() == {key.removesuffix(":0") for key in as_onnx_loads(path)}
    ckpt("diff", path, copy)


def test_ckpts_own_export(ckpt, model, tmp_path):
    ckpt("export", model, path := tmp_path / "m.dfm", "--dtype", "float16")
    assert values(path) == exact(as_onnx_loads(path))
    assert "SAEHD liae-ud 64 px  onnx\niteration 20," in ckpt("inspect", path).out
    assert "healthy" in ckpt("verify", path).out


def test_the_kind_comes_from_the_names_or_from_ckpts_metadata(ckpt, tmp_path):
    nodes = [helper.make_node("Relu", ["in_face:0"], ["out_mask:0"])]
    model = model_of([], nodes, [value("in_face:0", "N", 256, 256, 3)], [value("out_mask:0", None, 256, 256, -1)])

    def shown(**metadata):
        helper.set_model_props(model, metadata)
        document = json.loads(ckpt("inspect", saved(model, tmp_path / "m.onnx"), "--json").out)
        assert (document["metadata"], document["outputs"][0]["shape"]) == (metadata, [None, 256, 256, None])
        return document["kind"], document["resolution"], document["iteration"]

    assert shown(family="other", iteration="5", labels="x" * 20_000) == ("XSeg", 256, None)
    assert shown(family="Own", iteration="5", ckpt_version="1") == ("Own", 256, 5)
    model.graph.output[0].name = model.graph.node[0].output[0] = "y"
    assert shown() == (None, None, None)


@pytest.mark.parametrize("raw", [True, False])
def test_every_dtype_as_bytes_and_as_a_list(tmp_path, raw):
    random, tensors = np.random.default_rng(0), []
    for dtype in map(np.dtype, DTYPES):
        for shape in ((), (0, 2), (3, 70_000) if dtype == "int64" else (3, 5)):
            array = (
                np.asarray(random.normal(0, 50, shape)).astype(dtype if dtype.kind not in "iu" else "i8").astype(dtype)
            )
            code = helper.np_dtype_to_tensor_dtype(dtype)
            tensors.append(helper.make_tensor(f"{dtype}{shape}", code, shape, array.tobytes() if raw else array, raw))
    path = saved(model_of(tensors), tmp_path / "m.onnx")
    assert values(path) == exact(as_onnx_loads(path))


def test_weights_in_constants_and_branches_and_those_left_out(tmp_path):
    w = np.arange(4, dtype="f4")
    branch = helper.make_graph([helper.make_node("Add", ["w", "c"], ["sum"])], "b", [], [value("sum", 4)])
    branch.initializer.append(numpy_helper.from_array(w + 1, "w"))
    nodes = [
        helper.make_node("Constant", [], ["c"], value=numpy_helper.from_array(w)),
        helper.make_node("Constant", [], ["yes"], value=numpy_helper.from_array(np.array(True))),
        helper.make_node("If", ["yes"], ["y"], then_branch=branch, else_branch=branch),
    ]
    others = [helper.make_tensor("s", TensorProto.STRING, [1], [b"a"]), helper.make_tensor("q", 22, [2], [1, 2])]
    sparse = helper.make_sparse_tensor(numpy_helper.from_array(w, "few"), numpy_helper.from_array(np.arange(4)), [9])
    model = model_of(others, nodes, [value("q", 2)], [value("y", 4)], sparse_initializer=[sparse])
    path = saved(model, tmp_path / "m.onnx")
    assert values(path) == exact({"c": w, "y/else_branch/w": w + 1, "y/then_branch/w": w + 1})
    assert list(map(str, open_checkpoint(path).omitted)) == ["s (string)", "q (int4)", "few (sparse)"]
    assert open_checkpoint(path).signature.inputs == ()


@pytest.fixture
def external(tmp_path):
    (tmp_path / "model").mkdir()
    model = model_of([numpy_helper.from_array(np.full(300, number, "f4"), f"w{number}") for number in (1, 2)])
    onnx.save(model, path := tmp_path / "model" / "m.onnx", save_as_external_data=True, location="m.data")
    return path


def test_external_data_also_in_a_zip_and_in_hugging_faces_cache(ckpt, external, tmp_path):
    expected = exact(as_onnx_loads(external))
    assert values(external) == expected
    with zipfile.ZipFile(tmp_path / "m.zip", "w") as archive:
        for path in external.parent.iterdir():
            archive.write(path, path.name)
    assert values(tmp_path / "m.zip" / "m.onnx") == expected
    (tmp_path / "blobs").mkdir()
    for number, path in enumerate(list(external.parent.iterdir())):
        path.symlink_to(path.rename(tmp_path / "blobs" / str(number)))
    assert values(external) == expected


def test_external_data_that_is_cut_or_gone(ckpt, external):
    data = external.with_name("m.data")
    data.write_bytes(data.read_bytes()[:-1])
    assert codes(ckpt, external) == ["truncated"]
    data.unlink()
    assert codes(ckpt, external) == ["not-a-checkpoint"]


@pytest.mark.parametrize(
    "location", ["../m.data", "..\\m.data", "{folder}/m.data", "C:m.data", "link", "up/m.data", ""]
)
def test_external_data_cannot_lead_out_of_the_folder(ckpt, external, tmp_path, location):
    external.with_name("link").symlink_to(external.with_name("m.data").rename(tmp_path / "m.data"))
    external.with_name("up").symlink_to(tmp_path)
    model = onnx.load(external, load_external_data=False)
    for tensor in model.graph.initializer:
        tensor.external_data[0].value = location.format(folder=tmp_path)
    assert "leads outside its folder" in ckpt("convert", saved(model, external), tmp_path / "m.safetensors", code=2).err


def test_a_file_cut_anywhere(tmp_path):
    data = model_of([numpy_helper.from_array(np.ones(40, "f4"), "w")]).SerializeToString()
    for length in range(3, len(data)):
        (path := tmp_path / f"{length}.dfm").write_bytes(data[:length])
        with pytest.raises(DamageError) as raised:
            open_checkpoint(path)
        assert raised.value.code == "truncated"


@pytest.mark.parametrize(
    ("tensors", "nodes", "code"),
    [
        ([TensorProto(name="w", data_type=1, dims=[2**40], raw_data=bytes(4))], [], "malformed"),
        ([TensorProto(name="w", data_type=1, dims=[-1])], [], "malformed"),
        ([TensorProto(name="w", data_type=7, dims=[2], int64_data=[1, 2, 3])], [], "malformed"),
        ([TensorProto(name="w", data_type=7, dims=[2], int64_data=[999])], [], "malformed"),
        ([TensorProto(name="w", data_type=99)], [], "malformed"),
        ([numpy_helper.from_array(np.ones(1), "w")] * 2, [], "malformed"),
        ([], [helper.make_node("Relu", ["lost"], ["y"])], "malformed"),
        ([numpy_helper.from_array(np.array([np.nan]), "w")], [], "non-finite"),
    ],
)
def test_damage(ckpt, tmp_path, tensors, nodes, code):
    assert codes(ckpt, saved(model_of(tensors, nodes), tmp_path / "m.onnx")) == [code]
