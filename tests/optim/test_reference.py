"""The RMSprop and AdaBelief cases of reference/optimizers.json."""

import json
from dataclasses import fields

import numpy as np
import pytest

from ckpttool import Tensor, nn, optim
from ckpttool.backend import tf
from ckpttool.nn.randomness import Randomness
from ckpttool.optim.rules import RULES
from tests.helpers import reference_array
from tests.paths import REFERENCE

DOCUMENT = json.loads((REFERENCE / "optimizers.json").read_text())


def cases(kind):
    chosen = [
        case
        for case in DOCUMENT["cases"]
        if case["kind"] == kind
        and case["optimizer"] in RULES
        and case["id"] not in ("all_stages", "rmsprop_workers", "keys_rmsprop_2020")
    ]
    return pytest.mark.parametrize("case", chosen, ids=lambda case: case["id"])


class GivenMasks:
    def __init__(self, masks):
        self.masks = masks

    def keep_mask(self, purpose, shape, probability):
        return reference_array(self.masks[purpose.removesuffix(":0")]) == 1


@cases("optimizer")
def test_steps(case):
    tolerance = {key: case.get(key, DOCUMENT[key]) for key in ("rtol", "atol")}
    weights = {}
    for name, entry in case["weights"].items():
        weights[f"{name}:0"] = weight = nn.Weight(entry["shape"], dtype=case["dtype"])
        weight.assign(Tensor.of(reference_array(entry)))
    kind, options = RULES[case["optimizer"]], dict(case["options"])
    rule = kind(**{field.name: options.pop(field.name) for field in fields(kind) if field.name in options})
    optimizer = optim.Optimizer(rule, weights, name="opt", **options)

    def by_key(state):
        slots = {
            f"{slot}_{name}_0:0": reference_array(entry)
            for slot, each in state.get("slots", {}).items()
            for name, entry in each.items()
        }
        return slots | {"iters:0": np.int64(state["iters"])}

    if "state" in case:
        optimizer.restore({key: Tensor.of(value) for key, value in by_key(case["state"]).items()})
    for step in case["steps"]:
        gradients = {
            f"{name}:0": tf.constant(reference_array(entry), case["dtype"]) for name, entry in step["grads"].items()
        }
        optimizer.apply(gradients, GivenMasks(step.get("masks")))
        for name, entry in step["expect"]["weights"].items():
            np.testing.assert_allclose(weights[f"{name}:0"].read(), reference_array(entry), **tolerance)
        for key, value in by_key(step["expect"]).items():
            np.testing.assert_allclose(optimizer.weights_by_key[key].read(), value, **tolerance)


@cases("state_keys")
def test_state_keys(case):
    weights = {f"{name}:0": nn.Weight(shape) for name, shape in case["weights"].items()}
    state = optim.Optimizer(RULES[case["optimizer"]](), weights, name="opt").weights_by_key
    assert [{"key": key, "shape": list(w.shape), "dtype": w.dtype.name} for key, w in state.items()] == case["keys"]


def test_masks_have_their_probability_and_follow_seed_iteration_and_purpose():
    def mask(seed, iteration, purpose):
        return Randomness(seed, iteration).keep_mask(purpose, (100_000,), 0.3).numpy()

    assert mask(1, 5, "a").mean() == pytest.approx(0.3, abs=0.005)
    assert np.array_equal(mask(1, 5, "a"), mask(1, 5, "a"))
    for other in (mask(2, 5, "a"), mask(1, 6, "a"), mask(1, 5, "b")):
        assert (mask(1, 5, "a") & other).mean() == pytest.approx(0.09, abs=0.005)
