"""`ckpt export`: its sources, users' own families, and what it refuses."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import ckpttool
from ckpttool.nn import ops
from tests import damage
from tests.export.running import run, session_of
from tests.helpers import editing, tree
from tests.own.conftest import own_folder  # noqa: F401
from tests.paths import ROOT

OWN = """
import ckpttool as ckpt
from ckpttool import nn
from ckpttool.nn import ops, tf

class Net(nn.Module):
    def build(self):
        self.conv = nn.Conv2D(1, 2, 3, strides=2)
        yield
        [(_, height, width, channels)] = self.conv.output_shapes((None, 4, 4, 1))
        self.head = nn.Dense(height * width * channels, 3)

    def forward(self, x):
        return self.head(ops.reshape(self.conv(x), [x.shape[0], -1]))

class Own(ckpt.Family):
    def build(self):
        self.inputs = {"label": (), "image": (4, 4, 1), "gain": (3,)}
        self.net = self.add(Net(name="net"))
        self.add_phase(self.add_optimizer("opt", self.net, rule="adam", ema_decay=0.5), self.objective)

    def objective(self, inputs, random):
        loss = ops.cross_entropy(self.net(inputs["image"]), inputs["label"])
        return ckpt.Objective(loss, {"loss": loss})

    def predict(self, inputs):
        logits = self.net(inputs["image"]) * inputs["gain"]
        return {"logits": logits, "class": ops.argmax(logits)}
"""
IMAGES, GAINS = (np.random.default_rng(0).random(shape, "f4") for shape in [(5, 4, 4, 1), (5, 3)])


@pytest.fixture
def own(on_torch):
    """Make a model of the family `OWN`, and return a function that rewrites the family's code."""
    Path("first.py").write_text(OWN)
    ckpttool.init("first:Own", "own", seed=1)

    def changed(*replacements):
        source = OWN
        for old, new in replacements:
            assert old in source
            source = source.replace(old, new)
        Path("changed.py").write_text(source)
        return "changed.py:Own"

    return changed


def refusal(ckpt, *arguments):
    """Return the message of an export that is refused and changes nothing."""
    before = {path: data for path, data in tree(Path()).items() if "__pycache__" not in path.parts}
    message = " ".join(ckpt("export", *arguments, code=2).err.split())
    assert {path: data for path, data in tree(Path()).items() if "__pycache__" not in path.parts} == before
    return message


def test_it_reports_the_file_and_changes_no_source(ckpt, copy_of):
    before = tree(model := copy_of("amp"))
    assert json.loads(ckpt("export", model, "m.dfm", "--json").out) == {
        "path": "m.dfm",
        "bytes": Path("m.dfm").stat().st_size,
        "inputs": [{"name": "in_face:0", "shape": ["N", 64, 64, 3]}, {"name": "morph_value:0", "shape": [1]}],
        "outputs": [
            {"name": "out_face_mask:0", "shape": ["N", 64, 64, 1]},
            {"name": "out_celeb_face:0", "shape": ["N", 64, 64, 3]},
            {"name": "out_celeb_face_mask:0", "shape": ["N", 64, 64, 1]},
        ],
    }
    assert "output out_celeb_face:0 N × 64 × 64 × 3" in " ".join(ckpt("export", model, "m.onnx").out.split())
    assert tree(model) == before


def test_inspect_and_verify_read_the_file(ckpt, model):
    ckpt("export", model, "m.dfm")
    assert "SAEHD liae-ud 64 px" in ckpt("inspect", "m.dfm").out
    ckpt("verify", "m.dfm")
    [part], stored = ckpttool.open_checkpoint("m.dfm").parts.values(), ckpttool.open_checkpoint(model).parts["decoder"]
    kernel = part.tensors[f"decoder/{damage.KERNEL}"].read()
    np.testing.assert_array_equal(kernel.transpose(2, 3, 1, 0), stored.tensors[damage.KERNEL].read())


def test_every_place_gives_the_same_bytes_without_optimizer_or_discriminator(ckpt, copy_of):
    model = copy_of("saehd-df-gan")
    expected = ckpttool.export(model, "expected.dfm").path.read_bytes()
    ckpt("snapshot", model)
    ckpt("convert", model, "weights.safetensors", "--no-optimizer")
    ckpt("convert", model, "shards/m.safetensors", "--max-shard-size", "200KB")
    archive = shutil.make_archive("archive", "zip", copy_of("saehd-df-gan", "zipped"))
    for pattern in "*_opt.npy", "*_GAN.npy":
        for file in (model.parent / "zipped").glob(pattern):
            file.unlink()
    for source in f"{model}@s1", "weights.safetensors", "shards", archive, "zipped":
        assert ckpttool.export(source, "m.dfm", force=True).path.read_bytes() == expected


def test_a_model_that_is_stored_in_float16_gives_the_same_half_size_file(ckpt, model):
    ckpt("convert", model, "half.safetensors", "--dtype", "float16")
    ckpt("export", model, "a.dfm", "--dtype", "float16")
    ckpt("export", "half.safetensors", "b.dfm", "--dtype", "float16")
    assert Path("a.dfm").read_bytes() == Path("b.dfm").read_bytes()


def test_it_imports_no_engine(model, own):
    script = f"""
import sys
sys.path.insert(0, {str(ROOT)!r})
from ckpttool.cli import main
assert not main(["export", {str(model)!r}, "m.dfm"], standalone_mode=False)
assert not main(["export", "own", "m.onnx", "--family", "first:Own"], standalone_mode=False)
assert not {{"tensorflow", "torch", "cv2", "onnx"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)


def flip_a_saved_bit(model):
    damage.saved_by_ckpt(model)
    path = damage.file_of(model, "decoder")
    damage.flip_a_bit(path, ckpttool.open_checkpoint(model).parts["decoder"].tensors[damage.KERNEL].read())


@pytest.mark.parametrize(
    ("harm", "cause"),
    [
        (lambda model: damage.poison(damage.file_of(model, "decoder"), damage.KERNEL), f"{damage.KERNEL} holds NaN"),
        (lambda model: damage.cut(damage.file_of(model, "encoder")), "encoder.npy"),
        (lambda model: damage.lose_a_block(damage.file_of(model, "decoder")), "bytes of zeros in a row"),
        (lambda model: damage.file_of(model, "inter_B").unlink(), "the part inter_B is missing"),
        (lambda model: next(model.glob("*_data.dat")).unlink(), "data.dat"),
        (flip_a_saved_bit, "has changed since it was saved"),
    ],
)
def test_a_damaged_model_is_not_exported(ckpt, model, harm, cause):
    harm(model)
    Path("m.dfm").write_text("earlier")
    assert cause in refusal(ckpt, model, "m.dfm", "--force")


def test_an_overflow_of_float16_is_refused_by_name(ckpt, model):
    with editing(damage.file_of(model, "decoder")) as tensors:
        tensors[damage.KERNEL].flat[5] = 70_000
    message = refusal(ckpt, model, "m.dfm", "--dtype", "float16")
    assert (
        f"decoder/{damage.KERNEL} holds 70000, which overflows float16. Choose a wider type, such as float32" in message
    )
    ckpt("export", model, "m.dfm")


def test_a_file_that_would_be_too_large_is_refused(ckpt, model, monkeypatch):
    monkeypatch.setattr("ckpttool.limits.ONNX_BYTES", 500_000)
    assert "Halve it with --dtype float16" in refusal(ckpt, model, "m.dfm")
    ckpt("export", model, "half.dfm", "--dtype", "float16")
    monkeypatch.setattr("ckpttool.limits.ONNX_BYTES", 100_000)
    assert "Even with --dtype float16" in refusal(ckpt, model, "m.dfm")


def test_bad_sources_and_destinations(ckpt, model):
    ckpt("export", model, "m.dfm")
    assert "already exists" in refusal(ckpt, model, "m.dfm")
    assert "ends in .dfm or .onnx" in refusal(ckpt, model, "m.safetensors")
    assert "there is no folder" in refusal(ckpt, model, "absent/m.dfm")
    assert "without a model's options" in refusal(ckpt, damage.file_of(model, "encoder"), "other.dfm")
    ckpt("convert", model, "m.safetensors")
    Path("m.safetensors").rename("renamed.onnx")
    assert "never replaces" in refusal(ckpt, "renamed.onnx", "renamed.onnx", "--force")


def test_an_own_family_exports_its_predict_with_the_inputs_that_it_uses(own):
    done = ckpttool.export("own", "m.onnx", family="first:Own")
    assert done.inputs == {"image": ["N", 4, 4, 1], "gain": ["N", 3]}
    assert done.outputs == {"logits": ["N", 3], "class": ["N"]}
    inputs = {"image": ops.constant(IMAGES), "gain": ops.constant(GAINS)}
    expected = ckpttool.load_model("own", family="first:Own").predict(inputs)
    for found, value in zip(run(session_of(done.path.read_bytes()), IMAGES, GAINS), expected.values(), strict=True):
        np.testing.assert_allclose(found, ops.to_numpy(value), atol=1e-6, strict=True)


def test_the_example_classifier(on_torch):
    ckpttool.init("digits:Digits", "digits", seed=1)
    done, images = ckpttool.export("digits", "m.onnx", family="digits:Digits"), np.resize(IMAGES, (3, 8, 8, 1))
    expected = ckpttool.load_model("digits", family="digits:Digits").predict({"image": ops.constant(images)})
    [found] = run(session_of(done.path.read_bytes()), images)
    np.testing.assert_allclose(found, ops.to_numpy(expected["probabilities"]), atol=1e-6, strict=True)


def test_the_example_gan_draws_new_digits_in_each_run():
    ckpttool.init("digit_gan:DigitGan", "gan", seed=1)
    session = session_of(ckpttool.export("gan", "m.onnx", family="digit_gan:DigitGan").path.read_bytes())
    [first], [second] = (run(session, np.zeros((3, 8, 8, 1), "f4")) for _ in range(2))
    assert first.shape == (3, 8, 8, 1)
    assert len({digit.tobytes() for digit in (*first, *second)}) == 6


def test_a_predict_that_takes_the_averaged_weights_exports_those(own):
    np.savez("data.npz", image=IMAGES, gain=GAINS, label=np.zeros(5))
    ckpttool.Session("own", family="first:Own", data="data.npz", options={"lr": 0.1}).train(steps=2)
    family = own(("        logits = ", "        with self.averaged():\n            logits = "))
    [found, _] = run(session_of(ckpttool.export("own", "m.onnx", family=family).path.read_bytes()), IMAGES, GAINS)
    model = ckpttool.load_model("own", family="first:Own")
    with model.averaged():
        np.testing.assert_allclose(found, model.net.run(IMAGES) * GAINS, atol=1e-6)
    assert np.abs(found - model.net.run(IMAGES) * GAINS).max() > 1e-2


@pytest.mark.parametrize(
    ("replacements", "reason"),
    [
        ([("ops.argmax", "tf.argmax")], "cannot be exported, because it uses tf.argmax, which only TensorFlow can run"),
        ([("ops, tf", "ops\nimport tensorflow as tf"), ("ops.argmax", "tf.argmax")], "uses `import tensorflow`"),
        ([("def predict", "def other")], "Own has no outputs to export. Give its class a `predict` method"),
        ([('"class":', '"gain":')], "both an input and an output named 'gain'"),
        ([('* inputs["gain"]', '* inputs["image"]')], "do not broadcast (CHANGED, line 27)"),
    ],
)
def test_an_own_family_that_cannot_be_exported_is_told_why(ckpt, own, replacements, reason):
    message = refusal(ckpt, "own", "m.onnx", "--family", own(*replacements))
    assert reason.replace("CHANGED", str(Path("changed.py").resolve())) in message


def test_a_weight_that_predict_reads_as_an_array_has_its_stored_values(own):
    family = own(("ops.argmax(logits)", "self.net.head.weight.read()"))
    [_, found] = run(session_of(ckpttool.export("own", "m.onnx", family=family).path.read_bytes()), IMAGES, GAINS)
    np.testing.assert_array_equal(found, ckpttool.open_checkpoint("own").parts["net"].tensors["head/weight:0"].read())


def test_a_dfm_that_swaps_no_faces_gets_a_warning(ckpt, own):
    assert "DeepFaceLive cannot" in " ".join(ckpt("export", "own", "m.dfm", "--family", "first:Own").err.split())
    assert not ckpt("export", "own", "m.onnx", "--family", "first:Own").err


def test_an_own_family_needs_its_class(ckpt, own):
    assert "--family MODULE:CLASS" in refusal(ckpt, "own", "m.onnx")
