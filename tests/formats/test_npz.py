import json

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

from ckpttool import DamageError, InputError, convert, inspect, open_checkpoint
from tests.helpers import NamesCode, exact, tree
from tests.strategies import arrays


@given(
    content=st.dictionaries(st.text("ab/.é", min_size=1), arrays, min_size=1),
    save=st.sampled_from([np.savez, np.savez_compressed]),
)
def test_any_arrays_read_as_numpy_reads_them(tmp_path_factory, content, save):
    save(path := tmp_path_factory.mktemp("any") / "a.npz", **content)
    tensors = open_checkpoint(path).parts["weights"].tensors
    assert exact({name: tensor.read() for name, tensor in tensors.items()}) == exact(content)


def test_layouts_roles_and_unsupported_dtypes(ckpt, tmp_path):
    w = np.arange(600_000, dtype="f4").reshape(3, 400, 500)
    numbers = {"w:0": np.asfortranarray(w, ">f4"), "w/Adam:0": w, "global_step:0": np.array(9)}
    others = {"code": np.array([NamesCode(tmp_path / "ran")]), "words": np.array(["a"]), "z": np.ones(1, complex)}
    np.savez_compressed(tmp_path / "a.npz", **numbers, **others)
    path = (tmp_path / "a.npz").rename(tmp_path / "renamed.bin")

    document = json.loads(ckpt("inspect", path, "--json").out)
    assert (document["format"], document["parameters"], document["iteration"]) == ("npz", w.size, 9)
    assert [tensor["of"] for tensor in document["parts"][1]["tensors"]] == ["w:0", None]
    assert [each["dtype"] for each in document["omitted"]] == ["object", "string", "complex128"]
    assert "code (object), words (string), z (complex128)" in ckpt("convert", path, tmp_path / "m.safetensors").err
    np.testing.assert_equal(load_file(tmp_path / "m.safetensors"), {"w": w, "w/Adam": w, "global_step": 9})
    assert not (tmp_path / "ran").exists()


def values(checkpoint):
    return exact({key: tensor.read() for part in checkpoint.parts.values() for key, tensor in part.tensors.items()})


@pytest.fixture
def void(tmp_path):
    np.savez(path := tmp_path / "a.npz", kernel=np.arange(4).astype(ml_dtypes.bfloat16), bias=np.ones(2, "f4"))
    return path


def test_bfloat16_is_read_once_it_is_named(ckpt, void, tmp_path):
    shown = ckpt("inspect", void, "--void-dtype", "bfloat16", "--json")
    assert (json.loads(shown.out)["parameters"], json.loads(shown.out)["omitted"], shown.err) == (6, [], "")
    assert not ckpt("convert", void, tmp_path / "m.safetensors", "--void-dtype", "bfloat16").err
    kernel = load_file(tmp_path / "m.safetensors")["kernel"]
    assert (kernel.dtype.name, kernel.tolist()) == ("bfloat16", [0, 1, 2, 3])
    assert inspect(void, void_dtype="bfloat16").checkpoint.parts["weights"].tensors["kernel"].read().tolist()[3] == 3


@pytest.mark.parametrize(
    "line",
    [
        *("inspect a.npz", "verify a.npz", "diff a.npz a.npz", "report a.npz --output a.html"),
        *("convert a.npz m.safetensors", "average a.npz a.npz --output m.safetensors"),
    ],
)
def test_every_command_names_the_flag_once(ckpt, void, monkeypatch, line):
    monkeypatch.chdir(void.parent)
    err = ckpt(*line.split()).err
    assert err.count("`ckpt convert`, as in `--void-dtype bfloat16`") == err.count("left out kernel") == 1


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu"])
def test_each_width_takes_its_own_type(tmp_path, name):
    numbers = np.asfortranarray([[1, 2, 4], [8, 16, 32]])
    types = {"w": "bfloat16", "w/Adam": "bfloat16", "narrow": name, "coded": "float8_e5m2"}
    content = {key: numbers.astype(getattr(ml_dtypes, each)) for key, each in types.items()}
    np.savez(path := tmp_path / "a.npz", **content, record=np.zeros(1, "i1,i1"), wide=np.zeros(1, "V4"))
    checkpoint = open_checkpoint(path, void_dtype=["bfloat16", name])
    assert values(checkpoint) == exact({key: content[key] for key in ("w", "narrow", "coded", "w/Adam")})
    assert [each.key for each in checkpoint.omitted] == ["record", "wide"]
    assert [each.key for each in open_checkpoint(path, void_dtype=name).omitted] == ["w", "w/Adam", "record", "wide"]


def test_a_void_type_that_cannot_apply_is_refused(void, tmp_path):
    with pytest.raises(InputError, match="Did you mean bfloat16"):
        open_checkpoint(void, void_dtype="float16")
    with pytest.raises(InputError, match="cannot be both"):
        open_checkpoint(void, void_dtype=["float8_e4m3fn", "float8_e8m0fnu"])
    save_file({"w": np.ones(1)}, tmp_path / "m.safetensors")
    with pytest.raises(InputError, match=r"only an \.npz"):
        open_checkpoint(tmp_path / "m.safetensors", void_dtype="bfloat16")
    np.savez(void, kernel=np.ones(1, ml_dtypes.bfloat16))
    with pytest.raises(InputError, match="Name the type with --void-dtype"):
        convert(void, tmp_path / "out.safetensors")


def test_nothing_to_convert(ckpt, tmp_path):
    np.savez(tmp_path / "a.npz", options={"a": 1})
    assert "only options (object)" in ckpt("convert", tmp_path / "a.npz", tmp_path / "m.safetensors", code=2).err


def test_it_is_never_written(ckpt, tmp_path):
    np.savez(path := tmp_path / "a.npz", w=np.ones(2))
    before = tree(tmp_path)
    assert "never changes one" in ckpt("convert", path, path, "--force", code=2).err
    assert "does not write .npz" in ckpt("convert", path, tmp_path / "b.npz", code=2).err
    assert "does not write .gguf" in ckpt("convert", path, tmp_path / "b.GGUF", code=2).err
    assert tree(tmp_path) == before


def test_a_cut_file(tmp_path):
    np.savez(path := tmp_path / "a.npz", w=np.ones(200))
    path.write_bytes(path.read_bytes()[:-50])
    with pytest.raises(DamageError, match="cut short"):
        open_checkpoint(path)
