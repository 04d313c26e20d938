"""Keras writes each model, and loads it again as the oracle."""

import json
import os
import shutil
import subprocess
import sys
import zipfile

import h5py
import keras
import numpy as np
import pytest
from keras import layers
from safetensors.numpy import load_file

from ckpttool import DamageError, open_checkpoint
from tests.helpers import exact
from tests.paths import REFERENCE

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
FORMS = ["m.keras", "m.weights.h5", "m.h5"]
STORED = REFERENCE / "keras"


def save(model, path):
    (model.save_weights if path.name.endswith(".weights.h5") else model.save)(path)
    return path


def randomise(variables, seed=0):
    random = np.random.default_rng(seed)
    for variable in variables:
        variable.assign(random.uniform(1, 9, variable.shape).astype(variable.dtype))


def bits(arrays):
    return {key: exact(np.asarray(array)) for key, array in arrays.items()}


def values(path, part="weights"):
    return bits({key: tensor.read() for key, tensor in open_checkpoint(path).parts[part].tensors.items()})


def findings(ckpt, path, code):
    return json.loads(ckpt("verify", path, "--json", code=code).out)["findings"]


def network():
    """Return a model with nested models, layers that have layers, and layers that leave variables out."""
    inner = keras.Sequential([keras.Input((4, 3)), layers.Conv1D(3, 1, name="mix")], name="inner")
    block = keras.Sequential([keras.Input((4, 3)), inner, layers.BatchNormalization(name="norm")], name="block")
    words = keras.Input((4,), dtype="int32")
    x = block(layers.Embedding(5, 3, name="words")(words))
    x = layers.SeparableConv1D(3, 1, name="separable")(layers.Dropout(0.1)(x))
    x = layers.BatchNormalization(scale=False, center=False, name="bare")(x)
    x = layers.MultiHeadAttention(1, 3, name="attention")(x, x)
    x = layers.GRU(2, name="gru")(layers.LayerNormalization(name="layer_norm")(x))
    for number in range(11):
        x = layers.Dense(2, use_bias=number != 3, name=f"d{10 - number}")(x)
    return keras.Model(words, layers.PReLU(name="prelu")(x))


def by_key(layer, scope=""):
    """Return a model's weights under the names of their layers."""
    found = {
        scope + variable.name: variable for variable in layer._trainable_variables + layer._non_trainable_variables
    }
    for inner in layer._flatten_layers(include_self=False, recursive=False):
        found |= by_key(inner, f"{scope}{inner.name}/")
    return found


@pytest.fixture(scope="module")
def trained():
    model = network()
    model.compile(keras.optimizers.Adam(use_ema=True), "mse")
    model.optimizer.build(model.trainable_weights)
    randomise([*model.weights, *model.optimizer.variables])
    model.optimizer.iterations.assign(37)
    return model


@pytest.fixture(scope="module")
def saved(trained, tmp_path_factory):
    """The folder with that model in each form."""
    folder = tmp_path_factory.mktemp("keras")
    for form in FORMS:
        save(trained, folder / form)
    return folder


@pytest.mark.parametrize("form", FORMS)
def test_every_tensor_is_what_keras_loads(ckpt, tmp_path, trained, saved, form):
    path = saved / form
    loaded = network()
    loaded.load_weights(path)
    expected = {key: variable.numpy() for key, variable in by_key(loaded).items()}
    assert "block/inner/mix/kernel" in expected
    assert values(path) == bits(expected)
    state = bits({number: variable.numpy() for number, variable in enumerate(trained.optimizer.variables)})
    assert list(values(path, "optimizer").values()) == list(state.values())

    document = json.loads(ckpt("inspect", path, "--json").out)
    assert (document["format"], document["iteration"]) == ("keras", 37)
    assert document["parameters"] == loaded.count_params()
    assert (document["parts"][1]["role"], document["parts"][1]["optimizer"]) == ("optimizer", "adam")
    assert findings(ckpt, path, 0) == []
    ckpt("convert", path, tmp_path / "m.safetensors", "--no-optimizer")
    assert bits(load_file(tmp_path / "m.safetensors")) == bits(expected)


def test_the_older_form_names_the_weight_of_each_slot(trained, saved):
    state = open_checkpoint(saved / "m.h5").parts["optimizer"]
    optimizer = trained.optimizer
    keys = {id(variable): key for key, variable in by_key(trained).items()}
    lists = {"momentum": optimizer._momentums, "average": optimizer._model_variables_moving_average}
    for slot, variables in lists.items():
        for weight, variable in zip(trained.trainable_weights, variables, strict=True):
            key = f"optimizer/{keys[id(weight)]}/{slot}"
            assert state.roles[key].owner == keys[id(weight)]
            assert state.roles[key].kind == ("ema" if slot == "average" else "slot")
            assert state.tensors[key].read().tobytes() == variable.numpy().tobytes()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64"])
def test_other_dtypes(tmp_path, form, dtype):
    model = keras.Sequential([keras.Input((3,)), layer := layers.Dense(2, dtype=dtype, name="out")])
    randomise(model.weights)
    expected = bits({"out/kernel": layer.kernel.numpy(), "out/bias": layer.bias.numpy()})
    assert values(save(model, tmp_path / form)) == expected


def test_a_quantized_layer_keeps_positions_for_names(tmp_path):
    model = keras.Sequential([keras.Input((3,)), layer := layers.Dense(2, use_bias=False, name="out")])
    model.quantize("int8")
    expected = bits({"out/0": layer._kernel.numpy(), "out/1": layer.kernel_scale.numpy()})
    assert values(save(model, tmp_path / "m.keras")) == expected


def test_a_subclass_with_two_optimizers_and_a_repeated_name(tmp_path):
    class Pair(keras.Model):
        def __init__(self):
            super().__init__()
            self.first, self.fork = layers.Dense(2, name="same"), layers.Dense(2, name="same")
            self.heads = [layers.Dense(1, name="head")]
            self.d_optimizer = keras.optimizers.SGD(keras.optimizers.schedules.CosineDecay(1.0, 9), momentum=0.9)
            self.g_optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.RMSprop())

        def call(self, x):
            return self.heads[0](self.fork(self.first(x)))

    model = Pair()
    model(np.ones((1, 2)))
    model.d_optimizer.build(model.first.weights)
    model.g_optimizer.build(model.fork.weights)
    model.g_optimizer.inner_optimizer.iterations.assign(5)
    checkpoint = open_checkpoint(path := save(model, tmp_path / "m.weights.h5"))
    assert (checkpoint.parameters, checkpoint.iteration) == (model.count_params(), 5)
    assert {role.rule for role in checkpoint.parts["optimizer"].roles.values()} == {"sgd", "rmsprop", None}
    assert "d_optimizer/learning_rate" not in checkpoint.parts["optimizer"].tensors
    paths = ["first/vars/0", "first/vars/1", "head/kernel", "head/bias", "fork/vars/0", "fork/vars/1"]
    weights = [*model.first.get_weights(), *model.heads[0].get_weights(), *model.fork.get_weights()]
    assert values(path) == bits(dict(zip(paths, weights, strict=True)))


def rewrite(source, target, rename=str, **storage):
    """Copy a .keras file with other group names and storage, and without the names that Keras adds since 3.6."""
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED) as new:
        with (
            h5py.File(old.open("model.weights.h5")) as file,
            h5py.File(inner := target.with_name("inner"), "w") as copy,
        ):

            def visit(path, node):
                if isinstance(node, h5py.Dataset):
                    owner, _, position = path.rpartition("/vars/")
                    options = storage if node.shape else {}
                    copy.create_dataset(f"{rename(owner)}/vars/{position}", data=node[()], **options)

            file.visititems(visit)
        new.write(inner, "model.weights.h5")
        new.writestr("config.json", old.read("config.json"))
    return target


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"rename": lambda path: path.replace("/", "\\")},
        {"rename": lambda path: path.replace("layers", "_layer_checkpoint_dependencies")},
        {"compression": "gzip", "shuffle": True, "fletcher32": True},
        {"dtype": ">f4"},
    ],
    ids=["plain", "windows", "keras-2.13", "compressed", "big-endian"],
)
def test_without_names_in_the_weights_the_config_has_them(tmp_path, saved, changes):
    path = saved / "m.keras"
    # The config does not name the layers inside a layer, which keep the names of their attributes.
    renames = {"gru_cell": "cell", "attention_output": "output_dense"}
    renames |= {name: f"{name}_dense" for name in ("query", "key", "value")}
    expected = {
        "/".join(renames.get(step, step) for step in key.split("/")): each for key, each in values(path).items()
    }
    assert values(rewrite(path, tmp_path / "old.keras", **changes)) == expected


def test_a_folder_of_keras_files_is_not_taken_for_one_of_them(ckpt, tmp_path, saved):
    shutil.copy(saved / "m.weights.h5", tmp_path / "model.weights.h5")
    shutil.copy(saved / "m.keras", tmp_path)
    assert "name it" in ckpt("inspect", tmp_path, code=2).err


def test_a_model_saved_as_a_folder(tmp_path, trained, saved):
    trained.save(tmp_path / "folder", zipped=False)
    assert list(values(tmp_path / "folder").items()) == list(values(saved / "m.keras").items())


def test_the_stored_files_hold_one_model(ckpt):
    expected = values(STORED / "model.keras")
    assert list(expected)[1:3] == ["hidden/bias", "norm/gamma"]
    for name in ("from-windows.keras", "model.weights.h5", "model.h5"):
        assert values(STORED / name) == expected
    ckpt("diff", STORED / "model.keras", STORED / "from-windows.keras")


@pytest.mark.parametrize(
    "names", [("Adam/iter:0", "training/Adam/a/b_1/kernel/m:0"), ("iteration:0", "Adam/m/a/b_1/kernel:0")]
)
def test_the_names_of_keras_2(tmp_path, names):
    with h5py.File(path := tmp_path / "m.hdf5", "w") as file:
        file.attrs["layer_names0"], file.attrs["layer_names1"] = np.array([b"a/b"]), np.array([b"vgg"])
        lists = {"a/b": ["a/b_1/kernel:0"], "vgg": ["conv/kernel:0", "words"], "optimizer_weights": names}
        for group, listed in lists.items():
            file.create_group(group).attrs["weight_names"] = np.array(listed, "S")
            for name in listed:
                file[group][name] = 7 if "iter" in name else b"text" if name == "words" else np.ones((2, 2))
    checkpoint = open_checkpoint(path)
    assert (list(checkpoint.parts["weights"].tensors), checkpoint.iteration) == (["a/b/kernel", "vgg/conv/kernel"], 7)
    role = checkpoint.parts["optimizer"].roles["optimizer/a/b/kernel/m"]
    assert (role.owner, role.slot, role.rule) == ("a/b/kernel", "m", "adam")
    assert list(map(str, checkpoint.omitted)) == ["vgg/words (string)"]


@pytest.mark.parametrize("form", ["m.keras", "m.h5"])
def test_a_lambda_layer_is_warned_of(ckpt, tmp_path, form):
    inner = keras.Sequential([keras.Input((2,)), layers.Lambda(lambda x: x * 2, name="twice")])
    path = save(keras.Sequential([keras.Input((2,)), inner, layers.Dense(1)]), tmp_path / form)
    [finding] = findings(ckpt, path, 0)
    assert (finding["severity"], finding["code"]) == ("warning", "lambda-layer")
    assert "in twice" in finding["message"]
    assert "in twice" in ckpt("inspect", path).err
    ckpt("convert", path, tmp_path / "m.safetensors")
    assert findings(ckpt, tmp_path / "m.safetensors", 0) == []


@pytest.mark.parametrize("name", ["model.keras", "model.weights.h5", "model.h5"])
def test_a_cut_file(ckpt, tmp_path, name):
    data = (STORED / name).read_bytes()
    for length in (6, len(data) - 1):
        (tmp_path / name).write_bytes(data[:length])
        assert [finding["code"] for finding in findings(ckpt, tmp_path / name, 1)] == ["truncated"]


def test_a_wrong_crc_is_found_in_any_tensor(ckpt, tmp_path):
    model = keras.Sequential([keras.Input((500,)), layer := layers.Dense(500), layers.Dense(1)])
    data = save(model, path := tmp_path / "m.keras").read_bytes()
    path.write_bytes(data.replace(layer.kernel.numpy()[300].tobytes(), np.ones(500, "f4").tobytes()))
    ckpt("inspect", path)
    assert {finding["code"] for finding in findings(ckpt, path, 1)} == {"checksum"}
    assert "checksum" in ckpt("convert", path, tmp_path / "m.safetensors", code=2).err
    assert not (tmp_path / "m.safetensors").exists()


@pytest.mark.parametrize("text", [b"TREE", b"Sequential", b"vocabulary"], ids=["structure", "config", "asset"])
def test_a_wrong_crc_is_found_beside_the_tensors(ckpt, tmp_path, text):
    with zipfile.ZipFile(path := shutil.copyfile(STORED / "model.keras", tmp_path / "m.keras"), "a") as archive:
        archive.writestr("assets/words.txt", "vocabulary")
    path.write_bytes(path.read_bytes().replace(text, text.swapcase()))
    assert [finding["code"] for finding in findings(ckpt, path, 1)] == ["checksum"]


@pytest.mark.parametrize(
    ("harm", "code", "cause"),
    [
        (lambda file: file.pop("model_weights/out/sequential/out/bias"), "malformed", "lists the variable"),
        (lambda file: file.pop("model_weights/out"), "malformed", "lists the layer"),
        (lambda file: file.attrs.modify("model_config", "{"), "malformed", "model_config cannot be read"),
        (lambda file: file.pop("model_weights"), "not-a-checkpoint", "an HDF5 file, but"),
    ],
)
def test_a_file_that_lacks_something(ckpt, tmp_path, harm, code, cause):
    with h5py.File(path := shutil.copyfile(STORED / "model.h5", tmp_path / "m.h5"), "a") as file:
        harm(file)
    [finding] = findings(ckpt, path, 1)
    assert (finding["code"], cause in finding["message"]) == (code, True)


def test_a_file_that_changes_is_not_mixed(tmp_path):
    tensor = open_checkpoint(path := shutil.copyfile(STORED / "model.h5", tmp_path / "m.h5")).parts["weights"]
    os.utime(path, (1, 1))
    with pytest.raises(DamageError, match="changed"):
        tensor.tensors["out/bias"].read()


def test_reading_imports_no_framework():
    script = f"""
import sys, ckpttool
for path in {[str(STORED / "model.keras"), str(REFERENCE / "exports" / "amp.dfm")]}:
    assert ckpttool.verify(path).ok
assert not {{"tensorflow", "keras", "torch", "h5py", "onnx"}} & sys.modules.keys()
"""
    done = subprocess.run([sys.executable, "-X", "dev", "-c", script], capture_output=True, check=False)
    assert (done.returncode, done.stderr) == (0, b"")
