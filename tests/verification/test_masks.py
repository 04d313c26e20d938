"""The infinities that another framework's model stores on purpose are not damage. Any others are."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import ckpttool
from ckpttool import Checkpoint, Part, Tensor, WorkError
from tests.runs.folders import aged

CAUSAL = np.triu(np.full((3, 3), -np.inf, "f4"), 1)


def codes(path):
    return [finding.code for finding in ckpttool.verify(path).findings]


@pytest.mark.parametrize(
    ("key", "values"),
    [("attn.bias", CAUSAL), ("future_mask", CAUSAL - 0.5), ("observer.min_val", np.float32([np.inf]))],
)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_mask_is_healthy_and_can_be_cast_in_place(tmp_path, key, values, dtype):
    save_file({key: values}, path := tmp_path / "m.safetensors")
    for each in (dtype, "float32"):
        assert codes(path) == []
        ckpttool.convert(path, path, dtype=each, force=True)
    np.testing.assert_array_equal(load_file(path)[key], values)


@pytest.mark.parametrize(
    ("key", "values"),
    [
        ("mask", [0, -np.inf, np.nan]),
        ("attn.bias", [0, -np.inf, np.nan]),
        ("attn.bias", [0.5, -np.inf]),
        ("attn.bias", [0, np.inf]),
        ("mask.weight", [0, -np.inf]),
        ("conv/bias:0", [0, -np.inf]),
    ],
)
def test_anything_else_is_damage(tmp_path, key, values):
    save_file({key: np.float32(values)}, path := tmp_path / "m.safetensors")
    assert codes(path) == ["non-finite"]
    with pytest.raises(WorkError, match="holds NaN or infinity"):
        ckpttool.convert(path, path, dtype="float16", force=True)


@pytest.mark.parametrize(("value", "shown"), [(-np.inf, "inf"), (1000, "1000")])
def test_a_cast_to_a_type_without_infinity_makes_no_nan(tmp_path, value, shown):
    save_file({"mask": np.float32([0, value])}, path := tmp_path / "m.safetensors")
    with pytest.raises(ckpttool.InputError, match=f"holds {shown}, which overflows float8_e4m3fn"):
        ckpttool.convert(path, tmp_path / "small.safetensors", dtype="float8_e4m3fn")


@pytest.mark.parametrize(("family", "role"), [("Fork", "weights"), (None, "optimizer")])
def test_neither_a_family_nor_an_optimizer_has_masks(tmp_path, family, role):
    checkpoint = Checkpoint({"net": Part("net", {"mask": Tensor.of(CAUSAL)}, role)}, family=family)
    ckpttool.save_checkpoint(checkpoint, path := tmp_path / "m.safetensors")
    assert "non-finite" in codes(path)


def test_a_run_with_masks_is_pruned(ckpt, tmp_path):
    for step in (1, 2, 3):
        save_file({"attn.bias": CAUSAL, "w": np.float32([step])}, tmp_path / f"step_{step}.safetensors")
    aged(tmp_path)
    ckpt("prune", tmp_path, "--run", "--keep-last", 1, "--apply")
    assert [path.name for path in tmp_path.glob("*.safetensors")] == ["step_3.safetensors"]
