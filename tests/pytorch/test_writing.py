"""What ckpt writes for PyTorch, as `torch.load(weights_only=True)` reads it."""

import argparse
import collections
import errno
import json
import pickletools
import shutil
import zipfile
from pathlib import PurePosixPath

import numpy as np
import pytest
import safetensors.torch
import torch
from safetensors.numpy import save_file

from ckpttool import Checkpoint, InputError, Part, Tensor, convert, open_checkpoint, save_checkpoint
from ckpttool.formats.bounds import resolve_dtype
from ckpttool.nesting import DEVICE, DTYPE, PARAMETER, SIZE, Instance, Reference
from ckpttool.store.transaction import disk
from tests.helpers import THOROUGH, exact, stored, tree, unpickle
from tests.paths import REFERENCE, ROOT

GOLDEN = ROOT / "tests/golden/v2"
DTYPES = [
    *("bool", "complex64", "bfloat16", "float16", "float32", "float64"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *(f"float8_{kind}" for kind in ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "e8m0fnu")),
]


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def load(path, **options):
    return torch.load(path, weights_only=True, **options)


def described(value, storages=None):
    """Return a form of `value` for which == compares types, order, attributes, dtypes, bits and ties."""
    storages = {} if storages is None else storages
    match value:
        case torch.Tensor():
            data = value.detach().reshape(-1).view(torch.uint8).numpy().tobytes()
            storage = storages.setdefault(value.data_ptr(), len(storages)) if data else None
            return type(value), value.dtype, value.shape, value.requires_grad, data, storage
        case dict():
            items = [(exact(key), described(item, storages)) for key, item in value.items()]
            return type(value), items, exact(getattr(value, "__dict__", None))
        case list() | tuple():
            return type(value), [described(item, storages) for item in value]
    return exact(value)


def network(seed=0):
    torch.manual_seed(seed)
    net = torch.nn.Sequential(
        torch.nn.Embedding(7, 4), torch.nn.BatchNorm1d(4), torch.nn.Dropout(0.2), torch.nn.Linear(4, 7)
    )
    net[3].weight = net[0].weight
    return net


class Run:
    def __init__(self, seed):
        self.net = network(seed)
        self.optimizer = torch.optim.AdamW(self.net.parameters(), 0.1, amsgrad=True)
        self.schedule = torch.optim.lr_scheduler.MultiStepLR(self.optimizer, [2, 5])

    def train(self, steps):
        for _ in range(steps):
            self.optimizer.zero_grad()
            torch.nn.functional.cross_entropy(self.net(torch.randint(7, [9])), torch.arange(9) % 7).backward()
            self.optimizer.step()
            self.schedule.step()
        return self

    def state(self):
        parts = {name: each.state_dict() for name, each in vars(self).items()}
        return parts | {"random": torch.get_rng_state(), "epoch": 3, "best": torch.tensor(torch.inf)}

    def resume(self, state):
        for name, each in vars(self).items():
            each.load_state_dict(state[name])
        torch.set_rng_state(state["random"])
        return self


@pytest.mark.parametrize("flags", [[], ["--drop-shared", "--max-shard-size", "1KB"]])
def test_a_training_checkpoint_comes_back_and_trains_on_to_the_same_bits(ckpt, flags):
    run = Run(0).train(3)
    torch.save(run.state(), "run.pt")
    expected = described(run.train(4).state())
    ckpt("convert", "run.pt", "run.safetensors", *flags)
    assert ckpt("convert", "run.safetensors", "back.pth").err == ""
    assert described(load("back.pth")) == described(load("run.pt"))
    assert described(Run(1).resume(load("back.pth")).train(4).state()) == expected


@pytest.mark.parametrize("target", ["direct.pt", "middle.safetensors"])
def test_all_that_weights_only_loads_comes_back(ckpt, target):
    tied = torch.ones(2)
    state = {
        "keys": {1: 1, "1": 2, None: 3, (1, "a"): 4, 2.5: 5, False: 6},
        "numbers": [-(2**31) - 1, 2**64, -0.0, float("nan"), -float("inf"), 1 - 2j, True],
        "text": ("", "é\U0001f600\n", b"\x00\xff", bytearray(b"ab")),
        "containers": [(), [], {}, {1, 2}, collections.Counter("aab"), collections.OrderedDict(b=1, a=[tied])],
        "torch": [torch.Size([2, 3]), torch.device("cuda:1"), torch.bfloat16],
        "model": {"w": torch.nn.Parameter(torch.ones(1)), "v": torch.nn.Parameter(torch.ones(1), False), "t": tied},
    }
    torch.save(state, "in.pt")
    ckpt("convert", "in.pt", target)
    assert ckpt("convert", target, "out.pt").err == ""
    assert described(load("out.pt")) == described(state)


def test_two_optimizers_without_their_networks():
    state = {"optimizers": [Run(seed).train(1).optimizer.state_dict() for seed in (0, 1)], "iter": 1}
    torch.save(state, "in.state")
    convert(convert("in.state", "m.safetensors").path, "out.pt")
    assert described(load("out.pt")) == described(state)


@pytest.mark.parametrize("mmap", [False, True])
def test_every_dtype_and_shape(mmap):
    random, tensors = np.random.default_rng(0), {}
    for name in DTYPES:
        for shape in [(), (3, 0, 2), (2, 1, 3)]:
            dtype = resolve_dtype(name)
            data = random.integers(2 if name == "bool" else 256, size=(*shape, dtype.itemsize), dtype=np.uint8)
            tensors[f"{name} {shape}"] = data.view(dtype).reshape(shape)
    save_checkpoint(Checkpoint({"all": Part("all", {key: Tensor.of(each) for key, each in tensors.items()})}), "a.bin")
    loaded, read = load("a.bin", mmap=mmap), open_checkpoint("a.bin").parts.popitem()[1].tensors
    assert list(loaded) == list(tensors)
    for key, array in tensors.items():
        assert described(loaded[key])[1:5] == (getattr(torch, array.dtype.name), array.shape, False, array.tobytes())
        assert loaded[key].data_ptr() % 64 == 0
        assert exact(read[key].read()) == exact(array)


def test_the_zip_is_valid_and_always_the_same(ckpt, tmp_path):
    torch.save(network().state_dict(), "in.pt")
    done = json.loads(ckpt("convert", "in.pt", "a.ckpt", "--to", "pytorch", "--json").out)
    assert (done["format"], done["tensors"], done["bytes"]) == ("pytorch", 8, 4 * (28 + 16 + 7) + 8)
    progress = []
    convert("a.ckpt", "b.pt", on_progress=lambda *counts: progress.append(counts))
    assert progress[-1] == (done["bytes"], done["bytes"])
    assert (tmp_path / "a.ckpt").read_bytes() == (tmp_path / "b.pt").read_bytes()
    with zipfile.ZipFile("b.pt") as archive:
        assert archive.testzip() is None


def test_the_zip64_list_of_files(monkeypatch):
    torch.save(network().state_dict(), "in.pt")
    with monkeypatch.context() as patch:
        patch.setattr(zipfile, "ZIP64_LIMIT", 20)
        convert("in.pt", "out.pt")
    convert("out.pt", "again.pt")
    assert described(load("out.pt", mmap=True)) == described(load("again.pt")) == described(load("in.pt"))


@pytest.mark.skipif(not THOROUGH, reason="writes 4.3 GB")
def test_a_tensor_of_over_4_gigabytes(tmp_path):
    count, chunk = 4100, np.arange(1 << 18, dtype="f4")
    large = Tensor(chunk.dtype, (count, chunk.size), lambda: [chunk] * count)
    try:
        save_checkpoint(Checkpoint({"a": Part("a", {"large": large, "after": Tensor.of([7])})}), "large.pt")
        loaded = load("large.pt", mmap=True)
        assert (loaded["large"][-1].numpy() == chunk).all()
        assert loaded["after"].tolist() == open_checkpoint("large.pt").parts.popitem()[1].tensors["after"].read() == [7]
    finally:
        shutil.rmtree(tmp_path)


def test_foreign_objects_become_plain_data_with_a_notice(ckpt):
    args = argparse.Namespace(out=PurePosixPath("runs/a"), lr=np.float32(0.5), mean=np.arange(2.0))
    torch.save({"model": network().state_dict(), "args": args}, "in.pt")
    ckpt("convert", "in.pt", "m.safetensors")
    notice = ckpt("convert", "m.safetensors", "out.pt").err
    for change in ("argparse.Namespace as dict", "PurePosixPath as str", "float32 as float", "ndarray as Tensor"):
        assert change in notice
    expected = {"out": "runs/a", "lr": 0.5, "mean": torch.arange(2.0, dtype=torch.float64)}
    assert described(load("out.pt")["args"]) == described(expected)


@pytest.mark.parametrize(
    "instance",
    [
        Instance(DTYPE, "load"),
        Instance(DTYPE, "float32\n0cos\nmkdir"),
        Instance(DEVICE, "nowhere"),
        Instance(SIZE, ("a",)),
        Instance(PARAMETER, 3),
        Instance("os.mkdir", ("made",)),
        Instance("builtins.int", 2**3000),
    ],
)
def test_no_name_from_a_file_becomes_an_import(instance):
    save_checkpoint(Checkpoint({"a": Part("a", {})}, nesting=[instance, Reference("a")]), "m.safetensors")
    convert("m.safetensors", "out.pt")
    assert load("out.pt") in ([instance.value, {}], [str(instance.value), {}])
    with zipfile.ZipFile("out.pt") as archive:
        assert "GLOBAL" not in [opcode.name for opcode, _, _ in pickletools.genops(archive.read("archive/data.pkl"))]


def test_a_dtype_that_pytorch_lacks_is_refused(tmp_path):
    narrow = Tensor.of(np.zeros(4, resolve_dtype("float6_e2m3fn")))
    with pytest.raises(InputError, match="cannot write float6_e2m3fn"):
        save_checkpoint(Checkpoint({"a": Part("a", {"w": narrow})}), "out.pt")
    assert tree(tmp_path) == {}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("room", [0, 100, 1500, 2300])
def test_a_full_disk_leaves_the_old_file(ckpt, tmp_path, monkeypatch, room):
    torch.save(network().state_dict(), "m.pt")
    before, write = tree(tmp_path), disk.write

    def write_until_full(stream, data):
        if stream.tell() + len(data) > room:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(stream, data)

    monkeypatch.setattr(disk, "write", write_until_full)
    assert "No space left" in ckpt("convert", "m.pt", "m.pt", "--force", code=3).err
    assert tree(tmp_path) == before


# Choosing and renaming


@pytest.mark.parametrize("target", ["ema.pt", "ema.safetensors"])
def test_one_part_without_its_prefix_passes_a_strict_load(ckpt, target):
    ema = torch.nn.DataParallel(network(1))
    torch.save(Run(0).train(1).state() | {"ema": ema.state_dict()}, "run.pt")
    ckpt("convert", "run.pt", target, "--part", "ema", "--rename-key", r"^module\.=")
    net = network(2)
    net.load_state_dict(load(target) if target == "ema.pt" else safetensors.torch.load_file(target), strict=True)
    ckpt("convert", target, "again.pt")
    assert described(net.state_dict()) == described(load("again.pt")) == described(ema.module.state_dict())


def test_what_is_left_out_leaves_the_rest_in_place(ckpt):
    torch.save(state := Run(0).train(1).state(), "run.pt")
    ckpt("convert", "run.pt", "out.pt", "--no-optimizer", "--exclude", "net/1.*", "--dtype", "float16")
    out = load("out.pt")
    assert ("optimizer" in out, out["epoch"], list(out["net"])) == (False, 3, ["0.weight", "3.weight", "3.bias"])
    assert torch.equal(out["net"]["0.weight"], state["net"]["0.weight"].half())
    assert out["net"]["0.weight"].data_ptr() == out["net"]["3.weight"].data_ptr()


def test_without_the_optimizer_only_the_weights_remain(ckpt):
    torch.save(Run(0).train(1).state(), "run.pt")
    assert "leaves out random, best" in ckpt("convert", "run.pt", "out.safetensors", "--no-optimizer").err
    network().load_state_dict(safetensors.torch.load_file("out.safetensors"), strict=True)


def test_a_tensor_that_cannot_be_converted_is_reported_only_if_its_part_is_chosen(ckpt):
    torch.save({"a": {"w": torch.ones(2), "s": torch.eye(2).to_sparse()}, "b": {"w": torch.ones(2)}}, "in.pt")
    assert "a/s (sparse_coo)" in ckpt("convert", "in.pt", "a.pt", "--part", "a").err
    assert ckpt("convert", "in.pt", "b.pt", "--part", "b").err == ""


def test_a_weight_file_cannot_hold_the_plain_values(ckpt):
    torch.save({"model": {"w": torch.ones(2)}, "epoch": 3}, "in.pt")
    assert "values around them are left out" in ckpt("convert", "in.pt", "w.npy").err
    assert ckpt("convert", "in.pt", "v.npy", "--part", "model").err == ""


# Other sources


def test_a_deepfacelab_model_goes_there_and_back(ckpt, model, tmp_path):
    ckpt("convert", model, "model.pt", "--keep-previews")
    state, data = load("model.pt"), unpickle(model / "tiny_SAEHD_data.dat")
    weights = {key: tensor.numpy() for key, tensor in state["encoder"].items()}
    assert exact(weights) == exact(unpickle(model / "tiny_SAEHD_encoder.npy"))
    assert (state["ckpt"]["iteration"], state["ckpt"]["options"]) == (20, data["options"])
    assert json.loads(ckpt("verify", "model.pt", "--json").out) == {"ok": True, "findings": []}
    ckpt("convert", "model.pt", "back")
    assert stored(tmp_path / "back") == stored(model)


@pytest.mark.parametrize(
    "change",
    [
        lambda state: state.pop("encoder"),
        lambda state: state.update(note="mine"),
        lambda state: state["encoder"].update(more=torch.ones(1)),
        lambda state: state["encoder"].update(dict.fromkeys(state["encoder"], 1)),
        lambda state: state["ckpt"].update(iteration="x"),
        lambda state: state.update(ckpt="runs/last.pt"),
    ],
)
def test_a_model_that_a_script_has_changed_is_an_ordinary_file(model, change):
    change(state := load(convert(model, "model.pt").path))
    torch.save(state, "changed.pt")
    assert open_checkpoint("changed.pt").family is None
    assert described(load(convert("changed.pt", "copy.pt").path)) == described(state)


def test_a_tensorflow_checkpoint_keeps_its_roles_and_its_step(ckpt):
    source = REFERENCE / "tf1-checkpoint"
    assert ckpt("convert", source, "tf.pt").err == ""
    assert list(load("tf.pt")) == ["weights", "optimizer", "ckpt"]
    before, after = (json.loads(ckpt("inspect", path, "--values", "--json").out) for path in (source, "tf.pt"))
    assert after == before | {"format": "pytorch"}


def test_metadata_is_left_out_with_a_notice(ckpt):
    save_file({"w": np.ones(2)}, "in.safetensors", {"license": "MIT"})
    assert "no place for the source's metadata" in ckpt("convert", "in.safetensors", "out.pt").err
    assert list(load("out.pt")) == ["w"]


# In place


def test_a_cast_in_place_keeps_the_ties_and_can_be_undone(ckpt, tmp_path):
    torch.save(Run(0).train(1).state(), "run.pt")
    original = (tmp_path / "run.pt").read_bytes()
    ckpt("snapshot", "run.pt", "--label", "full")
    assert "kept as s2" in ckpt("convert", "run.pt", "run.pt", "--force", "--dtype", "bfloat16").out
    net = load("run.pt")["net"]
    assert (net["0.weight"].dtype, net["0.weight"].data_ptr()) == (torch.bfloat16, net["3.weight"].data_ptr())
    ckpt("restore", "run.pt", "full")
    assert (tmp_path / "run.pt").read_bytes() == original


@pytest.mark.parametrize(("source", "target"), [("a.ckpt", "a.ckpt"), ("a.pth.tar", "b.tar"), ("last", "last")])
def test_a_file_that_is_named_like_its_source_is_pytorch_too(source, target):
    torch.save({"w": torch.ones(1)}, source)
    convert(source, target, dtype="float16", force=True)
    assert load(target)["w"].dtype == torch.float16


def test_an_average_is_a_checkpoint_like_its_inputs(ckpt):
    first, second = Run(0).train(1).state(), Run(1).train(1).state()
    torch.save(first, "a.pt")
    torch.save(second, "b.pt")
    ckpt("average", "a.pt", "b.pt", "--output", "a.pt", "--force")
    for key, tensor in first["net"].items():
        if key != "3.weight":  # tied to one that has been done
            tensor.copy_((tensor.double() + second["net"][key]) / 2)
    assert described(load("a.pt")) == described(first)


# Stored files keep opening


@pytest.mark.parametrize("name", ["run.safetensors", "dropped.safetensors"])
def test_a_golden_file_converts_back(name):
    assert described(load(convert(GOLDEN / name, "back.pt").path)) == described(load(GOLDEN / "source.pt"))


def test_the_golden_model_opens():
    found = open_checkpoint(GOLDEN / "model.pt")
    assert (found.name, found.family, found.iteration, found.seed) == ("gold", "Line", 2, 7)
    assert exact([found.options, found.extras]) == exact([{"lr": np.float32(0.5)}, {"fork": (1, b"a")}])
    assert found.loss_history.values.tolist() == [[2], [1]]
    assert (found.parts["net"].tensors["w:0"].read().tolist(), found.parts["opt"].step) == ([1, 2], 2)
