import json

import pytest

from ckpttool import load_model
from ckpttool.train.placement import Placement
from tests.families import formulas
from tests.families.cases import CASES, check_training
from tests.paths import FOLDERS


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case["devices"] == 1])
def test_training(name):
    check_training(name, Placement("cpu"))


@pytest.mark.parametrize("folder", ["saehd-liae-ud", "saehd-df-gan", "amp"])
def test_a_saved_folder_predicts_as_in_deepfacelab(folder):
    expected = json.loads((FOLDERS / "expected.json").read_text())[folder]
    model = load_model(FOLDERS / folder)
    model.options.values["morph_value"] = 0.65
    predictions = model.predict(formulas.face_batch(0, 2, 64))
    formulas.assert_predictions(predictions, expected["predictions"], 2e-5)
