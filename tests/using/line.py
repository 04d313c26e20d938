"""A family whose scores and predictions have a formula: it fits y = w·x with one weight, which starts at 0."""

import numpy as np

from ckpttool import Family, Objective, init
from ckpttool.nn import Module, Weight, ops

FAMILY = "tests.using.line:Line"
X = np.arange(1, 41) / 40


class Slope(Module):
    def build(self):
        self.w = Weight((1,))

    def forward(self, x):
        return self.w.value() * x


class Line(Family):
    inputs = {"x": (), "y": ()}  # noqa: RUF012
    loss_names = ("square", "absolute", "sign")
    metric_names = ("sign",)

    def build(self):
        self.net = self.add(Slope(name="net"))
        self.add_phase(self.add_optimizer("opt", self.net, rule="sgd", lr=0.002), self.objective)

    def objective(self, inputs, random):
        error = self.net(inputs["x"]) - inputs["y"]
        reported = {"square": ops.square(error), "absolute": ops.abs(error), "sign": ops.cast(error < 0, "float32")}
        return Objective(reported["square"], reported)

    def predict(self, inputs):
        return {"file": self.net(inputs["x"]), "twice": 2 * inputs["x"]}

    def metrics(self, inputs):
        return {"slope": self.net(inputs["x"]) / inputs["x"]}


def make(path="line"):
    """A fresh model, training data with the slope 1, and held-out data with the slope 0.5."""
    np.savez("train.npz", x=X, y=X)
    np.savez("test.npz", x=X, y=X / 2)
    init(FAMILY, path, options={"batch_size": 40}, seed=1)


def slope_after(steps):
    """Gradient descent on the sum of (w·x − x)²."""
    return 1 - (1 - 2 * 0.002 * np.square(X).sum()) ** steps


def score_after(steps, slope=0.5):
    error = (slope_after(steps) - slope) * X
    return np.mean(error**2 + np.abs(error))
