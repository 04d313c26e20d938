import errno
import json
import shutil
import struct
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import onnxruntime
import pytest

import ckpttool
from ckpttool import InputError, WorkError, predict
from ckpttool.data.faceset import open_faceset
from ckpttool.data.pictures import Picture, open_pictures
from ckpttool.jobs.predict import _output_names
from ckpttool.store.transaction import disk
from ckpttool.train import sheet
from tests import damage
from tests.helpers import THOROUGH, TINY, on_engines, tree
from tests.paths import FACES, FOLDERS, REFERENCE
from tests.runs.folders import needs_links
from tests.using import line

FACE = FACES / "dst/00001_0.jpg"


def read(path):
    return cv2.imread(str(path), cv2.IMREAD_UNCHANGED)


def names(folder):
    return sorted(path.name for path in Path(folder).iterdir())


def deepfacelabs(name, face, morph):
    """The swapped face and its mask from DeepFaceLab's own export, from 0 to 255."""
    session = onnxruntime.InferenceSession(REFERENCE / f"exports/{name}.dfm")
    feed = dict(zip((each.name for each in session.get_inputs()), (face[None], np.float32([morph])), strict=False))
    return [255 * each[0].squeeze() for each in session.run(["out_celeb_face:0", "out_celeb_face_mask:0"], feed)]


@on_engines("name", tensorflow=["saehd-df-gan"], torch=["saehd-liae-ud", "amp"])
def test_the_pictures_are_those_of_deepfacelabs_export(ckpt, name, engine):
    side = ckpttool.open_checkpoint(FOLDERS / name).options["resolution"]
    cv2.imwrite("plain.png", pixels := cv2.resize(read(FACE), (side, side)))
    for morph, flags in (0.65, []), (0.25, ["--morph", 0.25]):
        ckpt("predict", FOLDERS / name, "--faces", "plain.png", "--output", "out", "--force", *flags)
        face, mask = deepfacelabs(name, np.float32(pixels / 255), morph)
        assert np.abs(read("out/plain.png") - face).max() <= 0.51
        assert np.abs(read("out/plain_mask.png") - mask).max() <= 0.51


def test_an_aligned_face_is_cropped_to_the_models_face_type(model, monkeypatch):
    ckpttool.init("saehd", "full", options=TINY | {"face_type": "f"}, seed=1)
    columns = []
    monkeypatch.setattr(
        "ckpttool.jobs.predict.labelled_sheet", lambda *given: columns.extend(given[0]) or given[0][0][0]
    )
    predict("full", "sheet.png", faces=FACES / "src/00000_0.jpg")
    recorded = json.loads((FACES / "expected.json").read_bytes())["images"][0]
    matrix = np.array(recorded["crop_matrix_64"]["full_face"])
    wanted = cv2.warpAffine(read(FACES / "src/00000_0.jpg"), matrix, (64, 64), flags=cv2.INTER_CUBIC)
    assert np.abs(255 * columns[0][0] - wanted).mean() < 0.5


def test_a_sheet_has_a_labelled_column_for_each_model_whatever_its_resolution(ckpt, model, monkeypatch):
    ckpttool.init("saehd", "small", options=TINY | {"resolution": 32}, seed=1)
    ckpttool.convert(model, "bare.safetensors", keep_optimizer=False)
    ckpttool.snapshot(model)
    written, put_text = [], cv2.putText
    monkeypatch.setattr(cv2, "putText", lambda *given: written.append(given[1]) or put_text(*given))
    paths = ["model@s1", "small", "bare.safetensors"]
    ckpt("predict", *paths, "--faces", "src", "--output", "sheet.png", "--limit", 2)
    assert {"input", *paths, "iteration 20", "SAEHD, 32 px", "00000_0.jpg", "00001_0.jpg"} <= set(written)
    assert "00002_0.jpg" not in written
    last_row = read("sheet.png")[-132:-4]
    for column, path in zip((-3, -2, -1), paths, strict=True):
        predict(path, "out", faces="src", limit=2, force=True)
        alone = read("out/00001_0.png")
        step = 128 // len(alone)
        assert np.array_equal(last_row[:, 132 * column :][::step, :128:step], alone)


def test_text_stays_in_its_column():
    black = [np.zeros((8, 8, 1), np.float32)]
    long, short = (sheet.labelled_sheet([black, black], [[text], [""]], ["a"]) for text in ("顔\x1b\udc80" * 999, ""))
    changed = np.flatnonzero((long != short).any(axis=(0, 2)))
    assert long.shape[1] - 2 * 132 - 1 <= changed.min() < changed.max() < long.shape[1] - 132


def test_pictures_of_any_kind_are_read_and_the_others_named(ckpt, model):
    pixels, folder = read(FACE), Path("mixed")
    folder.mkdir()
    forms = {
        "plain.png": pixels,
        "deep.PNG": np.uint16(pixels) * 257,
        "顔 alpha.png": cv2.cvtColor(pixels, cv2.COLOR_BGR2BGRA),
        "grey.jpeg": pixels[..., 0],
        "wide.png": pixels[:100],
        "other.bmp": pixels,
        "huge.png": np.zeros((1, 8193), np.uint8),
    }
    for name, form in forms.items():
        (folder / name).write_bytes(cv2.imencode(Path(name).suffix.lower(), form)[1])
    for name, source in {"cut.png": "plain.png", "cut.jpg": "grey.jpeg"}.items():
        (folder / name).write_bytes((folder / source).read_bytes()[:-300])
    (folder / "empty.jpg").touch()
    (folder / "Thumbs.db").touch()
    notes = ckpt("predict", model, "--faces", folder, "--output", "out").err
    assert names("out") == sorted(
        f"{name}{end}.png" for name in ("plain", "deep", "顔 alpha", "grey") for end in ("", "_mask")
    )
    assert len({Path(f"out/{name}.png").read_bytes() for name in ("plain", "deep", "顔 alpha")}) == 1
    skipped = ["cut.jpg", "cut.png", "empty.jpg", "huge.png", "other.bmp", "wide.png"]
    assert [Path(note.split(": ")[1].removeprefix("Skipped ")).name for note in notes.splitlines()] == skipped


def test_a_plain_photo_is_turned_upright():
    stored = cv2.imencode(".jpg", read(FACE))[1].tobytes()
    exif = b"Exif\0\0II*\0" + struct.pack("<IHHHIII", 8, 1, 0x0112, 3, 1, 6, 0)  # 6: turn it clockwise to show it
    Path("stored.jpg").write_bytes(stored)
    Path("turned.jpg").write_bytes(stored[:2] + struct.pack(">HH", 0xFFE1, len(exif) + 2) + exif + stored[2:])
    plain, turned = (picture.read() for picture in open_pictures(Path(), None, spread=False))
    assert np.array_equal(turned, np.rot90(plain, -1))


def test_a_pack_gives_what_its_folder_gives(model):
    assert predict(model, "packed", faces=FACES / "packed", limit=3).samples == 3
    predict(model, "loose", faces="src")
    assert tree(Path("packed")) == tree(Path("loose"))


def test_no_name_replaces_another_or_leaves_the_folder():
    face = open_faceset(Path("src")).faces[0]
    given = ["a.jpg", "A.png", "a_mask.jpg", "../../up.jpg", "C:\\x\\b:c?.jpg", "顔" * 300 + ".jpg"]
    pictures = [Picture(replace(face.jpeg, member=name), face) for name in given]
    assert list(_output_names(pictures)) == ["a", "A-2", "a_mask-2", "up", "b_c_", "顔" * 66]


def test_arrays_give_the_outputs_of_predict_and_need_no_labels(ckpt, engine):
    line.make()
    ckpttool.Session("line", family=line.FAMILY, data="train.npz", engine="torch").train(steps=5)
    np.savez("x.npz", x=line.X)
    flags = ("line", "--family", line.FAMILY, "--output", "out.npz")
    done = ckpt("predict", *flags, "--data", "x.npz", "--limit", 35, "--json")
    assert json.loads(done.out) == {"path": "out.npz", "samples": 35}
    with np.load("out.npz") as outputs:
        assert list(outputs) == ["file", "twice"]
        assert outputs["file"] == pytest.approx(line.slope_after(5) * line.X[:35], rel=1e-5)
    np.savez("y.npz", y=line.X)
    assert "needs the array x" in ckpt("predict", *flags, "--data", "y.npz", "--force", code=2).err


def test_a_face_models_arrays_follow_the_morph():
    side = ckpttool.open_checkpoint(FOLDERS / "amp").options["resolution"]
    faces = np.random.default_rng(0).random((1, side, side, 3), np.float32)
    np.savez("in.npz", warped_src=faces, warped_dst=faces)
    predict(FOLDERS / "amp", "out.npz", data="in.npz", morph=0.25)
    with np.load("out.npz") as outputs:
        assert np.abs(255 * outputs["src_dst"][0] - deepfacelabs("amp", faces[0], 0.25)[0]).max() < 255 * 2e-5


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--output out", "--faces"),
        ("--faces src --data test.npz --output out", "either"),
        ("--faces src --output out.npz", "PNGs"),
        ("--data test.npz --output out", ".npz"),
        ("model --faces src --output out", "only a sheet"),
        ("--faces src --output dst", "--force"),
        ("--faces src --output old.png", "--force"),
        ("--faces src --output test.npz/x", "no folder"),
        ("--faces src --output src --force", "never replaces"),
        ("--faces old.png --output . --force", "never replaces"),
        ("--faces . --output old.png --force", "never replaces"),
        ("--faces . --output other.png --limit 1 --force", "never replaces"),
        ("--faces packed/faceset.pak --output packed --force", "never replaces"),
        ("--faces src --output frames --force", "not an earlier output"),
        ("--data test.npz --output test.npz --force", "never replaces"),
        ("--faces line --output out", "no picture"),
        ("--faces nowhere --output out", "nowhere"),
        ("--faces src --output out --morph 1.5", "morph"),
        ("--faces src --output out.png --limit 501", "at most 500"),
    ],
)
def test_refusals_change_nothing(ckpt, model, flags, words):
    line.make()
    Path("frames").mkdir()
    for name in ("old.png", "other.png", "frames/00001_0.png"):
        cv2.imwrite(name, read(FACE))
    shutil.copytree(FACES / "packed", "packed")
    before = tree(Path())
    assert words in ckpt("predict", "model", *flags.split(), code=2).err
    assert tree(Path()) == before


@needs_links
def test_what_the_pictures_link_to_is_not_replaced(ckpt, model):
    Path("chosen").mkdir()
    Path("chosen/a.jpg").symlink_to("../src/00000_0.jpg")
    assert "never replaces" in ckpt("predict", model, "--faces", "chosen", "--output", "src", "--force", code=2).err


def test_a_model_that_cannot_predict_is_refused(model, tmp_path):
    class Mute(line.Line):
        name, predict = "Line", ckpttool.Family.predict

    line.make()
    damage.poison(damage.file_of(model, "decoder"), damage.KERNEL)
    before = tree(tmp_path)
    with pytest.raises(InputError, match="NaN"):
        predict(model, "out", faces="src")
    with pytest.raises(InputError, match="takes arrays"):
        predict("line", "out", faces="src", family=line.FAMILY)
    with pytest.raises(InputError, match="`predict` method"):
        predict("line", "out.npz", data="test.npz", family=Mute)
    assert tree(tmp_path) == before


@pytest.mark.parametrize("output", ["new", "dst"])
def test_a_full_disk_leaves_no_part_of_a_folder_and_other_files_stay(model, monkeypatch, output):
    def write(stream, data):
        if "00002" in stream.name:
            raise OSError(errno.ENOSPC, "No space left on device")
        stream.write(data)

    for name in ("00000_0.png", "00000_0_mask.png"):
        shutil.copy(FACE, Path("dst", name))
    before = tree(Path())
    monkeypatch.setattr(disk, "write", write)
    with pytest.raises(WorkError, match="Free some space"):
        predict(model, output, faces="src", force=True)
    assert tree(Path()) == before
    predict(model, output, faces="src", force=True, limit=1)
    assert names(output) == sorted(
        ["00000_0.png", "00000_0_mask.png", *["00000_0.jpg", "00001_0.jpg"] * (output == "dst")]
    )


@pytest.mark.skipif(not THOROUGH, reason="these families have no tiny form")
@pytest.mark.parametrize(("family", "side"), [("xseg", 256), ("quick96", 96)])
def test_xseg_and_quick96_give_what_their_exports_give(family, side, engine):
    ckpttool.init(family, family, seed=1)
    ckpttool.export(family, "m.onnx")
    cv2.imwrite("plain.png", pixels := cv2.resize(read(FACE), (side, side)))
    predict(family, "out", faces="plain.png")
    *others, mask = onnxruntime.InferenceSession("m.onnx").run(None, {"in_face:0": np.float32(pixels[None] / 255)})
    assert np.abs(read("out/plain_mask.png") - 255 * mask[0, ..., 0]).max() <= 0.6
    assert np.abs(read("out/plain.png") - (255 * others[1][0] if others else pixels * mask[0])).max() <= 0.6


def test_a_morph_without_an_amp_model_gets_a_notice(ckpt):
    def notices(*arguments):
        return ckpt("predict", *arguments, "--faces", FACE, "--output", "sheet.png", "--force").err

    assert "--morph has no effect" in notices(FOLDERS / "saehd-df-gan", "--morph", 0.65)
    assert "--morph" not in notices(FOLDERS / "saehd-df-gan")
    assert "--morph" not in notices(FOLDERS / "saehd-df-gan", FOLDERS / "amp", "--morph", 0.65)
