import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

import ckpttool
from ckpttool import InputError, Session, evaluate, nn
from ckpttool.data.drawn import draw_faceset
from ckpttool.data.faceset import open_faceset
from ckpttool.data.jpeg import with_metadata
from ckpttool.data.masks import face_mask, polygon_mask
from ckpttool.train.scoring import masked_dssim
from tests import damage
from tests.helpers import THOROUGH, TINY, tree
from tests.paths import FACES, FOLDERS
from tests.train import small
from tests.using import line

SIDES = {"src": "src", "dst": "dst"}
FLAGS = ("--src", "src", "--dst", "dst")


def dssim_formula(a, b, mask):
    """Wang et al. (2004), with a Gaussian window of 11 × 11 and σ = 1.5, in float64."""

    def mean(x):
        return gaussian_filter(x, 1.5, radius=5, axes=(0, 1))[5:-5, 5:-5]

    a, b = np.float64(a), np.float64(b)
    variances, covariance = mean(a * a) - mean(a) ** 2 + mean(b * b) - mean(b) ** 2, mean(a * b) - mean(a) * mean(b)
    ssim = (2 * mean(a) * mean(b) + 1e-4) * (2 * covariance + 9e-4)
    ssim /= (mean(a) ** 2 + mean(b) ** 2 + 1e-4) * (variances + 9e-4)
    return np.average((1 - ssim.mean(axis=2)) / 2, weights=mask[5:-5, 5:-5])


def resized(picture, side):
    return cv2.resize(picture, (side, side), interpolation=cv2.INTER_CUBIC).clip(0, 1)


def expected_scores(path, side, size):
    """Each face's DSSIM at `size` pixels, for a model of the faces' own type, whose input is only resized."""
    model, scores = ckpttool.load_model(path), {}
    for face in open_faceset(Path(side)).faces:
        picture = np.float32(cv2.imread(str(face.jpeg.path)) / 255)
        given = nn.ops.constant(resized(picture, model.options.resolution)[None])
        drawn = nn.ops.to_numpy(model.predict({"warped_src": given, "warped_dst": given})[f"{side}_{side}"])[0]
        mask = cv2.resize(face_mask(face), (size, size))
        scores[str(face.jpeg.path)] = dssim_formula(resized(picture, size), resized(drawn, size), mask)
    return scores


def assert_scored_as_the_formula(result, size):
    src, dst = (expected_scores(result.path, side, size) for side in SIDES)
    means = {"dssim_src": np.mean(list(src.values())), "dssim_dst": np.mean(list(dst.values()))}
    assert result.metrics == pytest.approx(means, abs=2e-5)
    assert result.score == pytest.approx(np.mean(list(means.values())), abs=2e-5)
    assert {each.file: each.score for each in result.worst} == pytest.approx(src | dst, abs=2e-5)
    assert [each.file for each in result.worst] == sorted(src | dst, key=(src | dst).get, reverse=True)


def whole_face_model(path, **options):
    ckpttool.init("saehd", path, options=TINY | {"face_type": "wf"} | options, seed=1)


def test_dssim_is_weighted_by_the_mask_and_an_empty_one_counts_as_full(engine):
    a, noise, mask = np.random.default_rng(0).random((3, 2, 24, 24, 3), np.float32)
    b, mask = (a + noise) / 2, mask[..., :1] * np.float32([1, 0])[:, None, None, None]
    found = nn.ops.to_numpy(masked_dssim(*map(nn.ops.constant, (a, b, mask))))
    wanted = [dssim_formula(a[0], b[0], mask[0, ..., 0]), dssim_formula(a[1], b[1], np.ones((24, 24)))]
    assert found == pytest.approx(wanted, abs=1e-6)


def test_the_score_is_the_mean_dssim_of_both_sides_and_models_are_compared_at_the_largest_resolution(caplog):
    whole_face_model("small", resolution=32)
    whole_face_model("large", archi="df")
    assert_scored_as_the_formula(evaluate("small", **SIDES, worst=9).results[0], 32)
    done = evaluate(["small", "large"], **SIDES, worst=9)
    for result in done.results:
        assert_scored_as_the_formula(result, 64)
    assert (done.best, done.samples) == (min(done.results, key=lambda each: each.score).path, 5)
    assert "faces of 64 px" in caplog.text


def test_training_options_and_the_place_change_no_score(model, ckpt):
    options = {"gan_power": 0.1, "gan_dims": 4, "eyes_mouth_prio": True, "masked_training": False, "batch_size": 1}
    ckpttool.edit(model, output="other", options=options | {"blur_out_mask": True}, seed=5)
    ckpttool.convert(model, "bare.safetensors", keep_optimizer=False)
    shutil.make_archive("packed", "zip", model)
    before = tree(Path())
    done = json.loads(ckpt("eval", "model", "other", "bare.safetensors", "packed.zip", *FLAGS, "--json").out)
    first, other, *_ = done["results"]
    assert [each["score"] for each in done["results"]] == [first["score"]] * 4
    assert (done["best"], first["iteration"], first["worst"]) == ("model", 20, [])
    assert other["losses"]["src"] != first["losses"]["src"]
    assert tree(Path()) == before


def test_the_losses_on_arrays_are_those_of_training_without_the_warp(model):
    random = np.random.default_rng(0)
    arrays = {name: random.random((2, *shape)) for name, shape in ckpttool.load_model(model).inputs.items()}
    np.savez("warped.npz", **arrays)
    np.savez("plain.npz", **arrays | {f"warped_{side}": arrays[f"target_{side}"] for side in SIDES})
    wanted = Session(model, data="plain.npz", options={"batch_size": 2}, shuffle=False).dry_run()
    assert evaluate(model, data="warped.npz").results[0].losses == pytest.approx(wanted, rel=1e-5)


def test_both_engines_agree_even_on_random_draws():
    tensorflow, torch = (evaluate(FOLDERS / "amp", **SIDES, engine=name).results[0] for name in ("tensorflow", "torch"))
    assert tensorflow.score == pytest.approx(torch.score, abs=1e-5)
    assert tensorflow.losses == pytest.approx(torch.losses, rel=1e-4)


def test_a_face_with_wrong_content_scores_worst(ckpt, model):
    draw_faceset(Path("drawn"), count=6, size=64, seed=1)
    file = Path("drawn/00004_0.jpg")
    start, end = open_faceset(file.parent).faces[4].jpeg.header().metadata
    noise = cv2.imencode(".jpg", np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8))[1]
    file.write_bytes(with_metadata(noise.tobytes(), file.read_bytes()[start:end]))
    shown = ckpt("eval", model, "--src", "drawn", "--dst", "dst", "--worst", 1).out
    assert shown.splitlines()[-1].split()[0] == str(file)


def test_an_unreadable_face_is_named_and_passed_over(ckpt, model):
    wanted = evaluate(model, **SIDES).results[0].score
    whole = Path("src/00000_0.jpg").read_bytes()
    Path("src/cut.jpg").write_bytes(whole[:-500])
    Path("src/empty.jpg").touch()
    Path("dst/undecodable.jpg").write_bytes(whole.replace(b"\xff\xc4", b"\xff\xdb"))
    result = ckpt("eval", model, *FLAGS, "--json")
    assert json.loads(result.out)["results"][0]["score"] == wanted
    assert [result.err.count(name) for name in ("cut.jpg", "empty.jpg", "undecodable.jpg")] == [1, 1, 1]


def test_a_packs_damaged_picture_is_passed_over_and_samples_are_spread(model, caplog):
    pack = Path(shutil.copy(FACES / "packed/faceset.pak", "faceset.pak"))
    faces = open_faceset(pack).faces
    damage.overwrite(pack, faces[4].jpeg.end - 900, bytes(900))
    [result] = evaluate(model, src=pack, dst="dst", samples=3, worst=9).results
    from_pack = {each.file for each in result.worst if "faceset" in each.file}
    assert from_pack == {str(pack / faces[index].jpeg.member) for index in (0, 8)}
    assert faces[4].jpeg.member in caplog.text


def test_an_own_family_is_scored_by_the_sum_of_its_losses_over_its_whole_history(ckpt, engine):
    line.make()
    Session("line", family=line.FAMILY, data="train.npz").train(steps=24, save_every=6, keep=9)
    flags = ("--family", line.FAMILY, "--data", "test.npz", "--history", "--worst", 2)
    done = json.loads(ckpt("eval", "line", *flags, "--json").out)
    steps = [each["iteration"] - 1 for each in done["results"]]
    assert steps == [24, 18, 12, 6, 0]
    assert [each["score"] for each in done["results"]] == pytest.approx(list(map(line.score_after, steps)), abs=1e-5)
    best = done["results"][2]
    assert done["best"] == best["path"] == "line@s3"
    assert list(best["losses"]) == ["square", "absolute"]
    assert best["metrics"] == pytest.approx({"slope": line.slope_after(12), "sign": 1})
    assert [each["file"] for each in best["worst"]] == ["test.npz[39]", "test.npz[38]"]


def test_batch_norm_and_batch_size_do_not_leak_into_a_score(tmp_path):
    model = small.make(tmp_path / "small")
    ckpttool.edit(model, output="other", family=small.FAMILY, options={"batch_size": 2}, seed=7)
    one, other = evaluate([model, "other"], family=small.FAMILY, data=model.parent / "data.npz").results
    assert one.score == other.score


def test_a_damaged_entry_is_passed_over_and_a_non_finite_model_is_never_best(ckpt, model):
    damage.cut(damage.file_of(ckpttool.snapshot(model).path, "encoder"))
    ckpttool.snapshot(model, label="good")
    damage.poison(damage.file_of(model, "decoder"), damage.KERNEL)
    result = ckpt("eval", "model", *FLAGS, "--history", "--json")
    done = json.loads(result.out)
    assert [(each["path"], each["score"] is None) for each in done["results"]] == [("model", True), ("model@s2", False)]
    assert done["best"] == "model@s2"
    assert "Skipped model@s1" in result.err
    assert "not finite" in result.err
    assert "cut short" in ckpt("eval", "model@s1", *FLAGS, code=2).err


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--src src", "--src and --dst"),
        ("--src src --dst dst --data test.npz", "not both"),
        ("--src src --dst nowhere", "nowhere"),
        ("--data test.npz", "the model needs warped_src"),
        ("--src src --dst dst --device cpu:0,1", "Give one"),
        ("line --src src --dst dst", "--family"),
    ],
)
def test_refusals(ckpt, model, flags, words):
    line.make()
    assert words in ckpt("eval", model, *flags.split(), code=2).err


def test_a_metric_may_use_the_averaged_weights_without_changing_them(engine):
    class Averaged(line.Line):
        name = "Line"

        def metrics(self, inputs):
            with self.averaged():
                return super().metrics(inputs)

    line.make()
    session = Session("line", family=Averaged, data="train.npz", eval_data="test.npz", options={"ema_decay": 0.5})
    last = session.train(steps=2, save_every=1).scores[-1]
    wanted = pytest.approx(line.slope_after(1) / 4 + line.slope_after(2) / 2)
    assert last.metrics["slope"] == wanted
    assert last.score == pytest.approx(line.score_after(2))
    assert evaluate("line", family=Averaged, data="test.npz").results[0].metrics["slope"] == wanted


def test_a_discriminator_may_be_missing_but_no_other_network(copy_of):
    model = copy_of("saehd-df-gan")
    wanted = evaluate(model, **SIDES, samples=1)
    next(model.glob("*_GAN.npy")).unlink()
    assert evaluate(model, **SIDES, samples=1) == wanted
    next(model.glob("*_inter.npy")).unlink()
    with pytest.raises(InputError, match="inter is missing"):
        evaluate(model, **SIDES)


def test_two_models_of_one_folder_get_paths_that_tell_them_apart():
    line.make()
    ckpttool.init(line.FAMILY, "line", name="other")
    choices = {"family": line.FAMILY, "data": "test.npz"}
    done = evaluate(["line", "line"], model=["new", "other"], **choices)
    assert [ckpttool.open_checkpoint(each.path).name for each in done.results] == ["new", "other"]


def test_damaged_arrays_get_advice_about_the_file(ckpt):
    line.make()
    damage.cut(Path("test.npz"))
    assert "save the arrays again" in ckpt("eval", "line", "--family", line.FAMILY, "--data", "test.npz", code=2).err


def test_a_fault_in_a_metric_names_its_line():
    class Faulty(line.Line):
        name = "Line"

        def metrics(self, inputs):
            return {"z": inputs["z"]}

    line.make()
    with pytest.raises(InputError, match=r"KeyError: 'z' \(.*test_eval.py, line"):
        evaluate("line", data="test.npz", family=Faulty)
    with pytest.raises(InputError, match="Line takes arrays"):
        evaluate("line", **SIDES, family=line.FAMILY)


def test_auto_goes_over_to_tensorflow_for_a_model_that_needs_it(monkeypatch):
    class Direct(line.Line):
        name = "Line"

        def metrics(self, inputs):
            return {"x": nn.tf.identity(inputs["x"])}

    line.make()
    with pytest.raises(InputError, match="--engine tensorflow"):
        evaluate("line", data="test.npz", family=Direct, engine="torch")
    monkeypatch.setattr("ckpttool.engines.choice.automatic_name", lambda *_: "torch")
    [result] = evaluate("line", data="test.npz", family=Direct, engine="auto").results
    assert result.metrics["x"] == pytest.approx(line.X.mean())


@pytest.mark.skipif(not THOROUGH, reason="these families have no tiny form")
def test_xseg_and_quick96(model, engine):
    for family in ("xseg", "quick96"):
        ckpttool.init(family, family, seed=1)
    assert 0 < evaluate("quick96", **SIDES).results[0].score < 0.5
    with pytest.raises(InputError, match="Score them separately"):
        evaluate([model, "xseg"], **SIDES)

    [result] = evaluate("xseg", src="src", worst=9).results
    face = open_faceset(Path("src")).faces[0]  # the only one with an outline
    picture, label = (
        cv2.resize(x, (256, 256), interpolation=cv2.INTER_LANCZOS4) for x in (face.picture(), polygon_mask(face))
    )
    mask = ckpttool.load_model("xseg").predict({"input": nn.ops.constant(picture.clip(0, 1)[None])})["mask"]
    mask, label = np.float64(nn.ops.to_numpy(mask)[0, ..., 0]), label >= 0.5
    assert result.score == pytest.approx(-np.log(np.where(label, mask, 1 - mask)).mean(), rel=1e-4)
    assert result.metrics["iou"] == pytest.approx(((mask > 0.5) & label).sum() / ((mask > 0.5) | label).sum(), abs=1e-3)
    assert len(result.worst) == 1
