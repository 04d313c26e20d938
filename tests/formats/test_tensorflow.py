import hashlib
import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file

from ckpttool import DamageError, InputError, open_checkpoint, save_checkpoint
from ckpttool.engines.tensorflow.loading import tf
from ckpttool.formats.protobuf import varint
from ckpttool.formats.roles import roles_from_names
from ckpttool.formats.tensorflow.table import expand_snappy, extend_crc, masked
from tests.helpers import exact, tree, unpickle
from tests.paths import REFERENCE

TF1 = REFERENCE / "tf1-checkpoint"
TENSORS = {entry["name"]: entry for entry in json.loads((TF1 / "expected.json").read_text())["tensors"]}
WEIGHTS = {name for name, entry in TENSORS.items() if entry["role"] == "weight"}
NAME_CASES = [c for c in json.loads((REFERENCE / "optimizers.json").read_text())["cases"] if c["kind"] == "tf1_names"]
INDEX, DATA = "model.ckpt-5.index", "model.ckpt-5.data-00000-of-00001"
VALUE = "/.ATTRIBUTES/VARIABLE_VALUE"


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(TF1, tmp_path / "run")


def inspected(ckpt, path, *flags):
    document = json.loads(ckpt("inspect", path, "--json", *flags).out)
    return document, {tensor["key"]: tensor for part in document["parts"] for tensor in part["tensors"]}


def roles_in(tensors):
    return {key: (tensor["role"], tensor.get("of")) for key, tensor in tensors.items()}


@pytest.mark.parametrize("case", NAME_CASES, ids=lambda case: case["id"])
def test_roles_by_name(case):
    roles = roles_from_names({entry["name"]: tuple(entry["shape"]) for entry in case["tensors"]})
    assert {name: (role.kind, role.owner) for name, role in roles.items()} == roles_in(
        {entry["name"]: entry for entry in case["tensors"]}
    )


def test_a_slot_needs_its_weight_in_the_same_shape():
    shapes = {"w": (2,), "w/Adam": (3,), "lost/Adam": (2,), "global_step": (2,), "w/Opt/x": (2,), "w/Opt/x/tm1": ()}
    assert [role.kind for role in roles_from_names(shapes).values()] == [*["weight"] * 4, "ema", "counter"]


@pytest.mark.parametrize("name", ["", "checkpoint", "model.ckpt-5", INDEX, DATA])
def test_every_way_to_name_it(ckpt, name):
    document, tensors = inspected(ckpt, TF1 / name)
    assert (document["format"], document["iteration"], document["options"]) == ("tensorflow", 5, None)
    assert document["parameters"] == sum(np.prod(TENSORS[name]["shape"]) for name in WEIGHTS)
    assert roles_in(tensors) == roles_in(TENSORS)


def test_the_screen(ckpt):
    out = ckpt("inspect", TF1, "--tensors").out
    for fact in ("142 parameters", "adam/adamax, step 5", "averaged weights", "ema of model/conv/W"):
        assert fact in out


def test_conversion_keeps_names_bits_and_roles(ckpt, tmp_path):
    ckpt("convert", TF1, path := tmp_path / "m.safetensors")
    assert {
        name: (array.dtype.name, list(array.shape), hashlib.sha256(array.tobytes()).hexdigest())
        for name, array in load_file(path).items()
    } == {name: (entry["dtype"], entry["shape"], entry["sha256"]) for name, entry in TENSORS.items()}
    assert inspected(ckpt, path)[0]["parts"] == inspected(ckpt, TF1)[0]["parts"]


def test_without_the_optimizer_only_weights_are_left(ckpt, tmp_path):
    ckpt("convert", TF1, tmp_path / "m.safetensors", "--no-optimizer")
    assert "--no-optimizer" in ckpt("convert", TF1, tmp_path / "m.npy", code=2).err
    ckpt("convert", TF1, tmp_path / "m.npy", "--no-optimizer")
    assert unpickle(tmp_path / "m.npy").keys() == WEIGHTS
    assert exact(sorted(unpickle(tmp_path / "m.npy").items())) == exact(
        sorted(load_file(tmp_path / "m.safetensors").items())
    )


@pytest.mark.parametrize(
    "line",
    [
        rb'model_checkpoint_path: "/home/ann/train/\346\250\241 \"a\".ckpt-5"',
        rb'model_checkpoint_path: "C:\\Users\\Ann\\\346\250\241 \"a\".ckpt-5"',
        rb'model_checkpoint_path: "gs://bucket/../\346\250\241 \"a\".ckpt-5"',
        "\ufeffmodel_checkpoint_path:'D:\\new\\train\\模 \"a\".ckpt-5'\r\n".encode(),
        '# model_checkpoint_path: "old"\nmodel_checkpoint_path: "模 \\"a\\".ckpt-5"'.encode(),
    ],
)
def test_a_pointer_from_another_machine(ckpt, run, line):
    for name in (INDEX, DATA):
        shutil.copy(run / name, run / name.replace("model", '模 "a"'))
    (run / "checkpoint").write_bytes(line + b'\nall_model_checkpoint_paths: "model.ckpt-5"\n')
    result = ckpt("inspect", run)
    assert (result.out.partition("  ")[0], result.err) == ('模 "a".ckpt-5', "")


def test_several_saves_and_a_pointer_that_names_none(ckpt, run):
    (run / "checkpoint").write_text('model_checkpoint_path: "gone-9"')
    assert "gone-9, which is not there" in ckpt("inspect", run).err
    for name in (INDEX, DATA):
        shutil.copy(run / name, run / name.replace("-5", "-10"))
    assert "model.ckpt-10, model.ckpt-5" in ckpt("inspect", run, code=2).err
    (run / "checkpoint").unlink()
    assert [each["name"] for each in json.loads(ckpt("inspect", run, "--json").out)["models"]] == [
        "model.ckpt-5",
        "model.ckpt-10",
    ]
    assert "model.ckpt-10" in ckpt("inspect", run, "--model", "model.ckpt-10").out


def flipped(data):
    return data[:99] + bytes([data[99] ^ 1]) + data[100:]


@pytest.mark.parametrize(
    ("name", "change", "code"),
    [
        *((name, None, "not-a-checkpoint") for name in (INDEX, DATA)),
        *((name, lambda data: data[:-9], "truncated") for name in (INDEX, DATA)),
        *((name, lambda data: b"version https://git-lfs", "not-a-checkpoint") for name in (INDEX, DATA)),
        (INDEX, lambda data: bytes(len(data)), "zero-filled"),
        (INDEX, flipped, "malformed"),
        (DATA, flipped, "checksum"),
        ("checkpoint", lambda data: b"", "malformed"),
    ],
)
def test_damage_is_named(run, tmp_path, name, change, code):
    (run / name).write_bytes(change((run / name).read_bytes())) if change else (run / name).unlink()
    before = tree(tmp_path)
    with pytest.raises(DamageError) as caught:
        save_checkpoint(open_checkpoint(run), tmp_path / "m.safetensors")
    assert (caught.value.path, caught.value.code) == (run / name, code)
    assert tree(tmp_path) == before


@given(changes=st.dictionaries(st.integers(0, 1000), st.integers(0, 255), min_size=1, max_size=3))
def test_any_entries_are_read_or_refused(tmp_path_factory, changes):
    folder = shutil.copytree(TF1, tmp_path_factory.mktemp("any") / "run")
    data = bytearray((folder / INDEX).read_bytes())
    size = varint(data, len(data) - 48)[0] - 4  # the one block of entries, less its CRC
    for place, byte in changes.items():
        data[place % size] = byte
    data[size : size + 4] = masked(extend_crc(0, bytes(data[:size]))).to_bytes(4, "little")
    (folder / INDEX).write_bytes(data)
    try:
        save_checkpoint(open_checkpoint(folder), folder / "m.safetensors")
    except InputError:
        assert not (folder / "m.safetensors").exists()
    else:
        assert load_file(folder / "m.safetensors")


def test_snappy():
    literal, overlapping_copy, far_copy = b"\xf0\x45" + bytes(range(70)), b"\x0d\x02", b"\x0a\x4d\x00"
    assert expand_snappy(b"\x50" + literal + overlapping_copy + far_copy) == bytes(range(70)) + b"DEDEDED\0\1\2"


@pytest.mark.parametrize("distance", [0, 3])
def test_snappy_copies_only_from_what_it_has_written(distance):
    with pytest.raises(ValueError, match="before its start"):
        expand_snappy(b"\x06" + b"\x04ab" + bytes([1, distance]))


def assert_converts_as_tensorflow_reads(ckpt, prefix, target, left_out):
    done = ckpt("convert", prefix, target, "--json")
    assert {each["key"] for each in json.loads(done.out)["omitted"]} == left_out
    assert all(name in done.err for name in left_out)
    reader = tf.train.load_checkpoint(str(prefix))
    expected = {
        name: np.asarray(reader.get_tensor(name)) for name in reader.get_variable_to_shape_map().keys() - left_out
    }
    assert exact(sorted(load_file(target).items())) == exact(sorted(expected.items()))


def test_dtypes_slices_and_many_shards(ckpt, tmp_path):
    values = tf.reshape(tf.range(600_000.0), (20_000, 30))
    types = ["bfloat16", "half", "double", "bool", "int8", "uint16", "uint64", "complex64", "complex128"]
    plain = {name: tf.cast(values[:2], name) for name in types} | {"words": ["a", "b"], "empty": values[:0]}
    plain |= {f"{'long/' * 200}{number}": [number] for number in range(1000, 1100)}
    tf.raw_ops.SaveV2(
        prefix=f"{tmp_path}/a",
        tensor_names=list(plain),
        shape_and_slices=[""] * len(plain),
        tensors=list(plain.values()),
    )
    slices = {"20000 30 0,100:-": values[:100], "20000 30 100,19900:0,7": values[100:, :7]}
    slices["20000 30 100,19900:7,23"] = values[100:, 7:]
    tf.raw_ops.SaveV2(
        prefix=f"{tmp_path}/b", tensor_names=["cut"] * 3, shape_and_slices=list(slices), tensors=list(slices.values())
    )
    tf.raw_ops.MergeV2Checkpoints(
        checkpoint_prefixes=[f"{tmp_path}/a", f"{tmp_path}/b"],
        destination_prefix=f"{tmp_path}/all",
        delete_old_dirs=False,
    )
    assert_converts_as_tensorflow_reads(ckpt, tmp_path / "all", tmp_path / "m.safetensors", {"words", "complex128"})
    assert "words (string)" in ckpt("inspect", tmp_path / "all").out

    (tmp_path / "all.data-00001-of-00002").unlink()
    assert (
        "2 shards, and the folder is missing all.data-00001-of-00002" in ckpt("inspect", tmp_path / "all", code=2).err
    )


def assert_roles_by_value(ckpt, tmp_path, prefix, expected):
    """`expected` has a variable, its role and its owner, for all but the counters. Values tell them apart."""
    assert_converts_as_tensorflow_reads(ckpt, prefix, tmp_path / "m.safetensors", {"_CHECKPOINTABLE_OBJECT_GRAPH"})
    stored = load_file(tmp_path / "m.safetensors")

    def key_of(variable):
        [key] = [key for key, value in stored.items() if np.array_equal(value, variable.numpy())]
        return key

    roles = dict.fromkeys((key for key, value in stored.items() if value.shape == ()), ("counter", None))
    roles |= {key_of(variable): (role, None if owner is None else key_of(owner)) for variable, role, owner in expected}
    for path in (prefix, tmp_path / "m.safetensors"):
        document, tensors = inspected(ckpt, path)
        assert roles_in(tensors) == roles
        assert document["parameters"] == sum(each.numpy().size for each, role, _ in expected if role == "weight")
        assert document["parts"][1]["optimizer"] == "adam"


def make_distinct(expected):
    for number, (variable, _, _) in enumerate(expected):
        variable.assign(np.full(variable.shape, number + 0.5, "f4"))


def keras_slots(optimizer, weights):
    lists = [(optimizer._momentums, "slot"), (optimizer._velocities, "slot")]
    lists += [(optimizer._model_variables_moving_average, "ema")] if optimizer.use_ema else []
    return [(slot, role, weight) for slots, role in lists for slot, weight in zip(slots, weights, strict=True)]


@pytest.mark.parametrize("maker", ["keras", "tf.train"])
def test_a_module_with_adam(ckpt, tmp_path, maker):
    module = tf.Module()
    module.w, module.b, module.c = weights = [tf.Variable(tf.ones(shape)) for shape in ((2, 3), 3, 3)]
    weights.reverse()
    optimizer = tf.keras.optimizers.Adam() if maker == "keras" else tf.compat.v1.train.AdamOptimizer()
    optimizer.apply_gradients([(tf.ones_like(weight), weight) for weight in weights])
    expected = [(weight, "weight", None) for weight in weights]
    if maker == "keras":
        expected += keras_slots(optimizer, weights)
    else:
        expected += [(optimizer.get_slot(weight, slot), "slot", weight) for weight in weights for slot in "mv"]
    make_distinct(expected)
    tf.train.Checkpoint(model=module, optimizer=optimizer, epoch=tf.Variable(3)).save(f"{tmp_path}/run/ckpt")
    assert_roles_by_value(ckpt, tmp_path, tmp_path / "run/ckpt-1", expected)


def test_a_keras_model_with_adam(ckpt, tmp_path):
    layers = tf.keras.layers
    model = tf.keras.Sequential([layers.Input((4,)), layers.Dense(3), layers.BatchNormalization(), layers.Dense(3)])
    optimizer = tf.keras.optimizers.Adam(use_ema=True)
    optimizer.apply_gradients([(tf.ones_like(weight), weight) for weight in model.trainable_weights])
    expected = [(weight, "weight", None) for weight in model.weights] + keras_slots(optimizer, model.trainable_weights)
    make_distinct(expected)
    prefix = tf.train.Checkpoint(model=model, optimizer=optimizer).save(f"{tmp_path}/run/ckpt")
    assert_roles_by_value(ckpt, tmp_path, prefix, expected)

    ckpt("convert", tmp_path / "run", tmp_path / "weights.safetensors", "--no-optimizer")
    weights = load_file(tmp_path / "weights.safetensors")
    assert f"optimizer/_trainable_variables/0{VALUE}" in weights
    assert sum(array.size for array in weights.values()) == model.count_params()


def test_the_seed_state_of_an_exported_keras_model_is_no_parameter(tmp_path):
    module = tf.Module()
    module.every = [tf.Variable(tf.ones(3), name="bias"), tf.Variable([1, 2], name="dropout/seed_generator_state")]
    tf.train.Checkpoint(module).write(str(tmp_path / "variables"))
    assert open_checkpoint(tmp_path).parameters == 3


def test_a_saved_model_by_its_folder_or_its_graph(ckpt, tmp_path):
    module = tf.Module()
    module.w = tf.Variable([1.0, 2.0])
    tf.saved_model.save(module, str(tmp_path))
    paths = (tmp_path, tmp_path / "saved_model.pb")
    for path in paths:
        assert open_checkpoint(path).parts["weights"].tensors[f"w{VALUE}"].read().tolist() == [1, 2]
        ckpt("verify", path)
    shutil.rmtree(tmp_path / "variables")
    for path in paths:
        assert "saved_model.pb: this SavedModel has no checkpoint" in ckpt("inspect", path, code=2).err
