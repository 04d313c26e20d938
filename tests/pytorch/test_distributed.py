"""Folders from `torch.distributed.checkpoint`."""

import json
import pickle
from itertools import pairwise, product

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.tensor._shards_wrapper import LocalShardsWrapper

import ckpttool
from ckpttool import open_checkpoint
from ckpttool.formats.pytorch import views
from tests.pytorch.files import Net, assert_same, lone_tensors, trained

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
WHOLE = torch.arange(35.0).view(5, 7)


class Chunked(LocalShardsWrapper):
    """A tensor that one process saves in several chunks, as several processes would."""

    def size(self):
        return WHOLE.size()


def save_chunked(folder, rows=(0, 2, 5), columns=(0, 7)):
    boxes = list(product(pairwise(rows), pairwise(columns)))
    shards = [WHOLE[top:bottom, left:right].clone() for (top, bottom), (left, right) in boxes]
    tensor = Chunked(shards, [(top, left) for (top, _), (left, _) in boxes])
    tensor._storage_meta.size = WHOLE.size()
    dcp.save({"w": tensor}, storage_writer=dcp.FileSystemWriter(folder, thread_count=2))
    return folder


def test_a_training_checkpoint(ckpt, tmp_path):
    net, optimizer = trained()
    state = {"model": net.state_dict(), "optimizer": get_optimizer_state_dict(net, optimizer), "step": 3}
    dcp.save(state, checkpoint_id=(folder := tmp_path / "step-3"))
    for path in (folder, folder / ".metadata", folder / "__0_0.distcp"):
        assert_same(open_checkpoint(path).parts["model"].tensors, net.state_dict())
    found = json.loads(ckpt("inspect", folder, "--json").out)
    assert (found["format"], found["iteration"], found["globals"]) == ("pytorch", 3, [])
    assert (found["parts"][1]["optimizer"], found["parts"][1]["settings"][0]["betas"]) == ("adamw", [0.9, 0.999])
    assert open_checkpoint(folder).parts["optimizer"].roles["state.norm.bias.exp_avg"].owner == "norm.bias"
    assert ckpttool.verify(folder).findings == []
    ckpt("convert", folder, tmp_path / "m.safetensors", "--part", "model")
    Net().load_state_dict(load_file(tmp_path / "m.safetensors"), strict=True)


@pytest.mark.parametrize(("rows", "columns"), [((0, 2, 5), (0, 7)), ((0, 5), (0, 3, 7)), ((0, 1, 5), (0, 3, 4, 7))])
def test_chunks_are_joined(tmp_path, monkeypatch, rows, columns):
    dcp.load(loaded := {"w": torch.zeros(5, 7)}, checkpoint_id=save_chunked(tmp_path, rows, columns))
    assert torch.equal(loaded["w"], WHOLE)
    monkeypatch.setattr(views, "_SLAB_BYTES", 60)
    assert_same(lone_tensors(tmp_path), loaded)


def editing(change):
    def edit(folder):
        change(metadata := pickle.loads((folder / ".metadata").read_bytes()))
        (folder / ".metadata").write_bytes(pickle.dumps(metadata))

    return edit


def rewriting(name, change):
    return lambda folder: (folder / name).write_bytes(change((folder / name).read_bytes()))


def overlap(metadata):
    top, bottom = metadata.state_dict_metadata["w"].chunks
    top.sizes, bottom.sizes = torch.Size([3, 7]), torch.Size([2, 7])


def lead_outside(metadata):
    next(iter(metadata.storage_data.values())).relative_path = "../elsewhere.distcp"


DAMAGE = {
    "lost metadata": ("missing-state", lambda folder: (folder / ".metadata").unlink()),
    "cut metadata": ("truncated", rewriting(".metadata", lambda data: data[:300])),
    "code": ("unsafe-pickle", rewriting(".metadata", lambda _: b"cos\ngetcwd\n)R.")),
    "lost file": ("not-a-checkpoint", lambda folder: (folder / "__0_1.distcp").unlink()),
    "cut file": ("truncated", rewriting("__0_1.distcp", lambda data: data[:-1])),
    "changed value": ("checksum", rewriting("__0_0.distcp", lambda data: data.replace(b"\0\0\x80?", b"\1\0\x80?"))),
    "lost chunk": ("missing-tensor", editing(lambda metadata: metadata.state_dict_metadata["w"].chunks.pop())),
    "overlap": ("missing-tensor", editing(overlap)),
    "a file elsewhere": ("malformed", editing(lead_outside)),
}


@pytest.mark.parametrize("case", DAMAGE)
def test_damage(ckpt, tmp_path, case):
    code, spoil = DAMAGE[case]
    spoil(save_chunked(folder := tmp_path / "saved"))
    assert [finding.code for finding in ckpttool.verify(folder).findings] == [code]
    ckpt("convert", folder, tmp_path / "m.safetensors", code=2)
