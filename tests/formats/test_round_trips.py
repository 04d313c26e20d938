"""Whole models, there and back."""

import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ckpttool import InputError, convert, open_checkpoint
from tests.helpers import stored
from tests.limits import files
from tests.strategies import arrays, file_names, histories, plain_data

_keys = st.text(min_size=1).map(lambda name: f"{name}:0")
states = st.fixed_dictionaries(
    {
        "iter": st.integers(1, 2**63 - 1),
        "options": st.dictionaries(st.text(), plain_data, max_size=3),
        "loss_history": histories,
        "sample_for_preview": st.none() | st.lists(arrays, max_size=2),
        "fork": plain_data,
    }
)


@settings(max_examples=30)
@given(file_names, states, st.dictionaries(_keys, arrays, max_size=4), st.integers(2, 5), st.none() | st.just(64))
def test_a_folder_through_safetensors(tmp_path_factory, name, state, weights, protocol, shard_size):
    work = tmp_path_factory.mktemp("trip")
    (work / "in").mkdir()
    state = {key: state[key] for key in ("iter", "options", "loss_history", "sample_for_preview", "fork")}
    (work / "in" / f"{name}_FORK_data.dat").write_bytes(pickle.dumps(state, protocol))
    (work / "in" / f"{name}_FORK_encoder.npy").write_bytes(pickle.dumps(weights, protocol))
    convert(work / "in", work / "m.safetensors", keep_previews=True, max_shard_size=shard_size)
    convert(work / "m.safetensors", work / "out")
    assert stored(work / "out") == stored(work / "in")


def test_a_long_name_in_a_wide_script(tmp_path):
    name = "模" * 2000
    convert(files.safetensors(tmp_path, {name: files.entry([1], 1)}, 1), tmp_path / "w.npy")
    assert list(open_checkpoint(tmp_path / "w.npy").parts["w"].tensors) == [name]


def test_a_complex_option(tmp_path):
    path = files.described(tmp_path, family="FORK", options={"a": "1j"}, types={"options": {"dict": {"a": "complex"}}})
    convert(path, tmp_path / "out")
    assert open_checkpoint(tmp_path / "out" / "FORK_data.dat").options == {"a": np.complex128(1j)}


def test_metadata_that_the_library_would_refuse_is_not_written(tmp_path):
    files.safetensors(tmp_path, {"w": files.entry([1], 1)}, 1).rename(tmp_path / "a.safetensors")
    index = files.shard_index(tmp_path, {"w": "a.safetensors"}, note="\ud800")
    with pytest.raises(InputError, match="not valid Unicode"):
        convert(index, tmp_path / "out.safetensors")
