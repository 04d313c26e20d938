"""The cases of reference/layers.json that are made of SAEHD's layers."""

import inspect
import json
import pickle

import numpy as np
import pytest

from ckpttool import InputError, nn
from tests.helpers import reference_array
from tests.paths import REFERENCE

DOCUMENT = json.loads((REFERENCE / "layers.json").read_text())
TOLERANCE = {"rtol": DOCUMENT["rtol"], "atol": DOCUMENT["atol"]}


def is_built_in(case):
    layer = getattr(nn, case["layer"], None)
    return layer is not None and case["options"].keys() <= inspect.signature(layer).parameters.keys()


def cases(kind):
    chosen = [case for case in DOCUMENT["cases"] if case["kind"] == kind and ("layer" not in case or is_built_in(case))]
    return pytest.mark.parametrize("case", chosen, ids=lambda case: case["id"])


@cases("layer")
def test_layer(case, tmp_path):
    layer = getattr(nn, case["layer"])(**case["options"], name="layer")
    weights = {f"{name}:0": reference_array(entry) for name, entry in case["weights"].items()}
    (tmp_path / "w.npy").write_bytes(pickle.dumps(weights))
    assert layer.load(tmp_path / "w.npy") == nn.LoadReport()
    output = layer.run(*map(reference_array, case["inputs"]))
    np.testing.assert_allclose(output, reference_array(case["output"]), strict=True, **TOLERANCE)


@cases("init")
def test_init(case):
    layer = getattr(nn, case["layer"])(**case["options"], name="layer")
    layer.init(0)
    values = layer.weights_by_key[f"{case['weight']}:0"].read()
    assert list(values.shape) == case["shape"]
    assert values.std() == pytest.approx(case["std"], rel=0.03)
    if case["max_abs"] is not None:
        assert np.abs(values).max() == pytest.approx(case["max_abs"], rel=0.03)


def node(description):
    match description:
        case {"stages": stages}:

            class Model(nn.Module):
                def build(self):
                    for stage in stages:
                        for attribute, child in stage:
                            setattr(self, attribute, node(child))
                        yield

            return Model(name=description.get("name"))
        case {"layer": layer, "options": options}:
            return getattr(nn, layer)(**options, name=description.get("name"))
        case {"list": items}:
            return list(map(node, items))
        case {"tuple": items}:
            return tuple(map(node, items))
        case {"dict": items}:
            return {key: node(item) for key, item in items}
    return description["other"]


@cases("load")
def test_load(case, tmp_path):
    model = node(case["model"])
    (tmp_path / "w.npy").write_bytes(pickle.dumps({key: reference_array(entry) for key, entry in case["file"].items()}))
    if "error" in case:
        with pytest.raises(InputError, match=case["error"]):
            model.load(tmp_path / "w.npy")
        return
    assert model.load(tmp_path / "w.npy") == nn.LoadReport(True, tuple(case["missing"]), tuple(case["unused"]))
    for key, entry in case["weights"].items():
        np.testing.assert_allclose(model.weights_by_key[key].read(), reference_array(entry), strict=True, **TOLERANCE)
