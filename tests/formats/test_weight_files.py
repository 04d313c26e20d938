import pickle

import numpy as np
import pytest

from ckpttool import DamageError, convert, open_checkpoint
from tests.helpers import exact, unpickle

WEIGHTS = {"b:0": np.arange(6, dtype="f4").reshape(2, 3), "a:0": np.ones(2, "f2")}


def test_the_counted_form_converts_to_the_stock_form(tmp_path):
    entries = [len(WEIGHTS), *({key: value} for key, value in WEIGHTS.items())]
    (tmp_path / "me.npy").write_bytes(b"".join(pickle.dumps(entry, 4) for entry in entries))
    convert(tmp_path / "me.npy", tmp_path / "stock.npy")
    assert exact(unpickle(tmp_path / "stock.npy")) == exact(WEIGHTS)


def test_a_count_beyond_the_entries_is_a_cut_file(tmp_path):
    (tmp_path / "me.npy").write_bytes(pickle.dumps(3) + pickle.dumps(WEIGHTS))
    with pytest.raises(DamageError, match="cut short"):
        open_checkpoint(tmp_path / "me.npy")


@pytest.mark.parametrize("counter", [np.int64(9), np.array(9), np.array([9]), 9])
def test_the_step_counter_in_every_form(tmp_path, counter):
    (tmp_path / "state.npy").write_bytes(pickle.dumps({"iters:0": counter}))
    [part] = open_checkpoint(tmp_path / "state.npy").parts.values()
    assert (part.role, part.step) == ("optimizer", 9)


@pytest.mark.parametrize(
    ("content", "code", "cause"),
    [
        (b"", "truncated", "empty"),
        (bytes(5000), "zero-filled", "zeros"),
        (pickle.dumps(WEIGHTS)[:30] + bytes(500), "zero-filled", "zeros"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "not-a-checkpoint", "Git LFS"),
        (b"\n<!DOCTYPE html><title>Quota exceeded</title>", "not-a-checkpoint", "web page"),
        (b"GGUF\3\0\0\0", "not-a-checkpoint", "GGUF"),
        (b"PK\x03\x04" + bytes(26) + b"archive/data.pkl", "truncated", "cut short"),
        (pickle.dumps(0x1950A86A20F9469CFC6C, 2), "truncated", "cut short"),
        (b"\x93NUMPY\x01\x00", "not-a-checkpoint", "NumPy array"),
        (b"some notes", "not-a-checkpoint", "not a checkpoint"),
        (pickle.dumps([1, 2]), "not-a-checkpoint", "holds a list"),
        (pickle.dumps({"archi": "df"}), "not-a-checkpoint", "'archi'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_error_says_what_kind_of_file_it_is(tmp_path, content, code, cause):
    (tmp_path / "encoder.npy").write_bytes(content)
    with pytest.raises(DamageError, match=rf"encoder\.npy: .*{cause}") as refusal:
        open_checkpoint(tmp_path / "encoder.npy")
    assert refusal.value.code == code


def test_a_file_that_changes_after_opening_is_not_read(model):
    tensors = open_checkpoint(model).parts["inter_B"].tensors
    (model / "tiny_SAEHD_inter_B.npy").write_bytes((model / "tiny_SAEHD_encoder.npy").read_bytes())
    with pytest.raises(DamageError, match="changed while it was read"):
        tensors["dense1/weight:0"].read()
