"""Inputs that PyTorch writes, and the comparison with what it loads."""

import zipfile

import numpy as np
import torch
from torch import nn

from ckpttool import open_checkpoint


class Net(nn.Module):
    """An embedding, a batch norm, and a head that is tied to the embedding."""

    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.head = nn.Embedding(7, 4), nn.BatchNorm1d(4), nn.Linear(4, 7)
        self.head.weight = self.embed.weight
        self.register_buffer("scratch", torch.ones(3), persistent=False)
        self.scale = torch.ones(1)

    def forward(self, tokens):
        return self.head(self.norm(self.embed(tokens))) * self.scale


def trained(make_optimizer=torch.optim.AdamW, steps=3):
    torch.manual_seed(0)
    net = Net()
    optimizer = make_optimizer(net.parameters())
    for _ in range(steps):
        net(torch.arange(5)).square().mean().backward()
        optimizer.step()
    return net, optimizer


def training_state():
    net, optimizer = trained()
    return {"model": net.state_dict(), "optimizer": optimizer.state_dict(), "epoch": 2, "global_step": 3}


def saved(folder, value, name="m.pt", legacy=False, **options):
    torch.save(value, folder / name, _use_new_zipfile_serialization=not legacy, **options)
    return folder / name


def repacked(path, change=lambda name, data: data, **options):
    """Write a zip again with Python's zipfile. `change` gets each file's name without the folder, and may drop it."""
    with zipfile.ZipFile(path) as old:
        files = {name: change(name.partition("/")[2], old.read(name)) for name in sorted(old.namelist())}
    with zipfile.ZipFile(path, "w", **options) as new:
        for name, data in files.items():
            if data is not None:
                new.writestr(name, data)
    return path


def facts(tensor):
    """Return the type, shape and bytes of a tensor of PyTorch's or of ckpt's."""
    if not isinstance(tensor, torch.Tensor):
        return tensor.dtype.name, tensor.shape, tensor.read().tobytes()
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.detach().reshape(-1))
    data = flat.view(torch.uint8).numpy() if tensor.numel() else np.empty(0)
    return str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), data.tobytes()


def assert_same(tensors, expected):
    assert list(tensors) == list(expected)
    for key, tensor in tensors.items():
        assert facts(tensor) == facts(expected[key]), key


def lone_tensors(path):
    [part] = open_checkpoint(path).parts.values()
    return part.tensors
