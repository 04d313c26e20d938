"""A classifier for scikit-learn's handwritten digits, with batch norm, Adamax and averaged weights.

`python digits.py data` writes train.npz and test.npz, and `python digits.py score MODEL` prints a model's accuracy.
"""

import sys

import numpy as np

import ckpttool as ckpt
from ckpttool import nn
from ckpttool.nn import ops
from ckpttool.options import integer


class Net(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__(name="net")
        self.convs = [nn.Conv2D(1, width, 3), nn.Conv2D(width, 2 * width, 3, strides=2)]
        self.norms = [nn.BatchNorm2D(width), nn.BatchNorm2D(2 * width)]
        self.head = nn.Dense(4 * 4 * 2 * width, 10)

    def forward(self, x: nn.Value, training: bool = False) -> nn.Value:
        for conv, norm in zip(self.convs, self.norms, strict=True):
            x = ops.relu(norm(conv(x), training=training))
        return self.head(ops.reshape(x, [x.shape[0], -1]))


class DigitsOptions(ckpt.TrainingOptions):
    width = ckpt.Option(16, integer(1), fixed=True)


class Digits(ckpt.Family):
    options_type = DigitsOptions
    loss_names = ("cross_entropy",)

    def build(self) -> None:
        self.inputs = {"image": (8, 8, 1), "label": ()}
        self.net = self.add(Net(self.options.width))
        optimizer = self.add_optimizer("net_opt", self.net, rule="adamax", lr=3e-3, ema_decay=0.98)
        self.add_phase(optimizer, self.objective)

    def objective(self, inputs: ckpt.Inputs, random: nn.Randomness) -> ckpt.Objective:
        noisy = inputs["image"] + 0.1 * random.normal("noise", inputs["image"].shape)
        loss = ops.cross_entropy(self.net(noisy, training=True), inputs["label"])
        return ckpt.Objective(loss, {"cross_entropy": loss})

    def predict(self, inputs: ckpt.Inputs) -> dict[str, nn.Value]:
        return {"probabilities": ops.softmax(self.net(inputs["image"]))}

    def metrics(self, inputs: ckpt.Inputs) -> dict[str, nn.Value]:
        guess = ops.cast(ops.argmax(self.net(inputs["image"])), "float32")
        return {"accuracy": ops.cast(guess == inputs["label"], "float32")}


def write_data() -> None:
    from sklearn.datasets import load_digits

    digits = load_digits()
    images, is_test = digits.images[..., None] / 16, np.arange(len(digits.target)) % 5 == 0
    np.savez("train.npz", image=images[~is_test], label=digits.target[~is_test])
    np.savez("test.npz", image=images[is_test], label=digits.target[is_test])


def score(path: str) -> float:
    model, test = ckpt.load_model(path, family=Digits), np.load("test.npz")
    with model.averaged():
        return float(np.mean(model.net.run(test["image"]).argmax(1) == test["label"]))


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["data"]:
            write_data()
        case ["score", path]:
            print(f"{score(path):.1%} of the held-out digits are right")
        case _:
            sys.exit(__doc__)
