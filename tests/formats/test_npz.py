import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file

from ckpttool import DamageError, open_checkpoint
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


def test_layouts_roles_and_what_cannot_be_held(ckpt, tmp_path):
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


def test_nothing_to_convert(ckpt, tmp_path):
    np.savez(tmp_path / "a.npz", options={"a": 1})
    assert "only options (object)" in ckpt("convert", tmp_path / "a.npz", tmp_path / "m.safetensors", code=2).err


def test_it_is_never_written(ckpt, tmp_path):
    np.savez(path := tmp_path / "a.npz", w=np.ones(2))
    before = tree(tmp_path)
    assert "never changes one" in ckpt("convert", path, path, "--force", code=2).err
    assert "does not write .npz" in ckpt("convert", path, tmp_path / "b.npz", code=2).err
    assert "does not write .pt" in ckpt("convert", path, tmp_path / "b.PT", code=2).err
    assert tree(tmp_path) == before


def test_a_cut_file(tmp_path):
    np.savez(path := tmp_path / "a.npz", w=np.ones(200))
    path.write_bytes(path.read_bytes()[:-50])
    with pytest.raises(DamageError, match="cut short"):
        open_checkpoint(path)
