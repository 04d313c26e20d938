"""The exports of DeepFaceLab's families, against DeepFaceLab's own files and against ckpt's predictions."""

from itertools import combinations

import numpy as np
import onnx
import pytest

import ckpttool
from ckpttool.families.registry import build, known_family
from ckpttool.nn import ops
from tests.export.running import faces, operators, run, session_of
from tests.helpers import THOROUGH, TINY
from tests.paths import EXPORTS, FOLDERS

pytestmark = pytest.mark.usefixtures("on_torch")

REFERENCES = ["saehd-liae-ud", "saehd-df-gan", "amp"]
MIXES = ["-" + "".join(letters) if letters else "" for count in range(5) for letters in combinations("udtc", count)]
ARCHITECTURES = [kind + mix for kind in ("df", "liae") for mix in MIXES]
SWAP = ["dst_dst_mask", "src_dst", "src_dst_mask"]


@pytest.fixture
def exported(tmp_path):
    return lambda path, **options: ckpttool.export(path, tmp_path / "m.dfm", force=True, **options).path.read_bytes()


def declared(content):
    model = onnx.load_from_string(content)
    return [(each.domain, each.version) for each in model.opset_import], [
        (
            each.name,
            each.type.tensor_type.elem_type,
            [side.dim_value or None for side in each.type.tensor_type.shape.dim],
        )
        for each in (*model.graph.input, *model.graph.output)
    ]


def metadata(content):
    return {each.key: each.value for each in onnx.load_from_string(content).metadata_props}


def feeds(name):
    morphs = [[np.float32([value])] for value in (0, 0.1, 0.25, 0.5, 0.65, 0.99, 1)] if name == "amp" else [[]]
    return [[faces(count, 64), *morph] for count in (1, 3) for morph in morphs]


def assert_close(found, expected, tolerance=2e-5):
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance, strict=True)


def new_model(family, path, options=None):
    """Make a model with larger kernels and random vectors. A fresh one's outputs are all close to a half."""
    random = np.random.default_rng(0)

    def lively(_key, tensor):
        return tensor.map(lambda x: 1.5 * x if len(tensor.shape) > 1 else x + random.random(x.size, "f4") / 10)

    model = build(kind := known_family(family), options := kind.options_type(options or {}).to_store())
    for network in model.networks.values():
        network.init(0)
    parts = {name: network.as_part(name).map(lively) for name, network in model.networks.items()}
    ckpttool.save_checkpoint(ckpttool.Checkpoint(parts, family=kind.name, iteration=1, options=options), path)
    return path


def predicted(path, images, names):
    model = ckpttool.load_model(path)
    outputs = model.predict(dict.fromkeys(model.inputs, ops.constant(images)))
    return [ops.to_numpy(outputs[name]) for name in names]


@pytest.mark.parametrize("name", REFERENCES)
def test_it_matches_deepfacelabs_export(exported, name):
    ours, theirs = exported(FOLDERS / name), (EXPORTS / f"{name}.dfm").read_bytes()
    assert declared(ours) == declared(theirs)
    assert onnx.load_from_string(ours).ir_version == onnx.load_from_string(theirs).ir_version
    our_session, their_session = session_of(ours), session_of(theirs)
    for feed in feeds(name):
        assert_close(run(our_session, *feed), run(their_session, *feed))


@pytest.mark.parametrize("name", REFERENCES)
def test_the_graph_computes_nothing_needless(exported, name):
    ours, theirs = operators(exported(FOLDERS / name)), operators((EXPORTS / f"{name}.dfm").read_bytes())
    is_doubled = name != "saehd-df-gan"  # then four output convolutions become one, whose kernel is transposed once
    assert ours.count("Conv") == theirs.count("Conv") - 3 * is_doubled
    assert ours.count("MatMul") == theirs.count("MatMul")
    assert ours.count("Transpose") == 2 + is_doubled


@pytest.mark.parametrize("name", REFERENCES)
def test_float16_halves_the_weights_and_keeps_the_interface(exported, name):
    whole, half = exported(FOLDERS / name), exported(FOLDERS / name, dtype="float16")
    assert declared(half) == declared(whole)
    graph = onnx.shape_inference.infer_shapes(onnx.load_from_string(half)).graph
    types = {each.name: each.type.tensor_type.elem_type for each in graph.value_info}
    assert {types[node.output[0]] for node in graph.node if node.op_type == "Conv"} == {onnx.TensorProto.FLOAT16}
    assert {each.data_type for each in graph.initializer if ":0" in each.name} == {onnx.TensorProto.FLOAT16}
    assert len(half) < 0.55 * len(whole)
    assert_close(run(session_of(half), *feeds(name)[-1]), run(session_of(whole), *feeds(name)[-1]), 2e-3)


@pytest.mark.parametrize("archi", ARCHITECTURES if THOROUGH else ["df-udtc", "liae", "liae-tc", "df-d"])
def test_every_architecture_matches_the_prediction(exported, tmp_path, archi):
    path = new_model("saehd", tmp_path / "m.safetensors", TINY | {"archi": archi})
    expected = predicted(path, faces(3, 64), SWAP)
    assert min(each.std(0).max() for each in expected) > 2e-4  # the outputs do depend on the face
    assert_close(run(session_of(exported(path)), faces(3, 64)), expected)


def test_quick96_is_exported_as_a_df(exported, tmp_path):
    content = exported(path := new_model("quick96", tmp_path / "m.safetensors"))
    assert declared(content)[1][0] == ("in_face:0", onnx.TensorProto.FLOAT, [None, 96, 96, 3])
    assert metadata(content).items() >= {"family": "Quick96", "architecture": "df-ud", "face_type": "f"}.items()
    assert_close(run(session_of(content), faces(1, 96)), predicted(path, faces(1, 96), SWAP))


@pytest.mark.parametrize("dtype", ["float32", "float16"] if THOROUGH else ["float32"])
def test_xseg(exported, tmp_path, dtype):
    content = exported(path := new_model("xseg", tmp_path / "m.safetensors"), dtype=dtype)
    floats = onnx.TensorProto.FLOAT
    assert declared(content) == (
        [("", 13)],
        [("in_face:0", floats, [None, 256, 256, 3]), ("out_mask:0", floats, [None, 256, 256, 1])],
    )
    assert operators(content).count("Transpose") == 1
    found, expected = run(session_of(content), faces(1, 256)), predicted(path, faces(1, 256), ["mask"])
    assert_close(found, expected, 2e-5 if dtype == "float32" else 2e-2)


def test_the_metadata_describes_the_model_and_names_no_path(exported, model):
    content = exported(model)
    assert metadata(content) == {
        "family": "SAEHD",
        "architecture": "liae-ud",
        "face_type": ckpttool.open_checkpoint(model).options["face_type"],
        "iteration": "20",
        "ckpt_version": ckpttool.__version__,
    }
    assert model.parent.name.encode() + b"/" not in content
    assert b"tiny" not in content
