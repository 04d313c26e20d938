"""Predictions and three iterations of training, against what DeepFaceLab computed."""

import json

import numpy as np
import pytest

from ckpttool.backend import tf
from ckpttool.families.registry import build, require_family
from ckpttool.nn.randomness import Randomness
from ckpttool.store.locate import find
from ckpttool.train.restore import restore
from ckpttool.train.trainer import Trainer
from tests.families import formulas
from tests.paths import FOLDERS, REFERENCE


class KeepEverything(Randomness):
    def keep_mask(self, purpose, shape, probability):
        return tf.ones(shape, bool)


@pytest.mark.parametrize("path", sorted((REFERENCE / "models").glob("*.json")), ids=lambda path: path.stem)
def test_training(path):
    case = json.loads(path.read_text())
    tv_axes = "spatial" if case["data_format"] == "NHWC" else "channels"
    model = build(require_family(case["family"]), case["options"] | {"tv_axes": tv_axes})
    manifest = [
        (f"{name}.npy", holder.name, [[key, list(w.shape), w.dtype.name] for key, w in holder.weights_by_key.items()])
        for name, holder in model.parts.items()
    ]
    assert manifest == [(file["file"], file["scope"], [row[:3] for row in file["tensors"]]) for file in case["files"]]

    initial = {}
    for holder in model.parts.values():
        values = {
            key: formulas.initial_value(holder.name, key, w.shape, case["slot_scale"])
            for key, w in holder.weights_by_key.items()
        }
        holder.set_weights(list(values.values()))
        initial[holder.name] = values
    trainer = Trainer(model, 0, randomness=KeepEverything)
    batches = [formulas.face_batch(number, case["batch_size"], case["resolution"]) for number in range(3)]
    formulas.assert_predictions(trainer.predict(batches[0]), case["predictions"], 2e-5)

    for number, (batch, expected) in enumerate(zip(batches, case["iterations"], strict=True)):
        result = trainer.step(batch, case["start_iter"] + number)
        assert list(result.losses.values()) == pytest.approx(expected["losses"], rel=1e-5)
        assert result.objectives == pytest.approx(expected["objectives"], rel=1e-5)

    errors = []
    for holder, file in zip(model.parts.values(), case["files"], strict=True):
        for key, shape, _, norm, dot in file["tensors"]:
            before, after = initial[holder.name][key], holder.weights_by_key[key].read()
            if norm == 0:
                assert after.tobytes() == before.tobytes(), key
            change = after.astype("f8") - before
            probe = formulas.uniform(f"probe/{holder.name}/{key}", shape)
            error = max(abs(np.linalg.norm(change.ravel()) - norm), abs((change * probe).sum() - dot))
            errors.append(error / (norm + 1e-5 * np.linalg.norm(before.ravel())))
    assert np.median(errors) <= 5e-4
    assert max(errors) <= 2e-2


@pytest.mark.parametrize("folder", ["saehd-liae-ud", "saehd-df-gan"])
def test_a_saved_folder_predicts_as_in_deepfacelab(folder):
    expected = json.loads((FOLDERS / "expected.json").read_text())[folder]
    model = restore(find(FOLDERS / folder), options={}).model
    predictions = Trainer(model, 0).predict(formulas.face_batch(0, 2, 64))
    formulas.assert_predictions(predictions, expected["predictions"], 2e-5)
