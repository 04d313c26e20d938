import os
import pickle
import shutil
import zipfile

import cv2
import numpy as np
import pytest

from ckpttool.data.face import FaceType
from ckpttool.data.faceset import open_faceset
from ckpttool.data.masks import face_mask, polygon_mask
from ckpttool.errors import DamageError, InputError
from tests.data.facesets import GREY, LANDMARKS, SRC, face_jpeg, folder_of, pak_of, plain_jpeg, with_segment, zip_of
from tests.paths import FACES

JPEG = (FACES / "src" / "00000_0.jpg").read_bytes()
PAK = (FACES / "packed" / "faceset.pak").read_bytes()
ENTRY = {"face_type": 4, "shape": GREY.shape, "landmarks": LANDMARKS.tolist()}
SQUARE = [[10, 10], [19, 10], [19, 19], [10, 19]]


def only_face(tmp_path, jpeg):
    [face] = open_faceset(folder_of(tmp_path, jpeg)).faces
    return face


def damage_of(path):
    with pytest.raises(DamageError) as caught:
        open_faceset(path)
    return caught.value


@pytest.mark.parametrize("path", [FACES / "packed", FACES / "packed" / "faceset.pak"])
def test_a_pack_holds_what_its_folder_holds(path):
    for packed, loose in zip(open_faceset(path).faces, SRC.faces, strict=True):
        assert np.array_equal(packed.picture(), loose.picture())
        assert np.array_equal(face_mask(packed), face_mask(loose))


def test_a_zip_holds_what_its_folder_holds(tmp_path):
    length = int.from_bytes(PAK[8:16], "little")
    pictures = {path.name: path.read_bytes() for path in sorted((FACES / "src").glob("*.jpg"))}
    path = zip_of(folder_of(tmp_path, JPEG), PAK[16 : 16 + length], pictures)
    for given in (path, tmp_path):
        for packed, loose in zip(open_faceset(given).faces, SRC.faces, strict=True):
            assert np.array_equal(packed.picture(), loose.picture())
            assert np.array_equal(face_mask(packed), face_mask(loose))
    pak_of(tmp_path, JPEG)
    assert open_faceset(tmp_path).path.name == "faceset.pak"


def test_a_zip_does_without_faces_that_were_deleted_or_share_a_name(tmp_path, caplog):
    entries = [ENTRY | {"filename": name, "eyebrows_expand_mod": i} for i, name in enumerate(["a.jpg", "b.jpg"] * 2)]
    [face] = open_faceset(zip_of(tmp_path, pickle.dumps(entries), {"b.jpg": JPEG})).faces
    assert face.eyebrows_expand == 3
    assert "skipped a.jpg, b.jpg" in caplog.text


def test_a_zip_that_is_no_pack_or_is_damaged(tmp_path):
    with zipfile.ZipFile(tmp_path / "aligned.zip", "w") as archive:
        archive.writestr("a.jpg", JPEG)
    assert "Unpack it" in damage_of(tmp_path / "aligned.zip").remedy
    listing = pickle.dumps([ENTRY | {"filename": "a.jpg"}])
    assert "in a.jpg, the picture is cut" in damage_of(zip_of(tmp_path, listing, {"a.jpg": JPEG[:-9]})).cause
    whole = zip_of(tmp_path, listing, {"a.jpg": JPEG}).read_bytes()
    (tmp_path / "faceset.zip").write_bytes(whole[:-100])
    assert damage_of(tmp_path).code == "truncated"
    (tmp_path / "faceset.zip").write_bytes(whole[:-500] + bytes(9) + whole[-491:])
    assert damage_of(tmp_path).code in ("checksum", "malformed")


def test_a_pack_hides_the_pictures_beside_it(tmp_path):
    pak_of(folder_of(tmp_path, JPEG), plain_jpeg(), plain_jpeg())
    assert len(open_faceset(tmp_path)) == 2


def test_opening_decodes_nothing(monkeypatch):
    monkeypatch.delattr(cv2, "imdecode")
    assert len(open_faceset(FACES / "src")) == len(open_faceset(FACES / "packed")) == 12


def test_any_name_will_do(tmp_path):
    folder = shutil.copytree(FACES / "src", tmp_path / "лица [a-z] (顔) 100%s")
    (folder / "00000_0.jpg").rename(folder / "é [1].jpg")
    assert np.array_equal(open_faceset(folder).faces[-1].picture(), SRC.faces[0].picture())


def test_skipped_pictures_get_one_warning(tmp_path, caplog):
    folder_of(tmp_path, JPEG, plain_jpeg(), b"\x89PNG\r\n")
    for name in ("a.png", "b.JPG", "Thumbs.db", ".DS_Store", "._000.jpg", "notes.txt"):
        (tmp_path / name).write_bytes(JPEG)
    folder_of(tmp_path / "nested.jpg", JPEG)
    assert len(open_faceset(tmp_path)) == 1
    [message] = caplog.messages
    assert "skipped 4 of 5 pictures (001.jpg, 002.jpg, a.png, ...)" in message


def test_absent_keys_have_defaults(tmp_path):
    face = only_face(tmp_path, face_jpeg(face_type=None, landmarks=LANDMARKS))
    assert (face.face_type, face.eyebrows_expand, face.polygons) == (FaceType.FULL_FACE, 1.0, ())
    assert np.array_equal(face.landmarks, LANDMARKS)


def test_the_last_metadata_counts(tmp_path):
    jpeg = with_segment(face_jpeg(face_type="head"), pickle.dumps({"face_type": "half_face"}))
    assert only_face(tmp_path, jpeg).face_type is FaceType.HEAD


def test_a_trailer_is_no_damage(tmp_path):
    assert np.array_equal(only_face(tmp_path, JPEG + b"trailer\0\0").picture(), SRC.faces[0].picture())


def test_polygons_in_their_former_layout(tmp_path):
    face = only_face(tmp_path, face_jpeg(seg_ie_polys=[(1, SQUARE), (0, [])]))
    assert len(face.polygons) == 1
    assert polygon_mask(face).sum() == 100


def test_an_older_pack_holds_the_mask_as_floats(tmp_path):
    [face] = open_faceset(pak_of(tmp_path, plain_jpeg(), xseg_mask=np.full((32, 32, 1), 0.25, np.float32))).faces
    assert face_mask(face) == pytest.approx(np.full((128, 128), 0.25))


def test_nothing_to_train_on(tmp_path):
    with pytest.raises(InputError, match="absent: no such file or folder"):
        open_faceset(tmp_path / "absent")
    with pytest.raises(InputError, match="the faceset is empty"):
        open_faceset(tmp_path)
    with pytest.raises(InputError, match=r"no picture is a \.jpg with face metadata \(000\.jpg\)"):
        open_faceset(folder_of(tmp_path, plain_jpeg()))
    with pytest.raises(InputError, match="not a faceset pack"):
        open_faceset(tmp_path / "000.jpg")
    with pytest.raises(InputError, match="the faceset is empty"):
        open_faceset(pak_of(tmp_path))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"landmarks": None}, "no landmarks"),
        ({"landmarks": LANDMARKS[:5]}, "5 landmarks instead of 68"),
        ({"landmarks": LANDMARKS * np.nan}, "not pairs of pixel coordinates"),
        ({"landmarks": LANDMARKS * 1e9}, "not pairs of pixel coordinates"),
        ({"landmarks": LANDMARKS * 0}, "do not spread"),
        ({"landmarks": "none"}, "not laid out"),
        ({"face_type": "mark_only"}, "mark_only"),
        ({"face_type": "ear"}, "'ear' is unknown"),
        ({"pixels": GREY[:100]}, "128 × 100, but an aligned face is square"),
        ({"eyebrows_expand_mod": float("nan")}, "eyebrows_expand_mod"),
        ({"seg_ie_polys": {"polys": [{}]}}, "not laid out"),
        ({"xseg_mask": "mask.png"}, "XSeg mask is not a picture"),
    ],
)
def test_unusable_metadata(tmp_path, changes, cause):
    damage = damage_of(folder_of(tmp_path, JPEG, face_jpeg(**changes)))
    assert damage.path == tmp_path / "001.jpg"
    assert cause in damage.cause


def test_a_pack_names_its_unusable_face(tmp_path):
    assert "in 000.jpg, the face type is mark_only" in damage_of(pak_of(tmp_path, JPEG, face_type=100)).cause


def test_metadata_that_names_code_is_not_run(tmp_path):
    class Planter:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "planted"),)

    assert damage_of(folder_of(tmp_path, face_jpeg(extra=Planter()))).code == "unsafe-pickle"
    assert damage_of(pak_of(tmp_path, JPEG, extra=Planter())).code == "unsafe-pickle"
    assert not (tmp_path / "planted").exists()


@pytest.mark.parametrize(("name", "data"), [("a.jpg", JPEG), ("faceset.pak", PAK)], ids=["jpeg", "pack"])
def test_a_lost_end_is_found_on_opening(tmp_path, name, data):
    for kept in [*range(30), *range(30, len(data), len(data) // 97), len(data) - 2]:
        (tmp_path / name).write_bytes(data[:kept])
        assert damage_of(tmp_path).code == "truncated", kept
        (tmp_path / name).write_bytes(data[:kept].ljust(len(data), b"\0"))
        assert damage_of(tmp_path).code == "zero-filled", kept


def test_a_picture_that_fails_later_is_named(tmp_path):
    frame = JPEG.index(b"\xff\xc0\x00\x11")
    no_channels = JPEG[: frame + 9] + b"\0" + JPEG[frame + 10 :]
    with pytest.raises(DamageError, match=r"000\.jpg: the picture cannot be decoded"):
        only_face(tmp_path, no_channels).picture()
    with pytest.raises(DamageError, match=r"000\.jpg: the XSeg mask cannot be decoded"):
        only_face(tmp_path, face_jpeg(xseg_mask=np.ones(50, np.uint8))).xseg_mask()
    with pytest.raises(DamageError, match=r"in 000\.jpg, the picture is not 128 × 128"):
        open_faceset(pak_of(tmp_path, plain_jpeg(GREY[:64]))).faces[0].picture()


def test_a_picture_that_changes_or_goes_during_the_run(tmp_path):
    face = only_face(tmp_path, JPEG)
    (tmp_path / "000.jpg").write_bytes(face_jpeg())
    with pytest.raises(InputError, match="changed"):
        face.picture()
    (tmp_path / "000.jpg").unlink()
    with pytest.raises(InputError, match="no such file"):
        face.picture()
