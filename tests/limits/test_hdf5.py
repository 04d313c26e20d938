"""HDF5 files that lead to other files, ask for too much, or defeat the HDF5 library, in a process with 1 GB."""

import json
import zipfile
import zlib

import h5py
import numpy as np
import pytest

from ckpttool import limits
from tests.limits.running import run
from tests.limits.test_refusals import HUGE, assert_refused
from tests.paths import REFERENCE

SOUND = REFERENCE / "keras" / "model.weights.h5"


def virtual(group, other):
    layout = h5py.VirtualLayout((3,), "f4")
    layout[:] = h5py.VirtualSource(other, "layers/dense/vars/1", (3,))
    group.create_virtual_dataset("0", layout)


def compressed(group, chunks, chunk_bytes):
    dataset = group.create_dataset("0", (chunks * chunk_bytes,), "u1", chunks=(chunk_bytes,), compression="gzip")
    zeros = zlib.compress(bytes(chunk_bytes))
    for number in range(chunks):
        dataset.id.write_direct_chunk((number * chunk_bytes,), zeros)


def weights_file(folder, fill):
    """Return a file whose one layer `fill(group, other)` has filled. `other` is a sound file beside it."""
    (other := folder / "other.h5").write_bytes(SOUND.read_bytes())
    with h5py.File(path := folder / "m.weights.h5", "w") as file:
        fill(file.create_group("layers/dense/vars"), str(other))
    return path


REFUSED = {
    "an external link": lambda group, other: group.update({"0": h5py.ExternalLink(other, "layers/dense/vars/0")}),
    "an external dataset": lambda group, other: group.create_dataset("0", (4,), "u1", external=[(other, 0, 4)]),
    "a virtual dataset": virtual,
    "a soft link": lambda group, _: group.update({"0": h5py.SoftLink("/layers/dense/vars/0")}),
    "a cycle": lambda group, _: group.update({"0": group.parent}),
    "bytes of tensors": lambda group, _: group.create_dataset("0", (HUGE,), "f4"),
    "bytes of tensors for a file": lambda group, _: compressed(group, 2000, 10**6),
    f"limit of {limits.NESTING} levels": lambda group, _: group.create_group("a/" * 2000),
    "characters in a name": lambda group, _: group.create_group("a" * 5000),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_refused(capped, tmp_path, cause):
    assert_refused(capped, weights_file(tmp_path, REFUSED[cause]), cause)


def test_a_link_is_refused_in_a_zip_too(capped, tmp_path):
    with zipfile.ZipFile(path := tmp_path / "m.keras", "w") as archive:
        archive.write(weights_file(tmp_path, REFUSED["an external link"]), "model.weights.h5")
    assert_refused(capped, path, "an external link")


def test_a_config_that_repeats_a_long_name(capped, tmp_path):
    layers = [{"class_name": "A", "config": {}}] * 30_000
    config = {"config": {"layers": [{"class_name": "A" * 4000, "config": {"layers": layers}}]}}
    with zipfile.ZipFile(path := tmp_path / "m.keras", "w") as archive:
        archive.write(SOUND, "model.weights.h5")
        archive.writestr("config.json", json.dumps(config))
    assert_refused(capped, path, "characters in names")


def test_the_librarys_memory_is_limited(capped, tmp_path):
    def fill(group, _):
        # A chunk may be larger than its dataset, and is inflated whole.
        dataset = group.create_dataset("0", (1,), "u1", maxshape=(None,), chunks=(10**8,), compression="gzip")
        dataset.id.write_direct_chunk((0,), zlib.compress(np.zeros(10**8, "u1"), 1))

    assert_refused(capped, weights_file(tmp_path, fill), "bytes of memory", HDF5_MEMORY_BYTES=70_000_000)


# With each of these bytes, version 1.14.6 of the library crashes or loops for ever.
@pytest.mark.parametrize(("offset", "byte"), [(13593, 255), (2072, 1)], ids=["crash", "loop"])
def test_one_wrong_byte_that_defeats_the_library(capped, tmp_path, offset, byte):
    data = bytearray(SOUND.read_bytes())
    data[offset] = byte
    (path := tmp_path / "m.weights.h5").write_bytes(data)
    assert_refused(capped, path, "the file is damaged", HDF5_STEP_SECONDS=0.2)
    assert capped(run, "verify", SOUND)[0] == 0
