import json
import pickle
import re

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.helpers import editing, exact, rename_model, stored, tree, unpickle


def there_and_back(ckpt, model, *flags):
    middle, back = model.with_suffix(".safetensors"), model.with_name("back")
    ckpt("convert", model, middle, *flags)
    ckpt("convert", middle, back)
    return back


@pytest.mark.parametrize("folder", ["saehd-liae-ud", "saehd-df-gan", "amp"])
def test_there_and_back_loses_nothing(ckpt, copy_of, folder):
    model = copy_of(folder)
    back = there_and_back(ckpt, model, "--keep-previews")
    assert stored(back) == stored(model)
    assert {path.name for path in back.iterdir() if path.is_file()} == {path.name for path in model.glob("tiny_*")}
    assert sorted(path.name for path in model.parent.iterdir()) == ["back", "model", "model.safetensors"]

    def option_lines(folder):
        [summary] = folder.glob("*_summary.txt")
        return re.findall(r"== +([\w ]+): (\S+) +==", summary.read_text().partition("Running On")[0])

    assert option_lines(back) == option_lines(model)


def test_a_forks_model_goes_there_and_back(ckpt, model):
    rename_model(model, "tiny_SAEHD", "my_x_SAEHDX")
    (model / "my_x_SAEHDX_id_encoder.npy").write_bytes(pickle.dumps({"param_0": np.ones((2, 0), "f2")}))
    with editing(model / "my_x_SAEHDX_data.dat") as state:
        state["options"]["shadow"] = [{"low": np.float32(0.1), "range": (1, None)}]
        state["loss_history"] += [[1.0, 2.0, float("nan")]]
        state["session"] = {3: b"\xff", "mask": np.eye(2)}
    assert stored(there_and_back(ckpt, model, "--keep-previews")) == stored(model)


def test_previews_are_left_out_with_a_notice(ckpt, model, tmp_path):
    assert "--keep-previews" in ckpt("convert", model, tmp_path / "m.safetensors").err
    ckpt("convert", tmp_path / "m.safetensors", tmp_path / "back")
    expected = unpickle(model / "tiny_SAEHD_data.dat") | {"sample_for_preview": None}
    assert exact(unpickle(tmp_path / "back/tiny_SAEHD_data.dat")) == exact(expected)


def test_a_lone_weight_file(ckpt, model, tmp_path):
    ckpt("convert", model / "tiny_SAEHD_src_dst_opt.npy", tmp_path / "opt.bin", "--to", "safetensors")
    assert load_file(tmp_path / "opt.bin")["iters"] == 20
    ckpt("convert", tmp_path / "opt.bin", tmp_path / "opt.npy")
    assert exact(unpickle(tmp_path / "opt.npy")) == exact(unpickle(model / "tiny_SAEHD_src_dst_opt.npy"))
    assert "one part" in ckpt("convert", model, tmp_path / "all.npy", code=2).err


@pytest.mark.parametrize(("dtype", "in_leras"), [(np.float16, np.float16), (ml_dtypes.bfloat16, np.float32)])
def test_a_cast_touches_only_weights_and_reports_its_error(ckpt, model, tmp_path, dtype, in_leras):
    ckpt("convert", model, tmp_path / "plain.safetensors")
    out = ckpt("convert", model, tmp_path / "cast.safetensors", "--dtype", np.dtype(dtype).name).out
    plain = load_file(tmp_path / "plain.safetensors")
    expected = {
        name: value if name.startswith(("src_dst_opt", "__")) else value.astype(dtype) for name, value in plain.items()
    }
    assert exact(sorted(load_file(tmp_path / "cast.safetensors").items())) == exact(sorted(expected.items()))
    assert f"{max(np.abs(expected[name].astype('f8') - plain[name]).max() for name in plain):.3g}" in out

    ckpt("convert", tmp_path / "cast.safetensors", tmp_path / "back")
    weight = unpickle(tmp_path / "back/tiny_SAEHD_inter_B.npy")["dense1/weight:0"]
    assert exact(weight) == exact(expected["inter_B/dense1/weight"].astype(in_leras))


def test_json_sums_up_what_was_written(ckpt, tmp_path):
    source, target, weight = tmp_path / "a.safetensors", tmp_path / "b.safetensors", np.array([1, 0.1], "f4")
    save_file({"net.w": weight, "step": np.array(3)}, source)
    assert json.loads(ckpt("convert", source, target, "--dtype", "float16", "--json").out) == {
        "path": str(target),
        "format": "safetensors",
        "files": [str(target)],
        "tensors": 2,
        "bytes": 2 * 2 + 8,
        "largest_error": float(np.abs(weight.astype("f2") - weight).max()),
        "largest_error_in": "net.w",
        "omitted": [],
        "kept": None,
    }


def test_overflow_is_refused_by_name(ckpt, model, tmp_path):
    with editing(model / "tiny_SAEHD_decoder.npy") as weights:
        weights["out_conv/bias:0"][:2] = np.inf, 70_000
    before = tree(tmp_path)
    error = ckpt("convert", model, tmp_path / "deep/m.safetensors", "--dtype", "float16", code=2).err
    assert "decoder/out_conv/bias:0 holds 70000" in error
    assert tree(tmp_path) == before


def test_without_the_optimizer(ckpt, copy_of):
    back = there_and_back(ckpt, copy_of("saehd-df-gan"), "--no-optimizer")
    assert {path.stem[11:] for path in back.glob("*.npy")} == {"encoder", "inter", "decoder_src", "decoder_dst", "GAN"}


@pytest.mark.parametrize("name", ["copy", "m.safetensors"])
def test_writing_over_the_source_needs_force_and_keeps_it(ckpt, model, tmp_path, name):
    ckpt("convert", model, path := tmp_path / name, "--keep-previews")
    before = tree(tmp_path)
    assert "--force" in ckpt("convert", path, path, code=2).err
    assert tree(tmp_path) == before
    out = ckpt("convert", path, path, "--force", "--no-optimizer").out
    assert "adabelief, step" not in ckpt("inspect", path).out
    [entry] = tmp_path.rglob("history/*")
    assert "kept as s1" in out
    ckpt("convert", entry / name if path.is_file() else entry, tmp_path / "restored")
    assert stored(tmp_path / "restored") == stored(model)


def test_a_model_may_join_others_in_a_folder(ckpt, model, copy_of):
    others = copy_of("amp", "others")
    expected = stored(others) | stored(model)
    ckpt("convert", model, others)
    assert stored(others) == expected


def test_iteration_0_is_never_written(ckpt, model, tmp_path):
    with editing(model / "tiny_SAEHD_data.dat") as state:
        state["iter"] = 0
    assert "stored as 1" in ckpt("convert", model, tmp_path / "copy").err
    assert unpickle(tmp_path / "copy/tiny_SAEHD_data.dat")["iter"] == 1
