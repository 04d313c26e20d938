"""`ckpt grow`. benchmarks/growth.py measures how well the grown models learn."""

import json
from dataclasses import replace
from itertools import product

import cv2
import numpy as np
import pytest

import ckpttool
from ckpttool import Tensor, nn
from ckpttool.checkpoint import Table
from ckpttool.nn import ops
from ckpttool.optim.rules import RULES
from tests.editing.models import DF_GAN, arrays, assert_same_bits, belonging_to, state, trained
from tests.helpers import FACE_FLAGS, FACE_PATHS, THOROUGH, TINY, editing, exact, pairs, set_flags, tree

pytestmark = pytest.mark.usefixtures("on_torch")

WIDER = {"ae_dims": 11, "e_dims": 7, "d_dims": 5, "d_mask_dims": 3}  # no multiples, which would hide wrong strides
WIDER_AMP = WIDER | {"inter_dims": 36}
LETTERS = ["".join(chosen) for chosen in product(*(("", letter) for letter in "udtc"))]
ARCHIS = [f"{kind}-{letters}".rstrip("-") for letters in LETTERS for kind in ("df", "liae")]


def lively(path, family="saehd", **options):
    """Save a model whose outputs depend strongly on every weight, unlike those of a fresh one."""
    rng = np.random.default_rng(0)

    def random(part, key, tensor):
        if part.role == "optimizer":
            return tensor
        spread = np.prod(tensor.shape[:-1]) ** -0.5 if len(tensor.shape) > 1 else 0.1
        return Tensor.of(rng.normal(0, spread, tensor.shape).astype("f4"))

    own = {"inter_dims": 12} if family == "amp" else {}
    fresh = ckpttool.init(family, path, name="tiny", options=TINY | own | options, seed=1)
    ckpttool.save_checkpoint(fresh.map(random), path, force=True)
    return path


class AllFromSrc(nn.Randomness):
    """AMP reconstructs src from randomly chosen channels, and the choice depends on their number."""

    def subset_mask(self, purpose, shape, count):
        return ops.constant(np.ones(shape, bool))


def predictions(path, morph=None):
    model = ckpttool.load_model(path)
    if morph is not None:
        model.options.values["morph_value"] = morph
    faces = np.random.default_rng(1).random((2, 2, 4, 4, 3), "f4").repeat(16, 2).repeat(16, 3)
    inputs = {"warped_src": ops.constant(faces[0]), "warped_dst": ops.constant(faces[1])}
    outputs = model.predict(inputs, AllFromSrc(0, 0)) if model.name == "AMP" else model.predict(inputs)
    return np.concatenate([ops.to_numpy(value) for value in outputs.values()], -1)


def distance(a, b):
    return np.abs(a - b).max()


def assert_predicts_alike(source, result, morph=None):
    expected = predictions(source, morph)
    assert distance(*expected) > 2e-3, "the outputs hardly depend on the input, so anything would pass"
    assert distance(predictions(result, morph), expected) < 2e-5


def layout(folder, stem="tiny_SAEHD"):
    return [(name, value.shape, value.dtype) for name, value in arrays(folder, stem).items()]


@pytest.mark.parametrize("archi", ARCHIS if THOROUGH else ["df", "liae-ud", "df-udt", "liae-utc"])
def test_a_wider_model_predicts_as_its_source(archi, tmp_path):
    source = lively(tmp_path / "source", archi=archi)
    assert ckpttool.grow(source, tmp_path / "wide", options=WIDER).exact
    assert_predicts_alike(source, tmp_path / "wide")


@pytest.mark.parametrize(
    ("family", "name"), [*product(["saehd"], WIDER), *product(["amp"], WIDER_AMP)] if THOROUGH else [("amp", "ae_dims")]
)
def test_each_width_grows_alone(family, name, tmp_path):
    source = lively(tmp_path / "source", family)
    done = ckpttool.grow(source, tmp_path / "wide", options={name: WIDER_AMP[name]})
    assert (done.exact, list(done.options)) == (True, [name])
    assert_predicts_alike(source, tmp_path / "wide")


@pytest.mark.parametrize("archi", ["liae-u", "df-ut"])
def test_the_normalisation_is_exact_even_where_its_epsilon_matters(archi, tmp_path):
    source = lively(tmp_path / "source", archi=archi)
    with editing(source / "tiny_SAEHD_encoder.npy") as encoder:
        for key in (next(iter(encoder)), *(key for key in encoder if "bias" in key)):
            encoder[key] *= 0.005  # which scales the outputs to a mean square near 1e-6
    ckpttool.grow(source, tmp_path / "wide", options={"e_dims": 7})
    assert_predicts_alike(source, tmp_path / "wide")


def test_amp_is_exact_at_every_morph_if_its_code_grows_to_a_multiple(tmp_path):
    source = lively(tmp_path / "source", "amp")
    assert ckpttool.grow(source, tmp_path / "wide", options=WIDER_AMP).exact
    for morph in np.linspace(0, 1, 101) if THOROUGH else (0.08, 0.65, 0.99):
        assert_predicts_alike(source, tmp_path / "wide", morph)


def test_amp_with_another_code_keeps_every_blend_but_is_not_exact(ckpt, tmp_path):
    source, wide = lively(tmp_path / "source", "amp"), tmp_path / "wide"
    assert not ckpttool.grow(source, wide, options={"inter_dims": 17}).exact
    for morph in (0, 7.01 / 12, 1):
        assert_predicts_alike(source, wide, morph)
    # At 0.24 the source takes ⌊2.88⌋ channels from src. The third already has its place among the first ⌊4.08⌋.
    assert distance(predictions(wide, 0.24), predictions(source, 0.24)) > 1e-3
    assert distance(predictions(wide, 0.24), predictions(source, 0.25)) < 2e-5
    said = ckpt("grow", source, "--set", "inter_dims=17", "--output", wide, "--force").out
    assert "not a multiple of 12" in " ".join(said.split())


@pytest.mark.parametrize(("family", "archi"), [("amp", None), *[("saehd", "liae-udt"), ("saehd", "df-c")] * THOROUGH])
def test_new_units_learn_and_differ(family, archi, tmp_path):
    source = lively(tmp_path / "source", family, **({"archi": archi} if archi else {}))
    ckpttool.grow(source, wide := tmp_path / "wide", options=WIDER if archi else WIDER_AMP)
    stem = f"tiny_{family.upper()}"
    before = arrays(wide, stem)
    ckpttool.Session(wide, **FACE_PATHS).train(steps=4)
    for (part, key), after in arrays(wide, stem).items():
        if part == "src_dst_opt" or after.ndim < 2:
            continue
        for axis in (-2, -1):  # what each unit gives to this layer, and what each takes from the one before
            units, moves = (np.moveaxis(each, axis, 0) for each in (after, after - before[part, key]))
            assert len({unit.tobytes() for unit in units}) == len(units), (part, key)
            assert all(
                np.abs(unit).max() > 1e-7 for unit in (units if part in ("inter_src", "inter_dst") else moves)
            ), (part, key)


@pytest.mark.parametrize(
    ("folder", "family", "sizes"),
    [
        ("saehd-liae-ud", "saehd", WIDER),
        ("saehd-df-gan", "saehd", WIDER | {"resolution": 80}),
        ("amp", "amp", WIDER_AMP | {"resolution": 96}),
    ],
)
def test_the_result_is_a_stock_model(folder, family, sizes, ckpt, copy_of, tmp_path):
    source, result, stem = copy_of(folder), tmp_path / "result", f"tiny_{family.upper()}"
    files, old = tree(source), state(source, stem)
    document = json.loads(ckpt("grow", source, *set_flags(sizes), "--output", result, "--json").out)
    assert tree(source) == files

    new = state(result, stem)
    fresh = ckpttool.init(family, tmp_path / "fresh", name="tiny", options=old["options"] | sizes)
    assert layout(result, stem) == layout(tmp_path / "fresh", stem)
    assert exact(new["options"]) == exact(old["options"] | sizes)
    assert (new["iter"], new["loss_history"]) == (old["iter"], old["loss_history"])
    assert exact(new["sample_for_preview"]) == exact(None if "resolution" in sizes else old["sample_for_preview"])
    assert document["options"] == {name: {"a": old["options"][name], "b": size} for name, size in sizes.items()}
    assert document["parameters"] == {"a": ckpttool.open_checkpoint(source).parameters, "b": fresh.parameters}
    assert (document["path"], document["exact"]) == (str(result), "resolution" not in sizes)
    assert ckpttool.verify(result, outputs=True).findings == []


@pytest.mark.parametrize(
    ("rule", "divisors"),
    [("adabelief", {"vs": 2}), ("normmomentum", {"n": 0}), *[("rmsprop", {"acc": 2}), ("adamax", {"u": 1})] * THOROUGH],
)
def test_slots_and_averages_follow_their_weights(rule, divisors, tmp_path):
    source = trained(tmp_path / "source", 1, optimizer=rule, ema_decay=0.9, ema_debias=True)
    ckpttool.grow(source, tmp_path / "wide", options={"e_dims": 16, "d_dims": 6})
    old, new = arrays(source), arrays(tmp_path / "wide")
    assert new["src_dst_opt", "iters:0"] == 20
    # The first layer's outputs are four blocks for depth_to_space. The second follows the normalisation, which now
    # doubles its inputs, because three quarters of them are zero.
    blocks = (np.arange(4)[:, None] * 24 + np.arange(16)).ravel()
    for part, layer, place, factor in (
        ("decoder", "upscale1/conv1", np.s_[..., :32, blocks], 1),
        ("inter_B", "dense1", np.s_[: 32 * 16], 0.5),
    ):
        weight = new[part, f"{layer}/weight:0"]
        np.testing.assert_array_equal(weight[place], factor * old[part, f"{layer}/weight:0"])
        for slot in (*RULES[rule].slots, "ema", "emacount"):
            was, now = (each["src_dst_opt", f"{slot}_{part}/{layer}/weight_0:0"] for each in (old, new))
            if slot == "emacount":
                assert now == was
                continue
            power = -1 if slot == "ema" else divisors.get(slot, 1)
            expected = weight.copy() if slot == "ema" else np.full_like(weight, RULES[rule]().start(slot))
            if divisors.get(slot):
                expected[np.abs(weight) < 1e-10] = was.mean() * (0.3 / factor) ** power
            expected[place] = was / factor**power
            np.testing.assert_allclose(now, expected, rtol=1e-5)


def test_every_rule_with_a_slot_that_is_never_negative_names_it_as_a_divisor():
    for name, kind in RULES.items():
        rule = kind()
        slots = tuple(ops.constant(np.float32([rule.start(slot)])) for slot in rule.slots)
        _, after = rule.update(ops.constant(np.float32([-1])), slots, ops.constant(np.float32(0.1)))
        for slot, value in zip(rule.slots, after, strict=True):
            assert (ops.to_numpy(value)[0] > 0) == (slot in rule.divisors), (name, slot)


def test_a_higher_resolution_keeps_the_convolutions_and_resamples_the_dense_layers(tmp_path):
    source = lively(tmp_path / "source", archi="df", gan_power=0.1)
    assert not ckpttool.grow(source, tmp_path / "sharp", options={"resolution": 96}).exact
    old, new = arrays(source), arrays(tmp_path / "sharp")
    kept = [name for name in old if "dense" not in name[1]]
    assert_same_bits({name: new[name] for name in kept}, {name: old[name] for name in kept})

    def resized(rows):
        return np.array([cv2.resize(each, (6, 6)) for each in rows.reshape(-1, 4, 4)]).reshape(len(rows), -1)

    first, second, bias = ("inter", "dense1/weight:0"), ("inter", "dense2/weight:0"), ("inter", "dense2/bias:0")
    np.testing.assert_allclose(new[first].T, resized(old[first].T) * (4 / 6) ** 2, atol=1e-6)
    np.testing.assert_allclose(new[second], resized(old[second]), atol=1e-6)
    np.testing.assert_allclose(new[bias][None], resized(old[bias][None]), atol=1e-6)


@pytest.mark.parametrize("is_on", [True, False])
def test_the_code_discriminator_grows_with_the_code_even_while_it_is_off(is_on, ckpt, tmp_path):
    source, wide = trained(tmp_path / "source", 1, **DF_GAN), tmp_path / "wide"
    if not is_on:
        ckpttool.edit(source, options={"true_face_power": 0, "gan_power": 0})
    ckpttool.grow(source, wide, options={"ae_dims": 11})
    old, new = arrays(source), arrays(wide)
    assert_same_bits(belonging_to(new, "GAN", "D_src"), belonging_to(old, "GAN", "D_src"))
    for name in (("code_discriminator", "convs_0/weight:0"), ("D_code_opt", "ms_dis/convs_0/weight_0:0")):
        np.testing.assert_allclose(new[name], np.pad(old[name], [(0, 0), (0, 0), (0, 3), (0, 0)]), 0, atol=1e-10)
    assert "fresh" not in ckpt("edit", wide, *set_flags(DF_GAN)).err


@pytest.mark.parametrize("is_on", [True, False])
def test_a_code_discriminator_that_needs_more_layers_starts_afresh(is_on, ckpt, tmp_path):
    source, sharp = trained(tmp_path / "source", 1, archi="df-d", true_face_power=0.01), tmp_path / "sharp"
    if not is_on:
        ckpttool.edit(source, options={"true_face_power": 0})
    assert "starts afresh" in ckpt("grow", source, "--set", "resolution=128", "--output", sharp).err
    ckpt("edit", sharp, "--set", "true_face_power=0.02")
    ckpttool.init("saehd", tmp_path / "fresh", name="tiny", options=state(sharp)["options"])
    assert layout(sharp) == layout(tmp_path / "fresh")
    assert arrays(sharp)["D_code_opt", "iters:0"] == 0


def test_sizes_that_the_source_does_not_store_stay_as_they_were(tmp_path):
    """The first AMP had no inter_dims and used ae_dims. And gan_patch_size follows the resolution by default."""
    source = lively(tmp_path / "source", "amp", inter_dims=8, gan_power=0.1)
    with editing(source / "tiny_AMP_data.dat") as data:
        del data["options"]["inter_dims"], data["options"]["gan_patch_size"]
    done = ckpttool.grow(source, tmp_path / "large", options={"ae_dims": 10, "resolution": 128})
    options = state(tmp_path / "large", "tiny_AMP")["options"]
    assert (options["inter_dims"], options["gan_patch_size"], list(done.options)) == (8, 8, ["resolution", "ae_dims"])
    assert ckpttool.verify(tmp_path / "large").findings == []


def test_the_higher_loss_at_a_new_resolution_is_no_collapse(model, tmp_path):
    def with_losses(checkpoint, loss):
        history = checkpoint.loss_history.extended(np.full((200, 2), loss))
        return replace(checkpoint, iteration=checkpoint.iteration + 200, loss_history=history)

    settled = with_losses(replace(ckpttool.open_checkpoint(model), iteration=0, loss_history=Table()), 0.2)
    ckpttool.save_checkpoint(settled, source := tmp_path / "source")
    for options, is_healthy in ({"resolution": 96}, True), ({"e_dims": 6}, False):
        ckpttool.grow(source, tmp_path / "large", options=options, force=True)
        large = ckpttool.open_checkpoint(tmp_path / "large")
        ckpttool.save_checkpoint(with_losses(large, 4.0), tmp_path / "later", force=True)
        assert ("collapse" not in [each.code for each in ckpttool.verify(tmp_path / "later").findings]) == is_healthy


def test_a_collapsed_source_and_a_frozen_inter_are_pointed_out(ckpt, model, tmp_path):
    with editing(model / "tiny_SAEHD_data.dat") as data:
        data |= {"iter": 400, "loss_history": [[0.2, 0.2]] * 200 + [[5.0, 5.0]] * 200}
        data["options"]["random_warp"] = False
    notices = " ".join(ckpt("grow", model, "--set", "ae_dims=10", "--output", tmp_path / "wide").err.split())
    assert "the loss jumped" in notices
    assert "inter_AB does not train" in notices


def test_a_half_precision_copy_without_optimizer_grows_exactly(ckpt, tmp_path):
    source, shared, wide = lively(tmp_path / "source"), tmp_path / "shared.safetensors", tmp_path / "wide.safetensors"
    ckpt("convert", source, shared, "--no-optimizer", "--dtype", "float16")
    ckpttool.grow(shared, wide, options=WIDER)
    assert {part.role for part in ckpttool.open_checkpoint(wide).parts.values()} == {"weights"}
    assert_predicts_alike(shared, wide)


def test_the_seed_alone_decides_the_new_weights(model, tmp_path):
    for name, seed in {"a": 1, "b": 1, "c": 2}.items():
        ckpttool.grow(model, tmp_path / name, options={"d_dims": 6}, seed=seed)
    a, b, c = (arrays(tmp_path / name) for name in "abc")
    assert_same_bits(a, b)
    assert distance(*(each["decoder", "res0/conv1/weight:0"] for each in (a, c))) > 0
    assert ckpttool.open_checkpoint(tmp_path / "c").seed == 2


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("", "nothing would grow"),
        ("--set e_dims=4", "nothing would grow"),
        ("--set d_dims=8 --set e_dims=2", "cannot shrink to 2"),
        ("--set resolution=80", "needs a multiple of 32"),
        ("--set e_dims=6.5", "a whole number from 1 to 8192"),
        ("--set e_dims=8192 --set d_dims=8192", "the limit is"),
        ("--set inter_dims=16", "'inter_dims' is not one of this model's sizes"),
        ("--set archi=df", "e_dims (now 4)"),
        ("--set e_dims=6 --set batch_size=8", "ckpt edit"),
    ],
)
def test_bad_options_are_refused(flags, reason, ckpt, model, tmp_path):
    files = tree(tmp_path)
    assert reason in " ".join(ckpt("grow", model, *flags.split(), "--output", tmp_path / "out", code=2).err.split())
    assert tree(tmp_path) == files


@pytest.mark.parametrize(
    ("family", "reason"), [("Quick96", "not options"), ("XSeg", "not options"), ("Mine", "how its layers")]
)
def test_other_families_are_refused(family, reason, ckpt, model, tmp_path):
    ckpttool.save_checkpoint(
        replace(ckpttool.open_checkpoint(model), family=family), file := tmp_path / "m.safetensors"
    )
    error = ckpt("grow", file, "--set", "e_dims=8", "--output", tmp_path / "out", code=2).err
    assert reason in " ".join(error.split())


def test_a_bad_source_or_output_is_refused(ckpt, model, copy_of, tmp_path):
    other, files = copy_of("saehd-liae-ud", "other"), tree(model)

    def refusal(source, *output):
        return " ".join(ckpt("grow", source, "--set", "e_dims=6", "--output", *output, code=2).err.split())

    assert "--force" in refusal(model, other)
    assert "this is the model that is to grow" in refusal(model, model, "--force")
    assert tree(model) == files
    assert "without a model's options" in refusal(model / "tiny_SAEHD_encoder.npy", tmp_path / "out")
    with editing(other / "tiny_SAEHD_decoder.npy") as decoder:
        decoder["res0/conv1/bias:0"][0] = np.nan
    assert "res0/conv1/bias:0" in refusal(other, tmp_path / "out")
    (model / "tiny_SAEHD_inter_B.npy").unlink()
    assert "inter_B is missing" in refusal(model, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("command", "name"), pairs([("edit",), ("resume-train", *FACE_FLAGS)], ["e_dims", "resolution"])
)
def test_setting_a_larger_size_points_to_grow(command, name, ckpt, model):
    assert f"--set {name}=96 --output" in " ".join(ckpt(*command, model, "--set", f"{name}=96", code=2).err.split())
    assert "grow" not in ckpt(*command, model, "--set", "e_dims=2", code=2).err
