"""A tiny model whose biases rise by 1 with each training step, so that files of different saves can be told apart."""

from pathlib import Path

import numpy as np

import ckpttool as ckpt
from ckpttool import nn

FAMILY = f"{__name__}:Counter"
FLAGS = ["--family", FAMILY, "--data", "zeros.npz"]


class Count(nn.Module):
    def __init__(self, name):
        super().__init__(name=name)
        self.dense = nn.Dense(1, 1)

    def forward(self, x):
        return self.dense(x)[:, 0]


class Counter(ckpt.Family):
    def build(self):
        self.inputs = {"x": (1,)}
        self.counts = [self.add(Count(name)) for name in ("a", "b")]
        self.add_phase(self.add_optimizer("ab_opt", *self.counts, rule="sgd", lr=1.0), self.objective)

    def objective(self, inputs, random):
        total = sum(count(inputs["x"]) for count in self.counts)
        return ckpt.Objective(-total, {"loss": 1 + 0 * total})

    def predict(self, inputs):
        return {"count": self.counts[0](inputs["x"])}


def start(path):
    """Create a fresh model and its data in the current folder."""
    np.savez("zeros.npz", x=np.zeros((1, 1), "f4"))
    ckpt.init(Counter, path, options={"batch_size": 1}, seed=1)


def steps_in(path):
    """Return how many steps the model has taken. Fail unless all its files agree."""
    model = ckpt.open_checkpoint(Path(path))
    biases = [model.parts[name].tensors["dense/bias:0"].read().item() for name in "ab"]
    [steps] = {*biases, model.parts["ab_opt"].step, len(model.loss_history), model.iteration - 1}
    return int(steps)
